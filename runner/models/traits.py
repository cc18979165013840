"""What a built-in model says about itself, so that no other code has to know it by name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

Factory = TypeVar("Factory", bound=Callable[..., Any])


@dataclass(frozen=True)
class Traits:
    """The defaults are those of a user's model, of which nothing is known."""

    # The images that it takes: of any shapes, all of one shape, or square and of one size.
    images: Literal["any", "one_shape", "square"] = "any"
    # Whether it is known to be a torch module whose weights are random unless `pretrained` is set.
    is_built_in: bool = False
    # Whether it is an nn.Sequential of common layers, which another framework can build too.
    is_layer_stack: bool = False


_DECLARED: dict[str, Traits] = {}


def built_in(**traits: Any) -> Callable[[Factory], Factory]:
    def declare(factory: Factory) -> Factory:
        _DECLARED[f"{factory.__module__}.{factory.__name__}"] = Traits(is_built_in=True, **traits)
        return factory

    return declare


def traits_of(target: str) -> Traits:
    """It imports nothing, because a user's model may need another Python environment."""
    return _DECLARED.get(target, Traits())
