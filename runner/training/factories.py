"""Calling the factory that a `_target_` names."""

import inspect
from collections.abc import Callable
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from runner.errors import RequestError
from runner.spec import Component
from runner.text import first_line


def resolve(component: Component) -> Callable[..., Any]:
    """The factory, with the component's arguments filled in."""
    try:
        factory: Callable[..., Any] = instantiate(
            {"_target_": component.target, **component.arguments}, _partial_=True, _convert_="all"
        )
        inspect.signature(factory)
    except InstantiationException as error:
        cause = first_line(error.__cause__ or error)
        raise RequestError(f"Cannot load '{component.target}' for {component.name}: {cause}") from error
    except ValueError:
        given = ", ".join(component.arguments)
        raise RequestError(f"'{component.target}' does not take all of these: {given}. Remove one.") from None
    return factory


def takes(factory: Callable[..., Any], argument: str) -> bool:
    return argument in inspect.signature(factory).parameters


def build(component: Component, **offered: Any) -> Any:
    """Call the factory with its own arguments and those of `offered` that it asks for by name."""
    factory = resolve(component)
    asked = {key: offered[key] for key in offered if takes(factory, key) and key not in component.arguments}
    return factory(**asked)
