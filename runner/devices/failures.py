"""From an exception to a status and a sentence."""

import re

from runner.common.text import first_line
from runner.common.tracebacks import own_traceback
from runner.devices import Device
from runner.errors import DivergedError, RequestError, SetUpMemoryError, TrialError, UnsupportedError
from runner.records.result import Status
from runner.spec import Spec
from runner.spec.advice import less_memory, no_room_to_set_up

SEE_LOG = " The traceback is in trial.log."
_ONLY_FLOAT32 = "Inputs are float32, unless the task is your own and all of the model is float64."


def explain(
    error: BaseException, spec: Spec, device: Device | None, of_connection: tuple[Status, str] | None = None
) -> tuple[Status, str]:
    """`of_connection` is the process group's diagnosis, which counts only if the device has none."""
    if type(error) is RuntimeError and isinstance(error.__cause__, StopIteration):
        # The loop is a generator, which wraps this error.
        error = error.__cause__
    if isinstance(error, UnsupportedError):
        return "unsupported", str(error)
    if isinstance(error, RequestError):
        return "error", str(error)
    if isinstance(error, SetUpMemoryError):
        return "oom", no_room_to_set_up(spec)
    if isinstance(error, DivergedError):
        wider = ", or use precision=bf16" if spec.precision == "fp16" else ""
        return "diverged", f"{error} Lower lr, or set clip=1{wider}."
    if isinstance(error, TrialError):
        status, reason = error.status, str(error)
    else:
        status, reason = (device and device.diagnose(error)) or of_connection or _on_any_device(error)
    return status, f"{reason} {less_memory(spec)}" if status == "oom" else reason


def _on_any_device(error: BaseException) -> tuple[Status, str]:
    text = str(error)
    if isinstance(error, MemoryError) or "DefaultCPUAllocator: can't allocate memory" in text:
        return "oom", "Out of main memory."
    if "Expected more than 1 value per channel" in text:
        return "unsupported", "BatchNorm cannot train on one value per channel. Raise batch or dataset.size."
    if re.search(r"not (support|compatible with) sparse gradients|add\(sparse, dense\)", text):
        return "unsupported", (
            "The optimizer cannot take sparse gradients. "
            "Use optimizer=sgd without weight decay, or build the embedding with sparse=False."
        )
    reason = own_traceback(error) or f"{type(error).__name__}: {first_line(error).rstrip('.')}.{SEE_LOG}"
    mixes_floats = isinstance(error, RuntimeError) and {"double", "float"} <= set(
        re.findall(r"\w+", text.lower())
    )
    return "error", f"{_ONLY_FLOAT32} {reason}" if mixes_floats else reason
