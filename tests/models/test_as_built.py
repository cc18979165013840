"""The user's model stays as they built it."""

import pytest
import torch
from torch import nn

from tests.support.custom import use

POINTS = (*use("dataset", "points"), "batch=8", "lr=0.1")


def here(name, *arguments):
    return use("model", f"{__name__}.{name}", *arguments)


def with_backbone(num_classes, how):
    backbone = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Dropout())
    model = nn.Sequential(backbone, nn.BatchNorm1d(4), nn.Linear(4, num_classes))
    if "frozen" in how:
        backbone.requires_grad_(False)
    for word, module in (("backbone", backbone), ("norm", backbone[1]), ("whole", model)):
        if word in how:
            module.eval()
    return model


@pytest.mark.parametrize(
    ("how", "tracked"),
    [("frozen_backbone", 0), ("frozen_whole", 0), ("norm", 0), ("frozen", 6), ("backbone", 6), ("whole", 6)],
)
def test_what_was_put_in_eval_mode_for_good_stays_there_and_all_else_trains(train, how, tracked):
    weights = train(*POINTS, *here("with_backbone", f"how={how}"), "epochs=2").weights
    assert (weights["0.1.num_batches_tracked"], weights["1.num_batches_tracked"]) == (tracked, 6)


class TwoHeads(nn.Module):
    """A hidden layer has as many units as the data has classes, and the heads are not declared last."""

    def __init__(self, num_classes):
        super().__init__()
        self.head, self.other_head = nn.Linear(6, num_classes), nn.Linear(3, num_classes)
        self.first, self.second = nn.Linear(5, 3), nn.Linear(3, 6)

    def forward(self, inputs):
        narrow = self.first(inputs).relu_()
        return self.head(self.second(narrow)) + self.other_head(narrow)


@pytest.mark.parametrize("saved_classes", [3, 7])
def test_every_head_is_replaced_if_it_must_be_and_is_trained(train, tmp_path, saved_classes):
    torch.save(saved := TwoHeads(saved_classes).state_dict(), file := tmp_path / "weights.pt")
    weights = train(*POINTS, *here("TwoHeads", f"pretrained={file}", "freeze=true")).weights
    changed = {name.partition(".")[0] for name in saved if not torch.equal(saved[name], weights[name])}
    assert changed == {"head", "other_head"}


class WithBox(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.box, self.scores, self.body = nn.Linear(6, 4), nn.Linear(6, num_classes), nn.Linear(5, 6)

    def forward(self, inputs):
        features = self.body(inputs)
        return self.scores(features) + self.box(features)[:, :3]


def test_a_head_of_another_size_is_not_frozen(train):
    applied = train(*POINTS, *here("WithBox", "freeze=true")).result.applied
    assert applied.trained_parameters == 7 * 4 + 7 * 3


class Centres(nn.Linear):
    """It keeps the mean of its first batch."""

    def __init__(self, num_classes, how):
        super().__init__(5, num_classes)
        if how != "undeclared":
            self.register_buffer("centre", torch.empty(0) if how == "empty" else None, how != "unsaved")

    def forward(self, inputs):
        if not hasattr(self, "centre"):
            self.register_buffer("centre", None)
        if self.centre is None or not len(self.centre):
            self.centre = inputs.mean(0)
        return super().forward(inputs - self.centre)


@pytest.mark.parametrize("how", ["none", "empty"])
def test_a_buffer_that_forward_fills_in_is_loaded_with_the_weights(train, how):
    first = train(*POINTS, *here("Centres", f"how={how}"))
    again = train(
        *POINTS, *here("Centres", f"how={how}", f"pretrained={first.folder.checkpoint_file}"), "seed=1"
    )
    assert torch.equal(again.weights["centre"], first.weights["centre"])
    assert not any("no place" in sentence for sentence in again.result.warnings)
