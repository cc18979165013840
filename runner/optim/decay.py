"""`optimizer.weight_decay=auto`, which suits the decay to the amount of data."""

from runner.spec.training import OptimSpec

# A prior on the weights counts for less with every sample. Here it is a decay of 1 at this many.
_SAMPLES_AT_DECAY_1 = 1000
_MAX_DECAY = 4.0
# AdamW shrinks the weights by lr * weight_decay in each step.
_MAX_SHRINKING = 0.1


def with_decay_for(spec: OptimSpec, samples: int) -> OptimSpec:
    if spec.optimizer.arguments.get("weight_decay") != "auto" or not spec.optimizer.is_torchs_own:
        return spec
    decay = min(_SAMPLES_AT_DECAY_1 / samples, _MAX_DECAY, _MAX_SHRINKING / (spec.lr or 1))
    return spec.model_copy(update={"optimizer": spec.optimizer.model_copy(update={"weight_decay": decay})})
