"""Builds the Keras model, from a list of layers, or by calling a `_target_`."""

import importlib
from typing import Any

import keras

from runner.common import targets
from runner.common.tracebacks import own_traceback
from runner.errors import RequestError, UnsupportedError


def from_layers(input_shape: tuple[int, ...], layers: list[tuple[str, dict[str, Any]]], weights: Any) -> Any:
    made = [getattr(keras.layers, kind)(**options) for kind, options in layers]
    model = keras.Sequential([keras.Input(input_shape), *made])
    model.set_weights(weights)
    return model


def resnet50(input_shape: tuple[int, ...], num_classes: int) -> Any:
    if len(input_shape) != 3 or min(input_shape[:2]) < 32:
        raise UnsupportedError("Keras's ResNet50 takes images of 32 pixels or more. Set dataset.size=32.")
    return keras.applications.ResNet50(
        weights=None, input_shape=input_shape, classes=num_classes, classifier_activation=None
    )


def from_target(target: str, arguments: dict[str, Any], facts: dict[str, Any]) -> Any:
    """Call the user's factory with its arguments, and with the facts about the data that it asks for."""
    targets.check_module(target)
    targets.check_not_hidden(target)
    try:
        factory = _find(target)
    except (ImportError, AttributeError) as error:
        if isinstance(error, ModuleNotFoundError) and error.name in ("torch", "torchvision"):
            raise _not_keras(target, "needs torch") from error
        if own_traceback(error):
            raise
        raise RequestError(f"Cannot load '{target}': {error}. Check the _target_.") from error
    targets.check_arguments(target, factory, arguments)
    asked = {name: fact for name, fact in facts.items() if name in targets.parameters(factory)}
    model = factory(**asked | arguments)
    if not isinstance(model, keras.Model):
        raise _not_keras(target, f"returned {type(model).__name__}")
    if type(model).train_step is not keras.Model.train_step:
        raise UnsupportedError(f"'{target}' has a train_step of its own, which would not be run. Remove it.")
    return model


def _find(target: str) -> Any:
    first, *rest = target.split(".")
    found = importlib.import_module(first)
    for name in rest:
        if hasattr(found, "__path__") and not hasattr(found, name):
            importlib.import_module(f"{found.__name__}.{name}")
        found = getattr(found, name)
    return found


def _not_keras(target: str, what: str) -> UnsupportedError:
    return UnsupportedError(
        f"'{target}' {what}, and framework=keras needs a _target_ that returns a keras.Model."
    )
