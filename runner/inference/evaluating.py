"""`runner evaluate`: the trial's own evaluation again, on its data or on other data."""

import json
from typing import Any

import torch

from runner import devices
from runner.backends.torch.evaluation import Evaluator
from runner.common import machine
from runner.data.loaders.loaders import Loader
from runner.devices.speedups import SpeedupFlags
from runner.distributed.process_group import SINGLE_PROCESS
from runner.errors import RequestError, warn
from runner.inference import recording
from runner.inference.jobs import Progress
from runner.inference.labelled import other_data
from runner.inference.predictor import Predictor
from runner.inference.restoring import Restored, in_project, load_own_data, restore
from runner.records.inference import ChosenTrial
from runner.records.preprocessing import Preprocessing
from runner.spec.components import DatasetSpec
from runner.tasks import Score
from runner.tasks.scoring import Scoring

# With other values for these, the data may still be the trial's own.
_NOT_CONTENT = {"path", "image_dir", "repo", "val_limit"}


def evaluate(
    trial: ChosenTrial, progress: Progress, dataset: dict[str, Any], may_change_device: bool
) -> dict[str, Any]:
    asked, own = DatasetSpec.model_validate(dataset), trial.spec.dataset
    if may_change_device and devices.why_missing(trial.spec.device):
        trial = _with(trial, device="auto")
    if not trial.folder.preprocessing_file.exists() and own.path and not own.path.exists():
        trial = _with(trial, dataset=own.model_copy(update={"path": asked.path}))
    restored = restore(trial)
    restored.layout = _as_in_training(restored)
    with in_project(trial):
        own_parts = _own_parts(restored, asked)
        if not own_parts and asked.val_limit not in (None, own.val_limit):
            raise RequestError("All of any other data is scored. Leave out dataset.val_limit.")
        parts = own_parts or other_data(Predictor(restored), asked)
        scores = {name: _score(restored, loader, progress) for name, loader in parts.items()}
    return {
        "device": restored.device.kind,
        "is_own_data": bool(own_parts) and asked.val_limit == own.val_limit,
        "samples": {name: loader.samples for name, loader in parts.items()},
        "scores": {name: each.values for name, each in scores.items()},
    }


def _score(restored: Restored, loader: Loader, progress: Progress) -> Score:
    if {parameter.dtype for parameter in restored.model.parameters()} == {torch.float64}:
        loader.float_type = torch.float64
    evaluator, done = Evaluator(restored, loader, SINGLE_PROCESS, Scoring(restored.spec, restored.task)), 0
    torch.manual_seed(restored.spec.seed)
    for batch in loader.batches(0):
        before = torch.get_rng_state()
        evaluator([batch])
        if not torch.equal(before, torch.get_rng_state()):
            warn("The model or its loss draws random numbers, so the scores differ from those of training.")
        progress(done := done + len(batch[0]), loader.sampler.samples)
    return evaluator.score()


def _as_in_training(restored: Restored) -> torch.memory_format:
    """The threads and the layout decide the order of sums, and so the last digits."""
    spec, device, result = restored.spec, restored.device, restored.trial.folder.read_result()
    if result is None or result.environment.device != device.kind or not spec.computes_in_torch:
        return torch.contiguous_format
    if result.applied.threads and not spec.threads:
        torch.set_num_threads(min(result.applied.threads, machine.usable_cores()))
    flags = SpeedupFlags(spec, device)
    device.apply_speedups(
        {name: on and result.applied.speedups.get(name, on) for name, on in flags.on.items()}
    )
    if not result.applied.speedups.get("channels_last"):
        return torch.contiguous_format
    restored.model.to(memory_format=torch.channels_last)
    return torch.channels_last


def _own_parts(restored: Restored, asked: DatasetSpec) -> dict[str, Loader] | None:
    """Training's validation and test sets, if this is training's data, wherever it lies now."""
    trial, own = restored.trial, restored.spec.dataset
    if asked.model_dump(exclude=_NOT_CONTENT) != own.model_dump(exclude=_NOT_CONTENT):
        return None
    as_trained = asked.model_copy(update={"val_limit": own.val_limit})
    try:
        choice, data = load_own_data(_with(trial, dataset=as_trained), restored.device)
    except (RequestError, OSError) as error:
        if as_trained != own:
            return None
        raise RequestError(
            f"The trial's data cannot be read: {error} If it has moved, give dataset.path= or data_dir=."
        ) from None
    if _identity(recording.describe(choice, data)) != _identity(restored.record):
        if as_trained == own:
            warn("The data has changed since training, so samples that were trained on may be scored too.")
        return None
    if asked != as_trained:
        data = load_own_data(_with(trial, dataset=asked), restored.device)[1]
    return {"val": data.val} | ({"test": data.test} if data.test else {})


def _identity(record: Preprocessing) -> Any:
    """Another machine may round a mean's last digits differently."""
    dumped = record.model_dump(mode="json", include={"inputs", "classes", "targets", "fingerprint"})
    return json.loads(json.dumps(dumped), parse_float=lambda digits: f"{float(digits):.9g}")


def _with(trial: ChosenTrial, **settings: Any) -> ChosenTrial:
    return trial.model_copy(update={"spec": trial.spec.model_copy(update=settings)})
