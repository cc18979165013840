"""The trained weights that torchvision and timm publish, and the inputs that they were trained on."""

import http.client
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner.common.hub import TrainedOn, trained_images
from runner.common.text import did_you_mean, first_line
from runner.errors import RequestError
from runner.models.traits import built_in
from runner.models.weights import read_weights
from runner.spec.components import TIMM, ModelSpec

_AUXILIARY = ("aux1.", "aux2.", "AuxLogits.", "aux_classifier.")


def trained_on(model: ModelSpec) -> TrainedOn | None:
    """None unless the model starts from published weights, or is a Hugging Face one."""
    if model.hf:
        return trained_images(model.hf.folder())
    if not model.wants_published_weights:
        return None
    if model.is_torchvision:
        preset = _torchvision_entry(model).transforms()
        size = getattr(preset, "crop_size", preset.resize_size)[0]  # Segmentation crops nothing.
        return TrainedOn(tuple(preset.mean), tuple(preset.std), size)
    if model.target == TIMM:
        entry = _timm_entry(model.arguments["architecture"], model.pretrained)
        return TrainedOn(tuple(entry.mean), tuple(entry.std), entry.input_size[-1])
    return None


def torchvision_file(model: ModelSpec) -> Path:
    """The weights' file in torchvision's cache, downloaded if it is not there yet."""
    url: str = _torchvision_entry(model).url
    file = Path(torch.hub.get_dir()) / "checkpoints" / url.rpartition("/")[2]
    if not file.exists():
        checksum = torch.hub.HASH_REGEX.search(file.name)
        print(f"Downloading {url}")
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(file), checksum and checksum[1], progress=False)
        except (OSError, RuntimeError, http.client.HTTPException) as error:
            why = "its checksum is not the published one" if "hash" in str(error) else first_line(error)
            raise RequestError(
                f"Could not download {url}: {why}. Put that file in {file.parent}, or set TORCH_HOME."
            ) from None
    return file


def read_for_torchvision(file: Path, model: nn.Module) -> dict[str, Any]:
    """The file's weights, under the names and in the shapes that today's torchvision model has."""
    from torchvision.models import DenseNet, VisionTransformer
    from torchvision.models.vision_transformer import interpolate_embeddings

    weights: Any = read_weights(file)
    keeps_auxiliary = getattr(model, "aux_classifier", None) is not None
    for key in list(weights):
        if key.startswith(_AUXILIARY) and not keeps_auxiliary:
            del weights[key]
        elif isinstance(model, DenseNet):
            weights[re.sub(r"\.(norm|conv)\.([12])\.", r".\1\2.", key)] = weights.pop(key)
    if isinstance(model, VisionTransformer) and "encoder.pos_embedding" in weights:
        weights = interpolate_embeddings(model.image_size, model.patch_size, weights)
    return weights  # type: ignore[no-any-return]


@built_in(images="square")
def timm_classifier(
    architecture: str,
    in_channels: int,
    num_classes: int,
    image_size: int,
    pretrained: bool | str = False,
    **options: Any,
) -> nn.Module:
    entry = _timm_entry(architecture, pretrained)
    import timm

    if entry.fixed_input_size:
        options = {"img_size": image_size, **options}
    name = f"{entry.architecture}.{entry.tag}" if entry.tag else entry.architecture
    try:
        model: nn.Module = timm.create_model(
            name, bool(pretrained), in_chans=in_channels, num_classes=num_classes, **options
        )
    except Exception as error:
        if not pretrained or isinstance(error, TypeError | MemoryError):
            raise
        raise RequestError(
            f"Could not get timm's weights for {name}: {first_line(error)[:200].rstrip('.')}. "
            "Check the network, or give a file: model.pretrained=FILE."
        ) from error
    return model


def _timm_entry(architecture: str, pretrained: bool | str | None) -> Any:
    try:
        import timm
    except ImportError:
        raise RequestError("model=timm needs a package: pip install timm") from None
    name = f"{architecture.partition('.')[0]}.{pretrained}" if isinstance(pretrained, str) else architecture
    try:
        entry = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # an unknown tag
        entry = None
    if entry is None:
        known = timm.list_models(pretrained="." in name)
        raise RequestError(f"timm has no model '{name}'.{did_you_mean(name, known)} See timm.list_models().")
    return entry


def _torchvision_entry(model: ModelSpec) -> Any:
    from torchvision.models import get_model_weights

    entries = get_model_weights(model.arguments["architecture"]).__members__
    name = "DEFAULT" if model.pretrained is True else str(model.pretrained).upper()
    if name not in entries:
        raise RequestError(
            f"{model.name} has no weights '{model.pretrained}'. "
            f"Choose from {', '.join(entries)}, or give a file."
        )
    return entries[name]
