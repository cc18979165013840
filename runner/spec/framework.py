"""The settings that choose between PyTorch and Keras."""

import importlib.util
import os
import shutil
import sys
from typing import Literal

from pydantic import Field, ValidationInfo, field_validator

from runner.spec.values import Settings, absolute

Backend = Literal["tensorflow", "torch"]


class KerasSpec(Settings):
    backend: Backend | None = None
    python: str | None = None

    @property
    def interpreter(self) -> str:
        """Links stay as they are: a virtual environment's python is one."""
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
    framework: Literal["torch", "keras"] = "torch"
    keras: KerasSpec = Field(default=KerasSpec(), validate_default=True)

    @field_validator("keras")
    @classmethod
    def _the_backend_that_runs(cls, keras: KerasSpec, info: ValidationInfo) -> KerasSpec:
        """Tables show this setting, so it names what really runs, and nothing for PyTorch itself."""
        if info.data.get("framework") != "keras":
            return keras.model_copy(update={"backend": None})
        expects_tensorflow = keras.interpreter != sys.executable or importlib.util.find_spec("tensorflow")
        usual = "tensorflow" if expects_tensorflow else "torch"
        return keras.model_copy(update={"backend": keras.backend or usual})
