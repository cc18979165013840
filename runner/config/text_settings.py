"""Asks the spec which settings are text, so that a folder named `1.10` is not read as the number 1.1."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError

from runner.config.yaml_file import Keys
from runner.spec import Component, Spec

_HYDRAS_TEXT_SETTINGS = {("hydra", "run", "dir"), ("hydra", "sweep", "dir")}


@cache
def is_text(keys: Keys) -> bool:
    """Whether the spec declares this setting as a string or a path, and nothing else."""
    types = set(_declared_types(Spec, keys)) - {NoneType}
    return (bool(types) and types <= {str, Path}) or keys in _HYDRAS_TEXT_SETTINGS


@cache
def is_text_argument(target: str, keys: Keys) -> bool:
    """Whether this argument of a factory is text. The spec knows those of the built-in factories only."""
    name, is_item = keys[0], len(keys) > 1
    try:
        # Validation turns a number into a string exactly where the factory takes text.
        component = Component.model_validate({"name": "", "_target_": target, name: [1] if is_item else 1})
    except ValidationError:
        return False
    value = component.arguments.get(name)
    return isinstance(value[0] if isinstance(value, list | tuple) else value, str)


def _declared_types(annotation: Any, keys: Keys) -> Iterator[Any]:
    """Follow `keys` down from a type annotation, through every member of each union."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType, Annotated):
        for member in arguments[:1] if origin is Annotated else arguments:
            yield from _declared_types(member, keys)
    elif not keys:
        yield annotation
    elif origin in (dict, tuple, list):
        yield from _declared_types(arguments[1 if origin is dict else 0], keys[1:])
    elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            if keys[0] == (field.alias or name):
                yield from _declared_types(field.annotation, keys[1:])
