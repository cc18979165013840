"""A user's own task gets all that the built-in ones get, and trains as a plain PyTorch loop does."""

import pytest
import torch
from torch.nn import functional

from runner import devices
from runner.backends.torch.backend import TorchBackend
from runner.errors import TrialWarning
from runner.records.files import read_record
from runner.records.profile import Profile
from runner.tools.doctor.probes import check_step
from tests.support import custom, small, spec_of, tasks
from tests.support.tasks import TAGGING, use

SGD = ("optimizer=sgd", "scheduler=constant", "lr=0.3", "shuffle=false", "epochs=3")
NUMBERS = (*use("dataset", "numbers"), "model.hidden=[]")
REGRESSION = (*NUMBERS, *use("task", "Regression"), *custom.use("loss", "torch.nn.MSELoss"))


def tag_plainly(model_arguments=(), data_arguments=()):
    torch.manual_seed(0)
    model, task = tasks.Tagger(*model_arguments), tasks.Tagging()
    train, val = tasks.sentences(*data_arguments)
    optimizer = torch.optim.SGD([*model.parameters(), task.temperature], 0.3, momentum=0.9)

    def loss_and_accuracy(samples):
        batch = task.collate(samples)
        logits = model(batch["words"], batch["lengths"])["logits"]
        real = batch["tags"] != tasks.PADDING
        loss = functional.cross_entropy(logits[real] * task.temperature, batch["tags"][real])
        return loss, (logits[real].argmax(-1) == batch["tags"][real]).float().mean()

    for _ in range(3):
        for start in range(0, len(train), 10):
            optimizer.zero_grad()
            loss_and_accuracy(train[start : start + 10])[0].backward()
            optimizer.step()
    loss, accuracy = loss_and_accuracy(val)
    return dict(model.state_dict()), {"loss": loss.item(), "tag_accuracy": accuracy.item()}


@pytest.mark.parametrize(
    "overrides", [("batch=10",), ("batch=2", "accumulation=5"), ("batch=5", "accumulation=2", "engine=plain")]
)
def test_sequences_of_any_length_train_and_score_as_one_large_batch(train, device, overrides):
    packs = device != "mps"  # The simulated device has no packed sequences.
    trained = train(*TAGGING, *SGD, *overrides, f"device={device}", f"++model.packs={packs}")
    weights, scores = tag_plainly([packs])
    torch.testing.assert_close(trained.weights, weights, rtol=1e-3, atol=1e-4)
    assert trained.result.scores == {"val": pytest.approx(scores, rel=1e-3)}
    assert trained.metrics.val_accuracy is None
    assert not trained.folder.confusion_file.exists()


@pytest.mark.cuda
@pytest.mark.parametrize("same_length", [True, False])
def test_cuda_graphs_are_kept_by_shape_and_given_up_if_shapes_vary(train, same_length):
    arguments = ("++model.packs=false", f"++dataset.same_length={same_length}", "batch=2", "accumulation=5")
    trained = train(*TAGGING, *SGD, *arguments, "device=cuda", "speedups.cuda_graph=true")
    torch.testing.assert_close(trained.weights, tag_plainly([False], [same_length])[0], rtol=1e-3, atol=1e-4)
    assert trained.result.applied.speedups["cuda_graph"] or not same_length


def test_it_can_be_profiled_counted_and_checked(train):
    trained = train(*TAGGING, "batch=8", "epochs=3", "profile=true", "profiler.steps=1")
    assert not [
        sentence
        for sentence in trained.result.warnings
        if "Too short" not in sentence and "knowing" not in sentence
    ]
    assert {layer.name for layer in read_record(trained.folder.profile_file, Profile).layers} >= {
        "rnn",
        "head",
    }
    assert trained.metrics.flops_per_sample > 0
    assert check_step(spec_of(*small(*TAGGING, "batch=8")), False).passed


def test_workers_collate_too(train):
    alone, helped = (train(*TAGGING, "batch=8", f"workers={workers}") for workers in (0, 1))
    torch.testing.assert_close(helped.weights, alone.weights, rtol=0, atol=0)
    assert helped.result.applied.workers == 1


def test_a_task_can_take_the_loss_setting_and_size_a_built_in_model(train):
    trained = train(*REGRESSION, *SGD, "lr=0.02", "batch=4", "epochs=16")
    torch.testing.assert_close(trained.weights["1.weight"], torch.ones(1, 5), rtol=0, atol=0.02)
    assert (trained.metrics.train_samples, trained.metrics.val_samples, trained.result.learned) == (
        32,
        8,
        True,
    )


def test_float64_is_not_rounded_in_silence(train):
    result = train(*REGRESSION, "++dataset.dtype=float64").result
    assert result.status == "ok"
    assert any("rounded to float32" in sentence for sentence in result.warnings)


def test_built_in_images_serve_any_task(train):
    trained = train(*use("task", "Autoencoder"), "model.hidden=[8]", "batch=20", "lr=0.01")
    assert trained.weights["4.weight"].shape == (3 * 32 * 32, 8)
    assert trained.series("train", "loss")[-1] < 0.95 * trained.series("train", "loss")[0]


