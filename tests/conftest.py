import gc
import itertools
import logging
import os
import re
import signal
from unittest import mock

# Tests run side by side, and their models are too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# They take each other's cores too, which would leave their trials unranked at random.
os.environ["RUNNER_IGNORE_BUSY"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)
os.environ.pop("MLFLOW_EXPERIMENT_NAME", None)
os.environ.pop("MLFLOW_EXPERIMENT_ID", None)

import pytest
import torch
from hypothesis import settings

from tests.support import reuse, train_here

# A job in the background inherits an ignored Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Trials that run in pytest's own process need heaps that fit any memory limit. MPS reads the variable once,
# and the commands that tests start must choose it themselves.
if torch.backends.mps.is_available():
    with mock.patch.dict(os.environ, PYTORCH_MPS_LOW_WATERMARK_RATIO="1e-6"):
        torch.empty(1, device="mps")

settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=50)
settings.load_profile("quick")


def _fail_in_ci_if_a_tool_is_missing(report):
    """CI installs every tool and package, so only hardware and the network may be missing there."""
    if report.skipped and os.environ.get("RUNNER_CI") and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason.startswith(("needs ", "could not import")) and not re.search("MPS|GPU|network", reason):
            report.outcome, report.longrepr = "failed", f"CI may not skip this: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_in_ci_if_a_tool_is_missing((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_in_ci_if_a_tool_is_missing((yield))


def pytest_collection_finish():
    gc.freeze()  # Otherwise every full collection walks all of torch and the tests.


@pytest.fixture(scope="session", autouse=True)
def _reusing_repeated_work():
    with pytest.MonkeyPatch.context() as patch:
        reuse.install(patch)
        yield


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
