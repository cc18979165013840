import os
from contextlib import closing

import pytest

from runner.sweep.children import Children
from tests.support import ROOT


@pytest.fixture(scope="session")
def children():
    """One fork server for all the tests that supervise real trials, since starting it takes seconds."""
    with closing(Children(reuse_imports=True)) as children:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(
                "PYTHONPATH", os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
            )
            children.warm_up()
        yield children
