"""What a fine-tuned trial stores beside its weights: base.json, model/ and adapter/."""

import copy
import shutil
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from runner.common.hub import description_files
from runner.models import base_weights, lora
from runner.records.files import replacing_folder, write_record
from runner.records.outputs import TrialFolder
from runner.records.preprocessing import Base
from runner.spec import Spec
from runner.spec.fine_tuning import HfOptions


def save(model: nn.Module, spec: Spec, folder: TrialFolder, best: bool) -> None:
    """adapter/ holds the weights by which the trial is judged, as `predict` takes them."""
    options = spec.model.hf
    if probes := base_weights.probes_of(model):
        write_record(folder.base_file, Base(revision=options.commit() if options else None, probes=probes))
    if options and not best:
        with replacing_folder(folder.model_dir) as scratch:
            for file in description_files(options.folder()):
                shutil.copyfile(file, scratch / file.name)
    if spec.adapter.is_lora and (spec.patience or not best):
        with replacing_folder(folder.adapter_dir) as scratch:
            _save_adapter(model, options, scratch)


def _save_adapter(model: Any, options: HfOptions | None, folder: Path) -> None:
    """In peft's format. Its own function expects the wrappers that it puts around a model and its heads."""
    config = copy.copy(model.peft_config[lora.NAME])
    config.inference_mode = True
    if options:
        config.base_model_name_or_path, config.revision = options.repo, options.commit()
        config.task_type = _task_type(model, config)
    saved = tuple(f"{head}." for head in config.modules_to_save or ())
    own = {name for name, weight in model.named_parameters() if weight.requires_grad}
    own |= set(getattr(model, "fresh_weights", ()))
    weights = {
        f"base_model.model.{name.replace(f'.{lora.NAME}.', '.')}": value.cpu().contiguous().clone()
        for name, value in model.state_dict().items()
        if name in own or name.startswith(saved) or name.replace(".base_layer.", ".") in own
    }
    config.save_pretrained(folder)
    safetensors.torch.save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})


def _task_type(model: Any, config: Any) -> str | None:
    """For SEQ_CLS, peft expects the whole head among the saved modules."""
    if model.get_output_embeddings() is not None:
        return "CAUSAL_LM"
    has_whole_head = set(model.head_names) <= set(config.modules_to_save or ())
    return "SEQ_CLS" if type(model).__name__.endswith("SequenceClassification") and has_whole_head else None
