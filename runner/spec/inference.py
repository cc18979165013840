"""The settings of `mode=inference`."""

from typing import Annotated, Literal

from runner.spec.values import Settings, usual_spelling

# These keys, and those nested in them, mean nothing to a trial that only runs the model.
TRAINING_KEYS = (
    *(
        "optimizer",
        "scheduler",
        "lr",
        "decay",
        "clip",
        "ema",
        "accumulation",
        "epochs",
        "shuffle",
        "drop_last",
    ),
    *("augment", "resized_crop", "randaugment", "randaugment_ops", "mixup", "cutmix", "transform", "balance"),
    *("eval_every", "log_every", "metrics", "monitor", "patience", "target_accuracy", "stop_at_target"),
    *("activations", "offload", "speedups.fused_optimizer", "speedups.deferred_loss", "checkpoint_every"),
    *("speedups.split_by_length", "state_limit"),
    *("workers", "persistent_workers", "folds", "hooks", "profile", "profiler", "verify"),
)
INFERENCE_OBJECTIVES = ("speed", "latency", "memory", "energy", "power")


class InferenceSpec(Settings):
    mode: Annotated[Literal["train", "inference"], usual_spelling(train=["training"])] = "train"
    # The folder of the trial whose weights are run. Without one, they are fresh.
    trial: str | None = None
