"""A description of the machine and the software, for comparing results later."""

import importlib.metadata
import platform
import re
import subprocess
from pathlib import Path

import psutil
import torch

from runner.records.result import Environment
from runner.version import __version__


def describe_host() -> Environment:
    mac = platform.mac_ver()[0]
    system = f"macOS {mac}" if mac else f"{platform.system()} {platform.release()}"
    return Environment(
        cpu=cpu_name(),
        cpu_count=psutil.cpu_count(),
        memory_bytes=psutil.virtual_memory().total,
        os=f"{system} {platform.machine()}",
        versions={
            "runner": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "torchvision": importlib.metadata.version("torchvision"),
        },
        git_commit=_output("git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"),
    )


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    if not info.exists():
        return _output("sysctl", "-n", "machdep.cpu.brand_string") or platform.machine()
    found = re.search(r"model name\s*: (.+)", info.read_text())
    return found[1] if found else platform.machine()


def _output(*command: str) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.strip() or None
