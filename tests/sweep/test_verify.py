"""`verify=true`, which checks a step against the CPU before the trial."""

import itertools

import pytest
import torch

from runner.records.outputs import TrialFolder
from runner.sweep.supervisor import run_trial
from tests.support import Trained, command, faulty, small, spec_of, stored_results

FEW = ("batch=8", "dataset=synthetic", "dataset.limit=32", "dataset.val_limit=8", "precision=bf16")


pytestmark = pytest.mark.slow


@pytest.fixture
def supervised(tmp_path, children):
    """Runs a trial in real child processes."""
    numbers = itertools.count()

    def run(*overrides):
        trial = TrialFolder(tmp_path / str(next(numbers)))
        return Trained(run_trial(spec_of(*small(*FEW, *overrides)), trial, children), trial)

    return run


def test_a_verified_trial_is_the_same_trial(supervised, device):
    settings = ("model.dropout=0.3", f"device={device}")
    plain, verified = supervised(*settings), supervised(*settings, "verify=true")
    assert (plain.result.verified, verified.result.verified) == (None, True), verified.result
    torch.testing.assert_close(verified.weights, plain.weights, rtol=0, atol=0)
    if device != "cpu":  # where the peak is the process's, and never the same twice
        assert verified.metrics.peak_memory_bytes == plain.metrics.peak_memory_bytes


def test_a_failing_trial_is_an_error_that_names_the_layer(supervised, device):
    trained = supervised(*faulty.model("stack", fault="input_gradient"), f"device={device}", "verify=true")
    result = trained.result
    assert (result.status, result.verified, result.environment.device) == ("error", False, device), result
    assert "first in layer block1.conv" in result.reason
    assert not trained.folder.checkpoint_file.exists()


def test_a_check_that_dies_leaves_the_trial_unverified(supervised):
    result = supervised(*faulty.model("dies_when_checked"), "verify=true").result
    assert (result.status, result.verified) == ("ok", None)
    assert any("could not be checked" in warning for warning in result.warnings)


def test_a_sweep_goes_on_after_a_failed_check_and_exits_1(tmp_path):
    done = command(tmp_path, *small(*FEW, *faulty.model("stack", fault="output,none"), "verify=true"))
    assert done.returncode == 1, done.stdout + done.stderr
    rows = [(result["status"], result["verified"]) for result in stored_results(tmp_path)]
    assert rows == [("error", False), ("ok", True)]
    assert "block1.conv" in done.stdout
