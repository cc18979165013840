"""A LoRA adapter in mlx-lm's format, which differs from peft's in its names, its layout and its scale."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch

from runner.errors import warn
from runner.models import lora
from runner.records.files import replacing_folder

# Within the folder of peft's adapter.
FOLDER = "mlx_lm"


def save(model: Any, adapter_dir: Path) -> None:
    """For a Hugging Face language model."""
    trained = (name for name, parameter in model.named_parameters() if parameter.requires_grad)
    if other := next((name for name in trained if ".lora_" not in name), None):
        warn(f"No adapter was written for mlx-lm, which could not load {other}. peft's holds it.")
        return
    layers = {_their_name(name, model.config.model_type): x for name, x in lora.adapted_layers(model).items()}
    weights = {
        f"{name}.{key}": factor[lora.NAME].weight.detach().T.contiguous()
        for name, layer in layers.items()
        for key, factor in (("lora_a", layer.lora_A), ("lora_b", layer.lora_B))
    }
    config = model.peft_config[lora.NAME]
    # With whole paths as keys, mlx-lm adapts just those layers.
    parameters = {"rank": config.r, "scale": config.lora_alpha / config.r, "dropout": config.lora_dropout}
    settings = {
        "fine_tune_type": "lora",
        "num_layers": -1,
        "lora_parameters": parameters | {"keys": list(layers)},
    }
    with replacing_folder(adapter_dir / FOLDER) as scratch:
        (scratch / "adapter_config.json").write_text(json.dumps(settings, indent=2))
        safetensors.torch.save_file(weights, scratch / "adapters.safetensors")


def _their_name(name: str, model_type: str) -> str:
    return name.replace("transformer.", "model.", 1) if model_type == "gpt2" else name
