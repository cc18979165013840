"""A simulated Mac on Linux: `python -m tests.mps_sim -m runner device=mps`.

It has two parts. site/simulated_device.py gives torch a device that is really named "mps", and
site/simulated_host.py makes the operating system behave as macOS does. Neither shows anything of Metal's
numerics, speed or asynchrony.

MPS_SIM_MEMORY sets the bytes that Metal recommends, by default two thirds of the RAM. MPS_SIM_MACOS sets the
release, by default 15. On 27, psutil cannot read the machine's memory, and most energy counters stall.
"""

import hashlib
import importlib.util
import os
import subprocess
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent


def is_active():
    return "MPS_SIM_LIBRARY" in os.environ


def environment(path):
    """The variables under which Python, and every child that it starts, runs on the simulated Mac.

    `path` is what PYTHONPATH should hold besides.
    """
    paths = filter(None, [str(HERE / "site"), path])
    return {
        "MPS_SIM_LIBRARY": str(_library()),
        "PYTHONPATH": os.pathsep.join(paths),
        "GLOO_SOCKET_IFNAME": "lo",  # Linux has no lo0.
    }


def _library():
    torch = Path(importlib.util.find_spec("torch").origin).parent
    source = HERE / "shim.cpp"
    inputs = (source, HERE / "heaps.h", torch / "version.py")
    key = hashlib.sha256(b"".join(file.read_bytes() for file in inputs) + bytes(torch.resolve()))
    library = HERE.parents[1] / "build" / f"mps_sim_{key.hexdigest()[:12]}.so"
    library.parent.mkdir(exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            scratch = library.with_suffix(".tmp")
            compiling = ["g++", "-std=c++20", "-O0", "-shared", "-fPIC", source, f"-I{torch}/include"]
            linking = [f"-L{torch}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch.resolve()}/lib"]
            subprocess.run([*compiling, *linking, "-o", scratch], check=True)
            scratch.rename(library)
    return library
