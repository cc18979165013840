"""The settings that a Keras trial cannot honour."""

from collections.abc import Iterator

from runner.backends.keras.translation import OPTIMIZERS
from runner.errors import UnsupportedError
from runner.records.result import spell
from runner.spec import Spec


def refuse_unsupported(spec: Spec) -> None:
    if found := list(_unsupported(spec)):
        fix = "Leave it out" if len(found) == 1 else "Leave them out"
        raise UnsupportedError(
            f"Keras trials cannot honour {', '.join(found)}. {fix}, or use framework=torch."
        )


def _unsupported(spec: Spec) -> Iterator[str]:
    def unless(key: str, value: object, *honoured: object) -> Iterator[str]:
        if value not in honoured:
            yield f"{key}={spell(value)}"

    yield from unless("activations", spec.activations, "keep")
    yield from unless("balance", spec.balance, "none")
    yield from unless("ema", spec.ema, None, 0)
    yield from (key for key in spec.augmentations if key != "augment")
    yield from unless("memory_limit", spec.memory_limit, None)
    yield from unless("offload.release_memory", spec.offload.release_memory, None, False)
    yield from unless("processes", spec.processes, 1)
    yield from unless("profile", spec.profile, False)
    yield from unless("verify", spec.verify, False)
    yield from unless("workers", spec.workers, None, 0)
    yield from unless("shuffle", spec.shuffle, True, False)
    yield from unless("mps.memory_fraction", spec.mps.memory_fraction, 1)
    yield from unless("model.pretrained", spec.model.pretrained, None, False)
    yield from unless("adapter", spec.adapter.name, "none")
    yield from unless("model.freeze", spec.model.freeze, None, False)
    yield from (f"hooks.{name}" for name in spec.hooks)
    for name, wish in spec.speedups.model_dump(exclude={"deferred_loss"}).items():
        # Keras's images are always channels-last, and it has none of the other speed-ups.
        yield from unless(f"speedups.{name}", wish, None, name == "channels_last")

    optimizer, loss = spec.optimizer, spec.loss
    if optimizer.target in OPTIMIZERS:
        for key in optimizer.arguments.keys() - {*OPTIMIZERS[optimizer.target], "weight_decay"}:
            yield from unless(f"optimizer.{key}", optimizer.arguments[key], None, False)
    else:
        yield f"optimizer._target_={optimizer.target}"
    if loss.target == "torch.nn.CrossEntropyLoss":
        for key in loss.arguments.keys() - {"label_smoothing"}:
            yield from unless(f"loss.{key}", loss.arguments[key], None, "mean", -100)
    else:
        yield f"loss._target_={loss.target}"
