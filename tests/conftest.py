import itertools
import os

# Tests run side by side, and their models are too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)

import pytest
import torch
from hypothesis import settings

from tests.support import train_here

settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("quick")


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
def _exact_floats_again():
    """A trial may flush denormals for its whole process, which here is pytest's."""
    yield
    torch.set_flush_denormal(False)


@pytest.fixture
def train(tmp_path):
    """Runs one small trial in this process. Overrides replace the defaults in `support.SMALL`."""
    numbers = itertools.count()
    return lambda *overrides: train_here(tmp_path / str(next(numbers)), *overrides)
