import itertools
import logging
import os
import signal

# Tests run side by side, and their models are too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ.pop("MLFLOW_EXPERIMENT_NAME", None)
os.environ.pop("MLFLOW_EXPERIMENT_ID", None)
# A sweep sets this for each trial's process. Trials that run in pytest's own need heaps that fit any limit.
os.environ.setdefault("PYTORCH_MPS_LOW_WATERMARK_RATIO", "1e-6")

import pytest
import torch
from hypothesis import settings

from tests.support import train_here

# A job in the background inherits an ignored Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "mac: depends on the operating system, so also runs on the simulated Mac"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("mps") and not torch.backends.mps.is_available():
        pytest.skip("needs MPS, real or simulated")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(
    params=["cpu", pytest.param("mps", marks=pytest.mark.mps), pytest.param("cuda", marks=pytest.mark.cuda)]
)
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _process_as_it_was():
    """A trial flushes denormals, and Hydra's --info sets up logging, for a process that here is pytest's."""
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    yield
    root.setLevel(level)
    root.handlers[:] = handlers
    torch.set_flush_denormal(False)


@pytest.fixture
def train(tmp_path):
    """Runs one small trial in this process. Overrides replace the defaults in `support.SMALL`."""
    numbers = itertools.count()
    return lambda *overrides: train_here(tmp_path / str(next(numbers)), *overrides)