def test_a_tasks_own_weights_follow_the_seed_and_are_saved(train):
    def head(seed):
        torch.rand(1)  # Whatever came before must not matter.
        trained = train(*NUMBERS, *use("task", "WithHead"), f"seed={seed}")
        return torch.load(trained.folder.task_file)["head.weight"]

    assert torch.equal(head(0), head(0))
    assert not torch.equal(head(0), head(1))


def test_a_tasks_buffers_are_saved_only_if_training_changes_them(train):
    changed, fixed = (train(*use("task", "RunningMean", f"decay={decay}")) for decay in (0.5, 1))
    assert 3 < torch.load(changed.folder.task_file)["mean"] < 6  # The labels run from 0 to 9.
    assert (fixed.result.status, fixed.folder.task_file.exists()) == ("ok", False)


def test_samples_in_both_parts_are_counted_though_they_differ_on_each_read(train):
    warnings = train(*REGRESSION, *use("dataset", "leaking")).result.warnings
    assert any("10 of the 10 validation samples" in sentence for sentence in warnings)


def test_changed_samples_change_the_fingerprint_that_resume_checks():
    def fingerprint(shift):
        spec = spec_of(*small(*REGRESSION, *use("dataset", "leaking", f"shift={shift}")))
        with pytest.warns(TrialWarning, match="also in"):
            return TorchBackend(spec, devices.select(spec)).data.fingerprint

    assert fingerprint(0) == fingerprint(0) != fingerprint(50)


def test_a_micro_batch_without_targets_counts_for_nothing(train):
    data = (*TAGGING, *SGD, *use("dataset", "half_untagged"))
    whole, in_parts = train(*data, "batch=12"), train(*data, "batch=2", "accumulation=6")
    torch.testing.assert_close(in_parts.weights, whole.weights, rtol=1e-3, atol=1e-4)
    assert in_parts.metrics.val_loss == pytest.approx(whole.metrics.val_loss, rel=1e-3)


def test_luck_is_not_taken_for_learning_and_a_score_of_nan_is_named():
    task, generator = tasks.Guessing(), torch.Generator().manual_seed(0)

    def score(chance):
        return task.summarize(1.0, 400, {"is_right": torch.rand(400, generator=generator) < chance})

    assert sum(task.has_learned(score(0.5)) for _ in range(100)) <= 8
    assert sum(task.has_learned(score(0.62)) for _ in range(100)) >= 95
    assert "ratio is nan" in task.warnings(score(0.5))[0]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (use("task", "Mistaken", "mistake=no_super"), "super().__init__()"),
        (use("task", "Mistaken", "mistake=unreduced"), "must return one number"),
        (use("task", "Mistaken", "mistake=number"), "must return one number"),
        (use("task", "Mistaken", "mistake=reduced"), "one row per sample"),
        (use("task", "Mistaken", "mistake=monitor"), "monitor is 'rmse', but its scores are loss"),
        ((*use("task", "Mistaken", "mistake=none"), "loss.label_smoothing=0.1"), "computes its own loss"),
        ((*use("task", "Mistaken", "mistake=none"), "target_accuracy=0.9"), "no score called accuracy"),
        ((*use("task", "Mistaken", "mistake=none"), "augment=flip"), "Leave out augment"),
        (use("task", "Mistaken"), "needs a value for mistake"),
        ((*use("dataset", "sentences"), *use("task", "Tagging")), "Add +model.in_features="),
        (use("task", "WithoutLoss"), "has no loss"),
        (use("task", "Tagger"), "is not a task"),
        (use("task", "CollatesWithSelf"), "@staticmethod"),
    ],
)
def test_a_mistake_in_a_task_gets_one_sentence(train, overrides, message):
    result = train(*NUMBERS, *overrides).result
    assert (result.status, message in result.reason, "\n" in result.reason) == ("error", True, False), (
        result.reason
    )


@pytest.mark.parametrize(
    ("same_length", "message"), [(False, "+dataset.collate="), (True, "split(self, batch)")]
)
def test_samples_that_the_defaults_cannot_read_name_the_method_to_write(train, same_length, message):
    data = use("dataset", "sentences", f"same_length={same_length}")
    assert (
        message
        in train(*data, *use("model", "Tagger"), *use("task", "Mistaken", "mistake=none")).result.reason
    )


@pytest.mark.parametrize("task", ["classification", "language_model"])
def test_a_built_in_task_that_does_not_suit_the_data_is_refused(train, tmp_path, task):
    (text := tmp_path / "text.txt").write_text("To be, or not to be, that is the question. " * 40)
    gpt = ("model=gpt", "dataset=text", f"dataset.path={text}", "dataset.context=8", "model.layers=1")
    result = train(f"task={task}", *(gpt if task == "classification" else ())).result
    assert (result.status, "Use task=auto" in result.reason) == ("error", True), result.reason
