"""The job behind `export --format hf`: a folder that transformers loads, with any adapter merged in."""

import importlib.metadata
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch

from runner.common.hub import description_files, quiet_transformers, trained_images
from runner.data.sources.texts.rendering import Renderer
from runner.errors import JobError, RequestError, warn
from runner.inference.jobs import Progress
from runner.inference.restoring import Restored, restore
from runner.models import lora
from runner.models.hf import needs_other_positions
from runner.records.inference import ChosenTrial
from runner.records.preprocessing import Transform
from runner.tools.export.trained_model import TOLERANCE, distance, example_maker, reading_of

_PROBLEMS = {
    "classes": "single_label_classification",
    "numbers": "regression",
    "labels": "multi_label_classification",
}


@torch.no_grad()
def export_merged(trial: ChosenTrial, progress: Progress, folder: str) -> dict[str, Any]:
    restored = restore(trial)
    model: Any = restored.model
    if not hasattr(model, "save_pretrained"):
        raise RequestError("transformers has no class for the trial's model. Use --format safetensors.")
    inputs = example_maker(restored)(3)
    expected = restored.task.predictions_in(restored.run(inputs))
    lora.merge(model)
    with quiet_transformers():
        _save(restored, Path(folder))
        kind = type(model)
        restored.model = model = None  # type: ignore[assignment]  # Two may not fit in memory.
        restored.model = kind.from_pretrained(folder)
    if not isinstance(inputs, dict):  # Images, perhaps of another size than the model's own.
        outputs = restored.model(inputs, **_other_size(restored))
    else:
        outputs = restored.run(inputs)
    error = float(distance(restored.task.predictions_in(outputs), expected))
    if not error <= TOLERANCE:
        raise JobError(
            f"Read back, the model's outputs differ from the trial's by {error:.2g} of their size."
        )
    described = {
        "weights": str(trial.weights_file),
        "versions": {name: importlib.metadata.version(name) for name in ("torch", "transformers")},
        "class": kind.__name__,
        "reading": reading_of(restored),
        "preprocessing": restored.record.model_dump(mode="json"),
        "error": error,
    }
    Path(folder, "runner.json").write_text(json.dumps(described, indent=2) + "\n")
    return described


def _save(restored: Restored, folder: Path) -> None:
    model: Any = restored.model
    record = restored.record
    for file in description_files(restored.trial.folder.model_dir):
        shutil.copyfile(file, folder / file.name)
    if (info := record.targets) and info.kind in _PROBLEMS:
        model.config.id2label, model.config.problem_type = dict(enumerate(info.names)), _PROBLEMS[info.kind]
        model.config.label2id = {name: number for number, name in enumerate(info.names)}
    if tokens := record.inputs.tokens:
        if tokens.layout == "chat":
            # This gives a base model's tokenizer the template that it was trained with.
            model.generation_config.eos_token_id = sorted(set(Renderer(restored.tokenizer).stops))
        restored.tokenizer.save_pretrained(folder)
    if record.inputs.transform:
        _warn_of_other_images(record.inputs.transform, folder)
    model.save_pretrained(folder)


def _warn_of_other_images(transform: Transform, folder: Path) -> None:
    images = trained_images(folder)
    ours = [*transform.mean, *transform.std, transform.size]
    theirs = [*images.mean, *images.std, images.size] if images else []
    if len(ours) != len(theirs) or not np.allclose(ours, theirs):
        warn(
            "The trial's images differed in size or normalisation from those that the folder's image "
            "processor makes. Prepare them as runner.json says."
        )


def _other_size(restored: Restored) -> dict[str, bool]:
    is_other = needs_other_positions(restored.model, restored.record.facts["image_size"])
    return {"interpolate_pos_encoding": True} if is_other else {}
