"""The random generators that live on the host: Python's, NumPy's and torch's own."""

import random
from typing import Any

import numpy as np
import torch


class HostRandomness:
    """A snapshot of their states."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state()
        self._torch = torch.get_rng_state()

    def was_used(self) -> bool:
        now = HostRandomness()
        same_numpy = all(np.array_equal(*pair) for pair in zip(self._numpy, now._numpy, strict=True))
        return not (same_numpy and self._python == now._python and torch.equal(self._torch, now._torch))

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
