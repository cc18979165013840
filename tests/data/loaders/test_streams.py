"""IterableDatasets."""

from itertools import cycle, islice

import pytest
import torch
from torch.nn import functional

from runner import devices
from runner.data.loaders.sampler import WHOLE, Shard
from runner.data.loading import load_data
from runner.devices.speedups import SpeedupFlags
from runner.errors import TrialWarning
from tests.ports.conftest import resume  # noqa: F401
from tests.ports.plain import Plain, seeded
from tests.support import odd, small, spec_of
from tests.support.odd import ROWS, X, use

SGD = ("optimizer=sgd", "scheduler=constant", "lr=0.1", "batch=10", "log_every=1", *use("model", "One"))


def stream(kind, *others):
    return (*use("dataset", "streams", f"kind={kind}"), *SGD, *others)


def load(*overrides, shard=WHOLE):
    spec = spec_of(*small(*overrides))
    device = devices.select(spec)
    return load_data(spec, device, SpeedupFlags(spec, device), shard=shard)


def rows_of(loader):
    """Each batch's samples, by their rows in X."""
    return [torch.cdist(batch[1][0], X).argmin(1).tolist() for batch in loader.batches(0)]


@pytest.mark.parametrize(("kind", "epochs", "seen"), [("finite", 1, 70), ("counted", 3, 72)])
def test_it_trains_as_a_plain_loop(train, kind, epochs, seen):
    model = seeded(odd.One)
    plain = Plain(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), batch=10)
    samples = odd.Counted() if kind == "counted" else list(islice(cycle(ROWS[:24]), 70))
    plain.fit((samples, ROWS[24:]), lambda batch: functional.cross_entropy(model(batch[0]), batch[1]), epochs)
    trained = train(*stream(kind, "steps=7" if kind == "finite" else "epochs=3"))
    plain.assert_matches(trained)
    assert (trained.metrics.samples_seen, trained.metrics.val_samples) == (seen, 12)
    assert trained.metrics.train_samples == (24 if kind == "counted" else None)


@pytest.mark.parametrize("kind", ["endless", "counted", "alone"])
def test_it_resumes_at_the_same_sample(train, resume, kind):  # noqa: F811
    overrides = stream(kind, "steps=9", *use("model", "normed"))
    torch.testing.assert_close(resume(*overrides, after=7).weights, train(*overrides).weights, rtol=0, atol=0)


def test_an_endless_stream_never_repeats_and_can_be_profiled(train):
    data = load(*stream("endless", "steps=30"))
    inputs = torch.cat([batch[1][0] for loader in (data.train, data.val) for batch in loader.batches(0)])
    assert len(inputs.unique(dim=0)) == 300 + 100
    trained = train(*stream("endless", "steps=40", "profile=true", "profiler.steps=1"))
    assert trained.result.learned
    assert trained.folder.profile_file.exists(), trained.result.warnings


def test_samples_that_validate_are_never_trained_on():
    data = load(*stream("alone", "steps=12"))
    trained, validated = (
        {row for batch in rows_of(part) for row in batch} for part in (data.train, data.val)
    )
    assert validated
    assert sorted([*trained, *validated]) == list(range(36))


@pytest.mark.parametrize(("kind", "length"), [("finite", "steps=2"), ("counted", "epochs=1")])
def test_processes_take_the_batches_in_turn(kind, length):
    whole = rows_of(load(*stream(kind, length, "accumulation=2")).train)
    first, second = (rows_of(load(*stream(kind, length), shard=Shard(rank, 2)).train) for rank in (0, 1))
    assert (first, second[: len(whole) // 2]) == (whole[::2], whole[1::2])
    assert len(second) == len(first)


def test_workers_give_no_sample_twice():
    overrides = ("steps=2", "batch=12", "workers=2")
    sharded = load(*stream("sharded", *overrides))
    with pytest.warns(TrialWarning, match="1 worker instead of 2"):
        whole = load(*stream("finite", *overrides))
    assert (sharded.workers, whole.workers) == (2, 1)
    for data in (sharded, whole):
        assert sorted(row for batch in rows_of(data.train) for row in batch) == list(range(24))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (stream("finite"), "steps=1000"),
        (stream("generator"), "only once"),
        (stream("miscounted"), "has 30 samples to train on, but it gave 24"),
        (stream("finite", "steps=2", "dataset.holdout=0.2"), "cannot be cut"),
        (stream("finite", "steps=2", "balance=sampling"), "balance=sampling"),
        (stream("endless", "steps=2", "dataset.val_limit=null"), "dataset.val_limit=1000"),
    ],
)
def test_what_cannot_be_done_is_explained(train, monkeypatch, overrides, message):
    monkeypatch.setattr("runner.data.streams._MAX_SAMPLES", 50)
    assert message in train(*overrides).result.reason
