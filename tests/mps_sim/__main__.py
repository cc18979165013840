import os
import resource
import shutil
import sys

from tests.mps_sim import environment

if sys.platform != "linux":
    print("Skipped: the simulated Mac is for Linux. On a Mac the tests use the real device.")
elif not shutil.which("g++"):
    print("Skipped: the simulated Mac needs g++.")
    sys.exit("RUNNER_CI" in os.environ)
else:
    variables = os.environ | environment(os.environ.get("PYTHONPATH"))
    # As in macOS's Terminal. A process may raise its own limit.
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], variables)
