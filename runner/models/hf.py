"""`model=hf`: a transformers model with the head that the task needs."""

import inspect
from typing import Any

import torch
from torch import nn

from runner.common.hub import explaining
from runner.common.text import some_of
from runner.errors import RequestError, warn
from runner.models.traits import built_in
from runner.spec.fine_tuning import HfOptions

# What each head is for, and transformers' class for it.
_CLASSES = {
    "continue text": "AutoModelForCausalLM",
    "classify texts": "AutoModelForSequenceClassification",
    "classify images": "AutoModelForImageClassification",
}


@built_in(images="square")
def build(
    pretrained: bool = True,
    dtype: torch.dtype = torch.float32,
    num_classes: int | None = None,
    image_size: int | None = None,
    texts: int | None = None,
    **keys: Any,
) -> nn.Module:
    """The data decides on the head: `texts` counts a labelled sample's. Other text is to be continued."""
    options = HfOptions(**keys)
    purpose = "classify images" if image_size else "classify texts" if texts else "continue text"
    folder, config = options.folder(weights=pretrained), options.load_config()
    if purpose == "continue text":
        _check_causal(options.repo, config)
    else:
        config.num_labels, config.problem_type = num_classes, None
    if purpose == "classify texts":
        # A decoder finds each text's last token by this.
        config.pad_token_id, config.use_cache = options.tokenizer().pad_token_id, False

    with explaining(options.repo, purpose) as transformers:
        kind = getattr(transformers, _CLASSES[purpose])
        common = {"dtype": dtype, "trust_remote_code": options.trust_remote_code}
        if pretrained:
            model, report = kind.from_pretrained(
                folder, config=config, ignore_mismatched_sizes=True, output_loading_info=True, **common
            )
            fresh = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
        else:
            model, fresh = kind.from_config(config, **common), []
    model.head_names = _find_heads(model, sorted(fresh), purpose == "continue text", options.repo)
    model.fresh_weights = fresh
    if image_size and needs_other_positions(model, image_size):
        model.register_forward_pre_hook(_interpolate_positions, with_kwargs=True)
    trainable: nn.Module = model.train()
    return trainable


def heads_of(model: Any) -> list[str]:
    """The layers that are new, or that belong to the task."""
    return [*new_heads(model), *vocabulary_heads(model)]


def new_heads(model: Any) -> list[str]:
    return list(model.head_names)


def fresh_weights(model: Any) -> list[str]:
    """Those that the repository lacks, or has in another shape."""
    return list(model.fresh_weights)


def vocabulary_heads(model: Any) -> list[str]:
    """A language model's head comes trained, and often shares its weight with the embeddings."""
    head = model.get_output_embeddings()
    return [name for name, layer in model.named_modules() if layer is head]


def needs_other_positions(model: Any, image_size: int) -> bool:
    takes_any_size = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    return takes_any_size and getattr(model.config, "image_size", image_size) != image_size


def _interpolate_positions(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, kwargs | {"interpolate_pos_encoding": True}


def _check_causal(repo: str, config: Any) -> None:
    """transformers would give BERT a language model's head, and let it see the tokens that it predicts."""
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if is_encoder or config.is_encoder_decoder:
        raise RequestError(
            f"{repo} is not a causal language model, so it cannot learn to continue text. Choose one such "
            "as HuggingFaceTB/SmolLM2-135M, or classify with dataset=table dataset.text=COLUMN."
        )


def _find_heads(model: Any, fresh: list[str], is_causal: bool, repo: str) -> list[str]:
    parts = [] if is_causal else [(n, m) for n, m in model.named_children() if m is not model.base_model]
    heads = [name for name, part in parts if any(True for _ in part.parameters())]
    # Many encoders are published without their pooler.
    inner = [key for key in fresh if key.partition(".")[0] not in heads]
    if lacking := [key for key in inner if ".pooler." not in key]:
        warn(f"These weights start afresh, since {repo} has none that fit: {some_of(lacking)}.")
    weights = dict(model.named_parameters())
    return heads + list(dict.fromkeys(key.rpartition(".")[0] for key in inner if key in weights))
