import itertools
import threading

import pytest

from benchmarks import product
from tests.support import start


@pytest.fixture
def preloaded_command(tmp_path, monkeypatch):
    """Runs the benchmarks' commands from the preloaded process, which saves each of them its imports."""
    numbers, starting = itertools.count(), threading.Lock()

    def run(*arguments):
        with starting:
            folder = tmp_path / str(next(numbers))
            folder.mkdir()
            process = start(folder, *arguments)
        with process:
            output = process.communicate()
        assert process.returncode == 0, output
        return product.Run(0, product.read_results(folder), 0)

    monkeypatch.setattr(product, "run", run)
