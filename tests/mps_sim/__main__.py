import os
import shutil
import sys

from tests.mps_sim import environment

if sys.platform != "linux":
    print("Skipped: the simulated MPS device is for Linux. On a Mac the tests use the real one.")
elif not shutil.which("g++"):
    print("Skipped: the simulated MPS device needs g++.")
else:
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | environment())
