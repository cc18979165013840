"""Work that every trial repeats is done once for all the trials in pytest's own process.

Together it takes longer than a small trial's training. Whole commands run without any of this.
"""

import functools
import os
from pathlib import Path

from runner.backends.torch import flops
from runner.data import builtin
from runner.devices import environment


def once_per(key, function):
    results = {}

    @functools.wraps(function)
    def reusing(*arguments):
        if (found := key(*arguments)) not in results:
            results[found] = function(*arguments)
        return results[found]

    return reusing


def surroundings():
    """What a program that is run may depend on, besides its arguments."""
    return Path.cwd(), frozenset(item for item in os.environ.items() if item[0] != "PYTEST_CURRENT_TEST")


def install(patch):
    def conditions(device):
        return device.kind, device.dtype, device.tf32, device.spec.memory_limit

    patch.setattr(flops, "matmul_ceiling", once_per(conditions, flops.matmul_ceiling))
    patch.setattr(builtin, "digits", once_per(tuple, builtin.digits))
    patch.setattr(
        environment, "_output", once_per(lambda *words: (words, surroundings()), environment._output)
    )
