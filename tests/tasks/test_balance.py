"""`balance`, held against the shares that they promise and scikit-learn's weights."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.utils.class_weight import compute_class_weight

from runner.data.loaders.choices import balancing_chances
from runner.data.loaders.sampler import Sampler
from tests.support import targets
from tests.support.batches import epoch, load
from tests.trial.test_resume import assert_same, attempt  # noqa: F401

COUNTS = (400, 40, 10)


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    folder, labels = tmp_path_factory.mktemp("skewed"), np.repeat(range(3), COUNTS)
    inputs = np.random.default_rng(0).normal(labels[:, None], size=(len(labels), 4)).astype(np.float32)
    np.savez(folder / "data.npz", x_train=inputs, y_train=labels, x_val=inputs[::5] + 0.1, y_val=labels[::5])
    data = ("dataset=npz", f"dataset.path={folder / 'data.npz'}", f"data_dir={folder}")
    return (*data, "dataset.limit=null", "model.hidden=[]")


def test_sampling_draws_each_class_equally_often_and_validates_on_all(skewed, device):
    data = load(*skewed, "balance=sampling", f"device={device}")
    drawn = [epoch(data.train, number, device)[1] for number in range(8)]
    assert {len(labels) for labels in drawn} == {sum(COUNTS)}
    assert not torch.equal(drawn[0], drawn[1])
    assert (torch.cat(drawn).bincount() / (8 * sum(COUNTS))).tolist() == pytest.approx([1 / 3] * 3, abs=0.025)
    assert epoch(data.val, device=device)[1].bincount().tolist() == [80, 8, 2]


@given(st.lists(st.integers(0, 5), min_size=1, max_size=40))
def test_each_class_that_occurs_has_the_same_chance(labels):
    chances = balancing_chances(torch.tensor(labels))
    by_class = np.bincount(labels, chances)[np.unique(labels)]
    assert by_class == pytest.approx(1 / len(set(labels)))


def test_several_labels_or_a_mask_count_as_the_rarest():
    pixels = torch.tensor([[9, 0], [9, 0], [9, 0], [5, 4], [0, 0]])
    expected = np.array([1 / 4, 1 / 4, 1 / 4, 1, 1])
    for labels in (pixels, (pixels > 0).float()):
        assert balancing_chances(labels) == pytest.approx(expected / expected.sum())


def test_processes_share_the_draws_of_one():
    def rows(**share):
        chances = balancing_chances(torch.tensor([0] * 10 + [1] * 2))
        return Sampler(12, 12, 3, 2, shuffle=True, chances=chances, **share).rows(0).view(-1, 3)

    assert torch.equal(rows(rank=0, processes=2), rows()[0::2])
    assert torch.equal(rows(rank=1, processes=2), rows()[1::2])


def test_the_weights_are_scikit_learns_balanced_ones(train, skewed, device):
    weights = compute_class_weight("balanced", classes=np.arange(3), y=np.repeat(range(3), COUNTS))
    common = (*skewed, "optimizer=sgd", f"device={device}")
    given, found = train(*common, f"loss.weight={weights.tolist()}"), train(*common, "balance=weights")
    torch.testing.assert_close(found.weights, given.weights)
    assert found.metrics.val_loss == pytest.approx(given.metrics.val_loss)
    assert found.metrics.val_loss != pytest.approx(train(*common).metrics.val_loss, rel=0.01)


@pytest.mark.parametrize("kind", ["labels", "binary"])
def test_positives_weigh_as_much_as_negatives(train, kind):
    positives = targets.datasets(kind)[0].tensors[1].view(targets.TRAIN, -1).sum(0)
    ratios = ((targets.TRAIN - positives) / positives).tolist()
    common = (*targets.use(kind), "loss=bce", "optimizer=sgd")
    found, given = train(*common, "balance=weights"), train(*common, f"loss.pos_weight={ratios}")
    torch.testing.assert_close(found.weights, given.weights)


@pytest.mark.parametrize("balance", ["sampling", "weights"])
def test_resuming_is_bit_for_bit(attempt, skewed, balance):  # noqa: F811
    overrides = (*skewed, f"balance={balance}", "epochs=2")
    attempt("broken", *overrides, stop=3)
    resumed = attempt("broken", *overrides)
    assert resumed.result.resumed_at_steps == [3]
    assert_same(resumed, attempt("whole", *overrides))


@pytest.mark.parametrize("balance", ["sampling", "weights"])
def test_numbers_cannot_be_balanced(train, balance):
    reason = train(*targets.use("numbers"), f"balance={balance}").result.reason
    assert f"balance={balance} needs samples with classes or labels" in reason
