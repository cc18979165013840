"""Schedules, held against torch's."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from runner.optim import schedules


def torchs(make, steps):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    scheduler, rates = make(optimizer), []
    for _ in range(steps):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return pytest.approx(rates, rel=1e-6, abs=1e-12)


def ours(schedule, steps):
    return [schedule(done) for done in range(steps)]


@given(st.integers(1, 60), st.floats(0, 0.05))
def test_cosine(steps, least):
    expected = torchs(lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, steps, least), steps)
    assert ours(schedules.cosine(0.1, steps, min_lr=least), steps) == expected


@given(st.integers(12, 60), st.floats(0.1, 0.9))
def test_one_cycle(steps, rise):
    expected = torchs(lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, steps, pct_start=rise), steps)
    assert ours(schedules.one_cycle(0.1, steps, pct_start=rise), steps) == expected


def test_step():
    every_epoch = torchs(lambda optimizer: lr_scheduler.StepLR(optimizer, 10, 0.5), 40)
    assert ours(schedules.step(0.1, 40, 5, gamma=0.5, every=2), 40) == every_epoch
    milestones = torchs(lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [20, 30]), 40)
    assert ours(schedules.step(0.1, 40, 5, milestones=[4, 6]), 40) == milestones
    assert ours(schedules.step(0.1, 40, 5, milestones=[20, 30], unit="steps"), 40) == milestones
    assert ours(schedules.step(0.1, 40, 5), 40) == milestones


@pytest.mark.parametrize("name", ["constant", "cosine", "step", "one_cycle"])
def test_warm_up_rises_to_the_rate(train, name):
    trained = train(
        f"scheduler={name}", "scheduler.warmup_steps=4", "steps=12", "lr=0.002", "model.hidden=[]"
    )
    rates = trained.series("train", "lr")
    assert rates[0] < rates[1] < rates[2] < rates[3] == max(rates) == pytest.approx(0.002)


@given(st.integers(1, 8), st.integers(0, 12), st.floats(0.01, 1))
def test_short_runs_stay_within_the_rate(steps, warmup, rise):
    for schedule in (schedules.cosine(0.1, steps, warmup), schedules.one_cycle(0.1, steps, warmup, rise)):
        assert all(0 < rate <= 0.1 + 1e-12 for rate in ours(schedule, steps))
