"""`${if_mlx:A,B}` lets a default in conf/ be A with `framework=mlx`, and B otherwise."""

from omegaconf import DictConfig, OmegaConf


def register() -> None:
    OmegaConf.register_new_resolver("if_mlx", _if_mlx, replace=True)


def _if_mlx(then: object, otherwise: object, *, _root_: DictConfig) -> object:
    return then if OmegaConf.select(_root_, "framework") == "mlx" else otherwise
