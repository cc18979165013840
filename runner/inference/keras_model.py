"""A model that Keras trained. It runs in Keras's worker, as it did then, and looks like a torch module."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from runner.backends.keras import translation
from runner.backends.keras.backend import POLICIES
from runner.backends.keras.link import Link, WorkerError, how_to_install
from runner.data.loaded import Data
from runner.devices import Device
from runner.devices.cpu import Cpu
from runner.errors import RequestError
from runner.records.inference import ChosenTrial
from runner.tasks import Task


class KerasModel(nn.Module):
    """It takes channels first and returns logits, like the others. Its weights stay in the worker."""

    def __init__(self, trial: ChosenTrial, data: Data, task: Task, device: Device) -> None:
        super().__init__()
        spec, self._takes_images = trial.spec, translation.is_images(data)
        assert spec.keras.backend
        try:
            self._link = Link(spec.keras, spec.keras.backend, device.kind)
            weakref.finalize(self, self._link.close)
            self._link.ask("survey")
        except WorkerError as error:
            raise RequestError(
                f"Keras trained this model. {error} {how_to_install(spec.keras.backend)}"
            ) from None
        place = {"device": device.kind, "index": device.torch.index or 0, "threads": spec.threads}
        self._ask("start", **place, policy=POLICIES[device.spec.precision], tf32=device.tf32, compile=False)
        model = translation.describe_model(spec.model, spec.seed, data, task, Cpu(spec, 0))
        shape, dtype = (2, *data.input_shape), getattr(torch, data.input_format.dtype)
        example = self._as_array(torch.rand(shape).to(dtype))
        self._ask("load", model=model, path=str(trial.weights_file), example=example)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.from_numpy(self._ask("logits", inputs=self._as_array(inputs))).to(inputs.device)

    def _as_array(self, inputs: Tensor) -> Any:
        return (inputs.permute(0, 2, 3, 1) if self._takes_images else inputs).contiguous().numpy(force=True)

    def _ask(self, method: str, **arguments: Any) -> Any:
        try:
            return self._link.ask(method, **arguments)
        except WorkerError as error:
            raise RequestError(str(error).removesuffix(" The traceback is in trial.log.")) from None
