"""The settings that choose the framework."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path
from typing import Literal

from pydantic import Field, ValidationInfo, field_validator

from runner.spec.values import Settings, absolute

_BACKEND_PACKAGES = Path(__file__).parents[1] / "backends"
_MLX_PACKAGE = "mlx" if sys.platform == "darwin" else "mlx[cpu]"

KerasLibrary = Literal["tensorflow", "torch"]


class KerasSpec(Settings):
    backend: KerasLibrary | None = None
    python: str | None = None

    @property
    def interpreter(self) -> str:
        """Symbolic links are not resolved, because a virtual environment's python is one."""
        given = self.python or os.environ.get("RUNNER_KERAS_PYTHON") or sys.executable
        if absolute(given).is_dir():
            return str(absolute(given) / "bin" / "python")
        return str(absolute(given)) if "/" in given else shutil.which(given) or given

    @property
    def why_no_interpreter(self) -> str | None:
        if shutil.which(self.interpreter):
            return None
        source = "keras.python" if self.python else "$RUNNER_KERAS_PYTHON"
        return f"There is no Python at {self.interpreter}. Set {source} to the one that has Keras."


class FrameworkSpec(Settings):
    framework: str = "torch"
    keras: KerasSpec = Field(default=KerasSpec(), validate_default=True)

    @property
    def trains_torch_module(self) -> bool:
        """Whether the weights are those of a torch module, as `doctor`, `export` and `tune` need."""
        return self.framework in ("torch", "mlx")

    @property
    def computes_in_torch(self) -> bool:
        return self.framework == "torch"

    @property
    def activation_modes(self) -> tuple[str, ...]:
        """The values of `activations` that the framework has."""
        with_recomputation = ("keep", "recompute") if self.trains_torch_module else ("keep",)
        return (*with_recomputation, "host", "disk", "both") if self.computes_in_torch else with_recomputation

    @property
    def why_framework_missing(self) -> str | None:
        if self.framework == "mlx" and not importlib.util.find_spec("mlx"):
            return f"framework=mlx needs the extra `mlx`: pip install '{_MLX_PACKAGE}'"
        return self.keras.why_no_interpreter if self.keras.backend else None

    @field_validator("framework")
    @classmethod
    def _check_framework(cls, name: str) -> str:
        """A framework is a package in runner/backends. It is not imported here, because it imports torch."""
        if not (name.isidentifier() and (_BACKEND_PACKAGES / name / "backend.py").exists()):
            known = sorted(
                (file.parent.name for file in _BACKEND_PACKAGES.glob("*/backend.py")), reverse=True
            )
            raise ValueError(f"should be {' or '.join(known)}")
        return name

    @field_validator("keras")
    @classmethod
    def _resolve_library(cls, keras: KerasSpec, info: ValidationInfo) -> KerasSpec:
        """Tables show this setting, so it names what really runs, and nothing for PyTorch itself."""
        if info.data.get("framework") != "keras":
            return keras.model_copy(update={"backend": None})
        expects_tensorflow = keras.interpreter != sys.executable or importlib.util.find_spec("tensorflow")
        usual = "tensorflow" if expects_tensorflow else "torch"
        return keras.model_copy(update={"backend": keras.backend or usual})
