import json
import signal
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from runner.sweep.children import Children
from runner.trial import worker


@pytest.fixture
def jobs_here(monkeypatch):
    """Lets a command run in this process, along with the jobs that it would give to children."""

    def start(_, function, arguments, log, environment, kind=None):
        worker._FUNCTIONS[function](*json.loads(json.dumps(arguments)))
        return nullcontext(SimpleNamespace(wait=lambda _: 0))

    monkeypatch.setattr(Children, "start", start)
    monkeypatch.setattr(Children, "warm_up", lambda _: None)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
