"""Advice on memory, which both a trial and its supervisor give."""

from runner.common.text import format_bytes
from runner.spec.trial import Spec

FASTEST_DISK_BYTES_PER_SECOND = 7e9
FASTEST_PCIE_BYTES_PER_SECOND = 64e9

_THRIFTIER = {
    "keep": ("recompute", "disk"),
    "recompute": ("both", "disk"),
    "host": ("recompute", "disk"),
    "disk": (),
    "both": ("disk",),
}


def less_memory(spec: Spec) -> str:
    if not spec.trains_torch_module:
        return "Lower batch, and raise accumulation."
    halved = f"batch={spec.batch // 2} accumulation={spec.accumulation * 2}" if spec.batch > 1 else None
    thriftier = [
        f"activations={mode}" for mode in _THRIFTIER[spec.activations] if mode in spec.activation_modes
    ]
    settings = ", ".join(filter(None, [halved, *thriftier]))
    smaller = "a smaller model, dataset.size or dataset.limit"
    return f"Try {settings}, or {smaller}." if settings else f"Use {smaller}."


def wear(planned_bytes: float) -> str:
    return (
        f"This run writes about {format_bytes(planned_bytes)} of activations, which wears an SSD: a laptop's "
        "lasts for a few hundred TB. activations=recompute writes nothing, and activations=both little."
    )


def no_room_to_set_up(spec: Spec) -> str:
    return (
        f"Out of memory: the trial passed memory_limit={spec.memory_limit} while it loaded the data and "
        "built the model. Raise the limit, or use a smaller dataset or model."
    )
