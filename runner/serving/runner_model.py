"""The code of a logged model. MLflow stores this file, and runs it wherever the model is loaded."""

import tempfile
from contextlib import chdir
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import set_model
from mlflow.pyfunc.model import PythonModel, PythonModelContext

import runner

IMAGE, PROMPT = "image", "prompt"


class TrainedModel(PythonModel):
    def load_context(self, context: PythonModelContext) -> None:
        settings = context.model_config
        self.takes = settings["takes"]
        # In the user's project, runner would look for the model's module there, and not in the carried code.
        with chdir(trial := Path(context.artifacts["trial"]).absolute()):
            self.predictor = runner.load(trial, device=settings["device"], weights=settings["weights"])

    # MLflow warns if `model_input` has no type hint. This one it leaves unchecked, so arrays pass too.
    def predict(
        self,
        context: PythonModelContext | None,
        model_input: pd.DataFrame,
        params: dict[str, Any] | None = None,
    ) -> pd.DataFrame:
        """The columns of `runner predict`, without `input`."""
        try:
            return self._answers(model_input, params or {}).drop(columns="input")
        except runner.RequestError as error:
            raise MlflowException.invalid_parameter_value(str(error)) from None  # A server answers 400.

    def _answers(self, inputs: Any, params: dict[str, Any]) -> pd.DataFrame:
        if self.takes == PROMPT:
            return self.predictor.predict(list(inputs[PROMPT]), **params)
        if self.takes != IMAGE:
            return self.predictor.predict(inputs)
        # As files, the images take the very path that they take in `runner predict`.
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder, f"row {number}") for number in range(len(inputs))]
            for file, content in zip(files, inputs[IMAGE], strict=True):
                if not isinstance(content, bytes | bytearray):
                    raise runner.RequestError(
                        f"The image in {file.name} is not bytes. Give the file's content."
                    )
                file.write_bytes(content)
            return self.predictor.predict(files)


set_model(TrainedModel())
