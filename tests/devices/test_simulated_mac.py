"""The simulated Mac behaves as torch's headers and macOS's manuals say. Other tests rely on it."""

import multiprocessing
import os
import subprocess
import sys

import psutil
import pytest
import torch

from runner.common import machine
from runner.devices import process_memory
from runner.devices.environment import describe_host
from tests import mps_sim
from tests.support.planted_models import MB

pytestmark = [pytest.mark.mps, pytest.mark.skipif(not mps_sim.is_active(), reason="tests the simulation")]

HEAPS = """
import torch
MiB, held = 2**20, []
try:
    for size in (1, 5, 100, 100, 900, 500):
        held.append(torch.empty(size * MiB, dtype=torch.uint8, device="mps"))
        print(torch.mps.driver_allocated_memory() // MiB)
except RuntimeError as error:
    print(error)
"""


@pytest.mark.slow
def test_heaps_and_watermarks():
    variables = {
        "MPS_SIM_MEMORY": str(2000 * 2**20),
        "PYTORCH_MPS_LOW_WATERMARK_RATIO": "0.5",
        "PYTORCH_MPS_HIGH_WATERMARK_RATIO": "1.0",
    }
    printed = subprocess.check_output([sys.executable, "-c", HEAPS], env=os.environ | variables, text=True)
    *reserved, error = printed.splitlines()
    assert list(map(int, reserved)) == [8, 8 + 32, 40 + 1024, 1064, 1064 + 900]
    assert error.startswith("MPS backend out of memory (MPS allocated: 1.92 GiB, other allocations: ")
    assert "max allowed: 1.95 GiB). Tried to allocate 500.00 MiB" in error


def test_mps_has_operators_of_its_own_with_the_cpus_gradients():
    torch.manual_seed(0)
    tensors = torch.randn(2, 3, 6, 6), torch.randn(4, 3), torch.randn(4)

    def gradients(device):
        images, weight, bias = (tensor.clone().to(device).requires_grad_() for tensor in tensors)
        pooled = torch.nn.functional.max_pool2d(images, 2)
        outputs = torch.nn.functional.linear(pooled, weight, bias)
        outputs.square().sum().backward()
        names = [pooled.grad_fn.name(), outputs.grad_fn.name()]
        return names, [tensor.grad.cpu() for tensor in (images, weight, bias)]

    names, on_mps = gradients("mps")
    assert names == ["MaxPool2DBackward0", "LinearBackward0"]
    torch.testing.assert_close(on_mps, gradients("cpu")[1])


def test_the_host(monkeypatch):
    monkeypatch.setenv("MPS_SIM_MACOS", "27")
    assert describe_host().os == "macOS 27.0 arm64"
    assert multiprocessing.get_start_method() == "spawn"
    assert not process_memory.reset_peak_rss()
    with pytest.raises(RuntimeError):
        psutil.virtual_memory()


def test_metals_buffers_are_not_in_rss_but_the_product_counts_them():
    torch.mps.set_per_process_memory_fraction(1.0)
    torch.mps.empty_cache()
    rss, footprint = machine.rss(os.getpid()), machine.footprint(os.getpid()).now
    held = torch.empty(600 * MB, dtype=torch.uint8, device="mps")
    for part in held.split(10 * MB):
        part.fill_(1)
    assert machine.rss(os.getpid()) - rss < 100 * MB
    assert process_memory.rss() - footprint > 550 * MB
    assert process_memory.peak_rss() - footprint > 550 * MB
