"""`speedups.split_by_length`: less padding on the CPU, and the same step."""

import numpy as np
import pandas as pd
import pytest
import torch

from runner.data.loaders.length_groups import length_groups
from runner.tools.doctor.probes import check_step
from tests.fine_tuning.test_language_model import backend_of
from tests.support import small, spec_of
from tests.support.hf_models import hf, reviews


@pytest.mark.parametrize("seed", range(20))
def test_the_groups_hold_each_row_once_and_each_cut_pays(seed):
    random = np.random.default_rng(seed)
    widths = random.lognormal(3, random.uniform(0, 1), random.integers(1, 200)).astype(int) + 1
    groups = length_groups(widths)
    assert sorted(np.concatenate(groups)) == list(range(len(widths)))
    saved = len(widths) * widths.max() - sum(len(rows) * widths[rows].max() for rows in groups)
    assert saved >= 128 * (len(groups) - 1)


def test_a_long_text_no_longer_pads_the_short_ones():
    assert [rows.tolist() for rows in length_groups(np.array([8, 100, 12, 8]))] == [[1], [0, 2, 3]]
    assert [rows.tolist() for rows in length_groups(np.array([8, 40, 12, 8]))] == [[0, 1, 2, 3]]


@pytest.fixture
def uneven(tmp_path):
    """One review in five is long."""
    table = reviews(tmp_path / "reviews.csv")
    frame = pd.read_csv(tmp_path / "reviews.csv")
    frame.loc[::5, "review"] += " the cat sat on the mat" * 8
    frame.to_csv(tmp_path / "reviews.csv", index=False)
    return (*table, "dataset.text=review", "dataset.target=label", "batch=48", "optimizer=sgd", "lr=0.1")


def one_step(*settings):
    """The shapes that the model saw, the loss, and the weights afterwards."""
    backend, shapes = backend_of(*settings), []
    embedding, loader = backend.model.get_input_embeddings(), backend.data.train
    embedding.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    backend.train(loader.sampler.sizes(0), loader.batches(0), 0.1)
    return shapes, backend.step.loss_sum, backend.model.state_dict()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("bert", "dataset.text=[review,title] dataset.target=stars"),
        ("bert", "loss.weight=[1,9] batch=24 accumulation=2"),
        ("bert", "+loss.reduction=sum clip=null lr=0.001"),
        ("gpt2", "adapter=lora activations=recompute"),
    ],
)
def test_the_step_is_that_of_the_whole_batch_in_half_the_tokens(uneven, kind, settings):
    common = (*hf(kind), *uneven, *settings.split())
    (parts, *ours), (whole, *plain) = one_step(*common), one_step(*common, "engine=plain")
    assert sum(shape[0] for shape in parts) == sum(shape[0] for shape in whole) == 48
    assert sum(map(np.prod, parts)) < 0.5 * sum(map(np.prod, whole))
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-5)


def against_the_batch(outputs, targets):
    return torch.nn.functional.cross_entropy(outputs - outputs.mean(0), targets)


def own_loss(label_smoothing, weight):
    return against_the_batch


def test_a_loss_of_your_own_sees_the_whole_batch(uneven):
    loss = f"loss._target_={__name__}.own_loss"
    shapes, _, _ = one_step(*hf("bert"), *uneven, loss)
    assert [shape[0] for shape in shapes] == [48]


def test_the_doctor_can_check_such_a_step(uneven):
    check = check_step(spec_of(*small(*hf("bert"), *uneven)))
    assert check.passed, check.verdict
