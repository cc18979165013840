"""`${if_table:A,B}` lets a default in conf/ be A for a table's rows, and B for all other data."""

from omegaconf import DictConfig, OmegaConf

from runner.spec.dataset_traits import HUB, dataset_traits

_MLP = "runner.models.small.mlp"
_SUITED = (None, _MLP, "torch.optim.AdamW")


def register() -> None:
    OmegaConf.register_new_resolver("if_table", _if_table, replace=True)


def _if_table(for_tables: object, for_others: object, *, _parent_: object, _root_: DictConfig) -> object:
    # A user's file may extend a built-in one with another `_target_`, which the values do not suit.
    if isinstance(_parent_, DictConfig) and _parent_.get("_target_") not in _SUITED:
        return for_others
    dataset, model = (str(OmegaConf.select(_root_, f"{group}._target_")) for group in ("dataset", "model"))
    # What a Hugging Face dataset holds shows only once it is loaded, so the model stands in for that.
    is_table = dataset_traits(dataset).is_table or (dataset.startswith(HUB) and model == _MLP)
    is_table = is_table and not OmegaConf.select(_root_, "dataset.text")
    return for_tables if is_table else for_others
