"""Calling the factory that a `_target_` names."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from runner.errors import RequestError
from runner.spec import Component
from runner.text import first_line


def resolve(component: Component) -> partial[Any]:
    """The factory, with the component's arguments filled in."""
    try:
        factory: partial[Any] = instantiate(
            {"_target_": component.target, **component.arguments}, _partial_=True, _convert_="all"
        )
    except InstantiationException as error:
        cause = first_line(error.__cause__ or error)
        raise RequestError(f"Cannot load '{component.target}' for {component.name}: {cause}") from error
    try:
        inspect.signature(factory.func).bind_partial(**factory.keywords)
    except TypeError as error:
        raise RequestError(f"'{component.target}' {error}. Remove it, or check its spelling.") from None
    return factory


def takes(factory: Callable[..., Any], argument: str) -> bool:
    return argument in inspect.signature(factory).parameters


def build(component: Component, **offered: Any) -> Any:
    """Call the factory with its own arguments and those of `offered` that it asks for by name."""
    factory = resolve(component)
    asked = {key: offered[key] for key in offered if takes(factory, key) and key not in component.arguments}
    return factory(**asked)
