"""All that differs between Keras on TensorFlow and Keras on torch."""

import importlib
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from runner.common.text import first_line
from runner.errors import UnsupportedError

Function = Callable[..., Any]


class Backend(ABC):
    def __init__(self, library: Any, keras: Any) -> None:
        self.library, self.keras = library, keras
        self.versions = {"keras": str(keras.__version__), library.__name__: str(library.__version__)}
        self.device, self.compile = "cpu", False

    def start(self, device: str, index: int, policy: str, compile: bool, **options: Any) -> None:
        self.device, self.compile = device, compile
        self._configure(index, **options)
        # ~/.keras/keras.json may say otherwise.
        self.keras.config.set_floatx("float32")
        self.keras.config.set_image_data_format("channels_last")
        self.keras.config.set_dtype_policy(policy)
        self.keras.ops.convert_to_numpy(self.keras.ops.ones(1) + 1)  # Starts the runtime.

    @abstractmethod
    def gpus(self) -> list[str]:
        """The names of the GPUs that the back end sees."""

    @abstractmethod
    def _configure(self, index: int, threads: int | None, tf32: bool) -> None: ...

    @abstractmethod
    def threads(self) -> int | None: ...

    @abstractmethod
    def is_on_device(self, variable: Any) -> bool:
        """Whether the variable is on the device that was asked for."""

    @abstractmethod
    def traced(self, function: Function) -> Function:
        """Wrap `function` as the back end wraps a step of `fit`. It records no gradients by itself."""

    @abstractmethod
    def gradients(self, losses: Function, variables: Sequence[Any]) -> tuple[Any, list[Any]]:
        """Return the loss and its gradients. `losses` gives the loss and a scaled copy to differentiate."""

    @abstractmethod
    def gpu_peak(self) -> int | None: ...

    def generator(self) -> Any:
        """The module with `get_rng_state`, if Keras's layers draw from the library's own generator."""
        return None


class TensorFlow(Backend):
    def gpus(self) -> list[str]:
        config = self.library.config
        details = map(config.experimental.get_device_details, config.list_physical_devices("GPU"))
        return [each.get("device_name", "GPU") for each in details]

    def _configure(self, index: int, threads: int | None, tf32: bool) -> None:
        config = self.library.config
        if self.compile and self.device == "mps":
            raise UnsupportedError("tensorflow-metal has no XLA compiler. Use compile=false.")
        chosen = [] if self.device == "cpu" else [config.list_physical_devices("GPU")[index]]
        config.set_visible_devices(chosen, "GPU")
        if self.device == "cuda":
            config.experimental.set_memory_growth(chosen[0], True)
        config.experimental.enable_tensor_float_32_execution(tf32)
        if threads:
            config.threading.set_intra_op_parallelism_threads(threads)
            config.threading.set_inter_op_parallelism_threads(threads)

    def threads(self) -> int | None:
        return int(self.library.config.threading.get_intra_op_parallelism_threads()) or None

    def is_on_device(self, variable: Any) -> bool:
        return ("CPU" if self.device == "cpu" else "GPU") in variable.value.device

    def traced(self, function: Function) -> Function:
        graph: Function = self.library.function(function, jit_compile=self.compile)
        return graph

    def gradients(self, losses: Function, variables: Sequence[Any]) -> tuple[Any, list[Any]]:
        with self.library.GradientTape() as tape:
            loss, scaled = losses()
        found = tape.gradient(scaled, variables)
        return loss, [each if each is None else self.library.convert_to_tensor(each) for each in found]

    def gpu_peak(self) -> int | None:
        with suppress(ValueError):  # Metal's allocator keeps no statistics.
            return int(self.library.config.experimental.get_memory_info("GPU:0")["peak"]) or None
        return None


class Torch(Backend):
    def gpus(self) -> list[str]:
        torch = self.library
        if torch.backends.mps.is_available():
            return ["MPS"]
        return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]

    def _configure(self, index: int, threads: int | None, tf32: bool) -> None:
        torch = self.library
        if self.compile:
            raise UnsupportedError("compile=true is XLA, which needs keras.backend=tensorflow.")
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
        if self.device == "cuda":
            torch.cuda.set_device(index)
        if threads:
            torch.set_num_threads(threads)

    def threads(self) -> int | None:
        return int(self.library.get_num_threads())

    def is_on_device(self, variable: Any) -> bool:
        return bool(variable.value.device.type == self.device)

    def traced(self, function: Function) -> Function:
        eager: Function = self.library.no_grad()(function)
        return eager

    def gradients(self, losses: Function, variables: Sequence[Any]) -> tuple[Any, list[Any]]:
        with self.library.enable_grad():
            loss, scaled = losses()
        found = self.library.autograd.grad(scaled, [each.value for each in variables], allow_unused=True)
        return loss.detach(), list(found)

    def gpu_peak(self) -> int | None:
        return int(self.library.cuda.max_memory_allocated()) if self.device == "cuda" else None

    def generator(self) -> Any:
        return self.library if self.device == "cpu" else getattr(self.library, self.device)


def load_backend() -> Backend:
    """Import Keras on the back end that $KERAS_BACKEND names."""
    name = os.environ["KERAS_BACKEND"]
    library, keras = _load(name), _load("keras")
    if int(keras.__version__.partition(".")[0]) < 3:
        raise UnsupportedError(f"{sys.executable} has Keras {keras.__version__}, and 3 or later is needed.")
    return {"tensorflow": TensorFlow, "torch": Torch}[name](library, keras)


def _load(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except Exception as error:  # A plug-in of the wrong version raises TensorFlow's own errors.
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            raise UnsupportedError(f"{sys.executable} has no {name}.") from None
        raise UnsupportedError(f"{name} does not load in {sys.executable}: {first_line(error)}.") from error
