"""Reading the resume.pt of earlier releases."""

from typing import Any

from runner.backends.base import State
from runner.optim.optimizers import RELATIVE_LR

FORMAT = 2


def upgrade(saved: State) -> State:
    return _from_format_1(saved) if saved["format"] == 1 else saved


def _from_format_1(old: State) -> State:
    progress, curve = dict(old["progress"]), old["parts"]["curve"]
    first, last = (p and dict(zip(("step", "lr", "samples", "loss"), p, strict=True)) for p in curve["ends"])
    state = progress | {
        "timings": old["parts"]["stopwatch"],
        "epoch_rng_state": progress["epoch_rng_state"].numpy().tobytes(),
        "first_point": first,
        "last_point": last,
        **dict(zip(("samples_since_point", "epoch_loss_sum", "epoch_samples"), curve["sums"], strict=True)),
        "score": old["score"] and _score(**old["score"]),
        "reached_target": progress.pop("reached"),
    }
    for group in old["optimizer"]["param_groups"]:
        if "lr_scale" in group:
            group[RELATIVE_LR] = group.pop("lr_scale")
    ranks = old.get("ranks") or [{"parts": old["parts"], "random": old["random"]}]
    for rank in ranks:
        rank["parts"]["loss_sum"] = {"total": rank["parts"]["curve"]["loss_sum"]}
    backend = {
        key: old[key] for key in ("model", "unsaved_buffers", "optimizer", "scaler", "first_gradient_norm")
    }
    return {
        "result": old["result"],
        "data": old.get("data"),
        "train_state": state,
        "backend": backend,
        "ranks": ranks,
    }


def _score(loss: float, accuracy: float, targets: int, confusion: Any) -> dict[str, Any]:
    score: dict[str, Any] = {"values": {"loss": loss, "accuracy": accuracy}, "targets": targets}
    if confusion is not None:
        counts = [(*cell, int(confusion[tuple(cell)])) for cell in confusion.nonzero().tolist()]
        # The names were not saved. Only hooks see this score, and they see no names.
        score["sparse_confusion"] = {"classes": [str(n) for n in range(len(confusion))], "counts": counts}
    return score
