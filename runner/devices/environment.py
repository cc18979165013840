"""A description of the machine and the software, for comparing results later."""

import importlib.metadata
import platform
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import torch

from runner.common import machine
from runner.records.result import Environment
from runner.version import __version__


def describe_host() -> Environment:
    mac = platform.mac_ver()[0]
    system = f"macOS {mac}" if mac else f"{platform.system()} {platform.release()}"
    return Environment(
        cpu=cpu_name(),
        cpu_count=machine.installed_cores(),
        memory_bytes=machine.installed_memory(),
        os=f"{system} {platform.machine()}",
        versions={
            "runner": __version__,
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "torchvision": importlib.metadata.version("torchvision"),
        },
        git_commit=_output("git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"),
    )


def imported_versions() -> dict[str, str]:
    """Asking which distribution holds each module would take a second, so modules go by their own names."""
    names = {name for name in list(sys.modules) if name.isidentifier() and not name.startswith("_")}
    versions = {name: _version_of(name) for name in sorted(names - sys.stdlib_module_names)}
    return {name: version for name, version in versions.items() if version}


@cache
def _version_of(module: str) -> str | None:
    # Some modules import more, or warn, when they are asked for an attribute.
    if isinstance(own := getattr(sys.modules.get(module), "__dict__", {}).get("__version__"), str):
        return str(own)
    try:
        return importlib.metadata.version(module)
    except importlib.metadata.PackageNotFoundError:
        return None


def cpu_name() -> str:
    name = (
        _output("sysctl", "-n", "machdep.cpu.brand_string") if sys.platform == "darwin" else _linux_cpu_name()
    )
    return name or platform.machine()


@machine.reading
def _linux_cpu_name() -> str | None:
    found = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else None


@machine.reading
def _output(*command: str) -> str | None:
    return (
        subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout.strip() or None
    )
