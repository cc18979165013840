"""Lists the operators of a step that MPS lacks. It reads torch's operator table, so it needs no Mac."""

from functools import cache
from importlib.resources import files
from itertools import islice
from typing import Any

import yaml

from runner import devices
from runner.backends.torch.backend import TorchBackend
from runner.devices.torch_private import TorchDispatchMode
from runner.spec import Spec

# torch picks these only on a CPU; on MPS the same layers take other paths.
_CPU_PATHS = ("_for_cpu", "mkldnn")


def missing_on_mps(spec: Spec) -> list[str]:
    """Run a step of two samples on the CPU, and name its operators that have no MPS kernel."""
    small = {"batch": min(spec.batch, 2), "accumulation": 1, "compile": False, "workers": 0}
    spec = spec.model_copy(update={"device": "cpu", "precision": "fp32", **small})
    engine = TorchBackend(spec, devices.select(spec)).engine
    loader = engine.step.loader
    micro_batches = list(islice(loader.batches(0), 1))
    with _OperatorRecorder() as recorder:
        engine.train(loader.sampler.sizes(0), micro_batches, spec.lr)
    return sorted(f"aten::{name}" for name in recorder.names if lacks(name))


def lacks(name: str) -> bool:
    """Whether MPS has no kernel for an operator. `name` is spelled as in the table, such as `add.Tensor`."""
    entry = _table().get(name)
    if entry is None or any(path in name for path in _CPU_PATHS):
        return False
    backends = {key.strip() for keys in entry.get("dispatch", {}) for key in keys.split(",")}
    if "MPS" in backends or any(key.startswith("Composite") and "Nested" not in key for key in backends):
        return False
    if "structured_delegate" in entry:
        return lacks(entry["structured_delegate"])
    return bool(backends)  # An operator that lists no kernel is composed of other operators.


@cache
def _table() -> dict[str, dict[str, Any]]:
    text = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text("utf-8")
    entries = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return {entry["func"].partition("(")[0]: entry for entry in entries}


class _OperatorRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "aten":
            self.names.add(func.__name__.removesuffix(".default"))
        return func(*args, **(kwargs or {}))
