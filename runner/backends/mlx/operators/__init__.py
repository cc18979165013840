"""torch's operators in MLX, under ATen's names. torch decomposes most others into these."""

from runner.backends.mlx.operators import arithmetic, layers, losses, shapes
from runner.backends.mlx.operators.table import OPERATORS

__all__ = ["OPERATORS", "arithmetic", "layers", "losses", "shapes"]
