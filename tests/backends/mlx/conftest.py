import pytest

mx = pytest.importorskip("mlx.core")


@pytest.fixture
def in_mlx(train):
    """One small MLX trial in this process. Without the compiler, which on a CPU takes a second per kernel."""
    return lambda *overrides: train("framework=mlx", "compile=false", *overrides)


@pytest.fixture(autouse=True)
def _default_device():
    """A trial chooses its device for the whole process. On a Mac, the other tests are to run on the GPU."""
    before = mx.default_device()
    yield
    mx.set_default_device(before)
