import pytest

pytest.importorskip("mlx.core")


@pytest.fixture
def in_mlx(train):
    """One small MLX trial in this process. Without the compiler, which on a CPU takes a second per kernel."""
    return lambda *overrides: train("framework=mlx", "compile=false", *overrides)
