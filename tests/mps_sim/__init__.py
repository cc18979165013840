"""A device really named "mps" for a Linux torch: `python -m tests.mps_sim -m runner device=mps`.

torch's own MPS dispatch, autocast table, loss scaler and memory statistics run; the arithmetic is the CPU's.
It shows nothing of Metal's numerics, speed, asynchrony or missing operators. MPS_SIM_MEMORY sets its size.
"""

import hashlib
import importlib.util
import os
import subprocess
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent


def environment():
    """The variables under which Python, and every child it starts, has the device."""
    paths = filter(None, [str(HERE / "site"), os.environ.get("PYTHONPATH")])
    return {"MPS_SIM_LIBRARY": str(_library()), "PYTHONPATH": os.pathsep.join(paths)}


def _library():
    torch = Path(importlib.util.find_spec("torch").origin).parent
    source = HERE / "shim.cpp"
    key = hashlib.sha256(source.read_bytes() + (torch / "version.py").read_bytes() + bytes(torch))
    library = HERE.parents[1] / "build" / f"mps_sim_{key.hexdigest()[:12]}.so"
    library.parent.mkdir(exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            scratch = library.with_suffix(".tmp")
            compiling = ["g++", "-std=c++20", "-O0", "-shared", "-fPIC", source, f"-I{torch}/include"]
            linking = [f"-L{torch}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch}/lib", "-o", scratch]
            subprocess.run([*compiling, *linking], check=True)
            scratch.rename(library)
    return library
