"""timm's train.py: its factories of optimizers and schedulers, and mixup with soft targets."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from runner.tasks import Task
from tests.ports.plain import Plain, draws, port, seeded, warned

timm = pytest.importorskip("timm")

from timm.data import Mixup  # noqa: E402
from timm.optim import create_optimizer_v2  # noqa: E402
from timm.scheduler import create_scheduler_v2  # noqa: E402


def photos():
    images, labels = torch.randn(28, 3, 8, 8, generator=draws(1)), torch.arange(28) % 4
    return TensorDataset(images[:20], labels[:20]), TensorDataset(images[20:], labels[20:])


def transformer():
    return timm.models.VisionTransformer(
        8, 4, num_classes=4, embed_dim=8, depth=2, num_heads=2, qkv_bias=False, drop_path_rate=0.2
    )


def mixup():
    return Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=4)


class Mixed(Task):
    def __init__(self):
        super().__init__()
        self.mix = mixup()

    def split(self, batch):
        return self.mix(*batch) if self.training else batch

    def loss(self, outputs, targets):
        return functional.cross_entropy(outputs, targets)


def settings(**optimizer):
    return (
        *port(
            model=transformer,
            dataset=photos,
            task=Mixed,
            optimizer=create_optimizer_v2,
            scheduler=create_scheduler_v2,
        ),
        *(f"++optimizer.{key}={value}" for key, value in optimizer.items()),
        *("++scheduler.warmup_epochs=1", "++scheduler.step_on_epochs=false"),
        *("lr=0.01", "clip=1", "batch=8", "epochs=3"),
    )


def plain_loop(**options):
    model, mix, (training, validation) = seeded(transformer), mixup(), photos()
    plain = Plain(model, create_optimizer_v2(model, lr=0.01, **options), batch=8, clip=1)
    scheduler, epochs = create_scheduler_v2(
        plain.optimizer, num_epochs=3, warmup_epochs=1, step_on_epochs=False, updates_per_epoch=3
    )

    def loss_of(batch):
        images, targets = mix(*batch) if model.training else batch
        return functional.cross_entropy(model(images), targets)

    for epoch in range(epochs):
        plain.train(training, loss_of, after_step=lambda: scheduler.step_update(len(plain.rates)))
        plain.validate(validation, loss_of)
        scheduler.step(epoch + 1)
    return plain


def test_weight_decay_spares_what_timm_spares(train):
    options = {"opt": "adamw", "weight_decay": 0.5}
    plain_loop(**options).assert_matches(train(*settings(**options), "engine=plain"))


def test_layer_decay_lookahead_and_mixup_survive_resume(resume):
    options = {"opt": "lookahead_lamb", "weight_decay": 0.5, "layer_decay": 0.7}
    plain_loop(**options).assert_matches(resume(*settings(**options), after=7))


def test_a_schedule_that_outlasts_the_run_is_named(train):
    trained = train(*settings(), "++scheduler.cooldown_epochs=2", "epochs=2")
    assert warned(trained, "lasts 4 epochs")


def test_a_plateau_that_waits_for_the_loss_to_rise_is_refused(train):
    result = train(*settings(), "++scheduler.sched=plateau", "++scheduler.step_on_epochs=true").result
    assert (result.status, result.metrics.steps) == ("error", None)
    assert "lower is better" in result.reason


class Viewing(nn.Module):
    def __init__(self):
        super().__init__()
        self.features, self.head = nn.Conv2d(3, 2, 5), nn.Linear(32, 4)

    def forward(self, images):
        return self.head(self.features(images).view(-1, 32))


class Counted(Mixed):
    def loss_denominator(self, targets):
        return len(targets)


def test_each_batch_is_mixed_once_though_it_is_weighed_and_the_first_step_is_tried_twice(train):
    model, mix = seeded(Viewing), mixup()

    def loss_of(batch):
        if model.training:
            halves = [mix(*half) for half in zip(*(each.split(4) for each in batch), strict=True)]
            batch = [torch.cat(each) for each in zip(*halves, strict=True)]
        return functional.cross_entropy(model(batch[0]), batch[1])

    plain = Plain(model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), batch=8)
    plain.fit(photos(), loss_of, epochs=1)
    trained = train(
        *port(model=Viewing, dataset=photos, task=Counted),
        *("optimizer=sgd", "batch=4", "accumulation=2", "speedups.channels_last=true"),
    )
    assert ".view()" in trained.result.applied.speedups_left_out["channels_last"]
    plain.assert_matches(trained)
