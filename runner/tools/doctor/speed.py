"""A quick benchmark of a device, which also checks that its results are right."""

import time
from collections.abc import Callable

import torch

from runner.devices import Device
from runner.errors import UnsupportedError
from runner.records.checkup import ADDITION_SIDE, ADDITIONS, PRODUCT_SIDE, Speed

_PRODUCTS = 3


def time_device(device: Device, clock: Callable[[], float] = time.perf_counter) -> Speed:
    def seconds(work: Callable[[], object], times: int) -> float:
        work()  # The first call loads or compiles the kernel.
        device.synchronize()
        started = clock()
        for _ in range(times):
            work()
        device.synchronize()  # Without this, only the time to queue the work is measured.
        return clock() - started

    total = torch.zeros(ADDITION_SIDE, ADDITION_SIDE, device=device.torch)
    ones = torch.ones_like(total)
    additions = seconds(lambda: total.add_(ones), ADDITIONS)
    if not bool((total == ADDITIONS + 1).all()):
        raise UnsupportedError("It gets sums wrong.")

    left, right = torch.rand(2, PRODUCT_SIDE, PRODUCT_SIDE)
    expected = left[-1].double() @ right.double()
    left, right = left.to(device.torch), right.to(device.torch)
    product = torch.empty_like(left)
    products = seconds(lambda: torch.mm(left, right, out=product), _PRODUCTS)
    if not torch.allclose(product[-1].cpu().double(), expected, rtol=1e-3):
        raise UnsupportedError("It gets matrix products wrong.")
    return Speed(additions_seconds=additions, product_seconds=products / _PRODUCTS)
