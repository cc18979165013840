"""`${if_hf:A,B}` and its like let a default in conf/ be A when a model is fine-tuned, and B otherwise."""

from omegaconf import DictConfig, OmegaConf

from runner.spec.components import HF
from runner.spec.dataset_traits import JSONL


def register() -> None:
    for resolver in (if_hf, if_packed, if_adapter, if_fine_tuning):
        OmegaConf.register_new_resolver(resolver.__name__, resolver, replace=True)


def if_hf(then: object, otherwise: object, *, _root_: DictConfig) -> object:
    return then if OmegaConf.select(_root_, "model._target_") in HF else otherwise


def if_packed(then: object, otherwise: object, *, _root_: DictConfig) -> object:
    is_jsonl = OmegaConf.select(_root_, "dataset._target_") == JSONL
    return then if is_jsonl and OmegaConf.select(_root_, "dataset.pack") is True else otherwise


def if_adapter(then: object, otherwise: object, *, _root_: DictConfig) -> object:
    """Only in training: `mode=inference` times what it is asked to."""
    is_training = str(OmegaConf.select(_root_, "mode")).lower() != "inference"
    return then if is_training and OmegaConf.select(_root_, "adapter.rank") else otherwise


def if_fine_tuning(then: object, otherwise: object, *, _root_: DictConfig) -> object:
    """Whether a pretrained Hugging Face model is changed below its head."""
    pretrained, freeze = (OmegaConf.select(_root_, f"model.{key}") for key in ("pretrained", "freeze"))
    return if_hf(then, otherwise, _root_=_root_) if pretrained and freeze is not True else otherwise
