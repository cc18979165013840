"""The settings that an MLX trial cannot honour."""

from collections.abc import Iterator

from runner.backends.mlx.optimizers import RULES
from runner.errors import UnsupportedError
from runner.records.result import spell
from runner.spec import Spec

# The other speed-ups are torch's own.
SPEEDUPS = ("resident_data", "batched_transforms", "deferred_loss", "compile")


def refuse_unsupported(spec: Spec) -> None:
    if found := list(_unsupported(spec)):
        fix = "Leave it out" if len(found) == 1 else "Leave them out"
        raise UnsupportedError(f"MLX trials cannot honour {', '.join(found)}. {fix}, or use framework=torch.")


def _unsupported(spec: Spec) -> Iterator[str]:
    def unless(key: str, value: object, *honoured: object) -> Iterator[str]:
        if value not in honoured:
            yield f"{key}={spell(value)}"

    yield from unless("activations", spec.activations, "keep", "recompute")
    yield from unless("offload.release_memory", spec.offload.release_memory, None, False)
    yield from unless("optimizer._target_", spec.optimizer.target, *RULES)
    yield from unless("processes", spec.processes, 1)
    yield from unless("profile", spec.profile, False)
    yield from unless("threads", spec.threads, None)
    yield from (f"hooks.{name}" for name in spec.hooks)
    for name, wish in spec.speedups.model_dump(exclude=set(SPEEDUPS)).items():
        # MLX's images are always channels-last.
        yield from unless(f"speedups.{name}", wish, None, name == "channels_last")
