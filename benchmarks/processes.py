"""Runs a rival in a fresh process, so that this one never imports torch."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.context import ForkServerContext, SpawnContext
from typing import Any


def fresh_processes() -> ForkServerContext | SpawnContext:
    """Starts processes as runner starts its trials: on Linux, they are forked with torch imported."""
    multiprocessing.set_forkserver_preload(["benchmarks.rivals"])
    if sys.platform == "linux":
        return multiprocessing.get_context("forkserver")
    return multiprocessing.get_context("spawn")


def in_fresh_process(function: str, *arguments: Any) -> Any:
    """Calls the function of this name in benchmarks/rivals.py."""
    with ProcessPoolExecutor(1, fresh_processes()) as pool:
        return pool.submit(_call, function, *arguments).result()


def _call(function: str, *arguments: Any) -> Any:
    from benchmarks import rivals

    if sys.platform == "linux":
        multiprocessing.set_start_method("fork", force=True)  # A plain script's DataLoader forks too.
    return getattr(rivals, function)(*arguments)
