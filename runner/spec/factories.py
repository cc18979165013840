"""Calling the factory that a `_target_` names."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from inspect import Parameter
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate

from runner.common import own_code, targets
from runner.common.text import did_you_mean, first_line
from runner.common.tracebacks import own_traceback
from runner.errors import RequestError
from runner.spec import Component


def resolve(component: Component, without: tuple[str, ...] = ()) -> partial[Any]:
    """The factory, with the component's arguments filled in."""
    targets.check_module(component.target)
    targets.check_not_hidden(component.target)
    arguments = {key: value for key, value in component.arguments.items() if key not in without}
    try:
        factory: partial[Any] = instantiate(
            {"_target_": component.target, **arguments}, _partial_=True, _convert_="all"
        )
    except InstantiationException as error:
        cause: BaseException = error
        while cause.__cause__ and not own_traceback(cause):
            cause = cause.__cause__
    else:
        targets.check_arguments(component.target, factory.func, factory.keywords)
        return factory
    if own_traceback(cause):
        raise cause  # Raised outside `except`, so that Hydra's error is not chained to it.
    holder, _, name = component.target.rpartition(".")
    if holder in sys.modules and not hasattr(sys.modules[holder], name):
        hint = did_you_mean(name, dir(sys.modules[holder])) or " Check the _target_."
        if own_code.stored_path(holder):
            hint = " That is the trial's stored copy. Add code=current to run today's files."
        raise RequestError(f"Cannot load '{component.target}': {holder} has no '{name}'.{hint}")
    raise RequestError(
        f"Cannot load '{component.target}' for {component.name}: {first_line(cause).rstrip('.')}. "
        "Check the _target_ and its arguments."
    ) from cause


def runners_arguments(component: Component, keys: tuple[str, ...]) -> dict[str, Any]:
    """The values of those `keys` that the factory does not take, and which are then the runner's."""
    given = {key: value for key, value in component.arguments.items() if key in keys}
    with suppress(ImportError):  # `resolve` will say why.
        known = targets.parameters(get_object(component.target)) if given else {}
        takes_any = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in known.values())
        return {key: value for key, value in given.items() if not (takes_any or key in known)}
    return given


def named_function(setting: str, given: Any) -> Callable[..., Any]:
    """What a setting names as `file.name`, or as a `_target_` with arguments. A class is built."""
    settings = given if isinstance(given, dict) else {"_target_": given}
    if not isinstance(settings.get("_target_"), str):
        raise RequestError(f"{setting} must name a function, as file.name or under _target_.")
    component = Component.model_validate({"name": setting, **settings})
    function = resolve(component)
    return call(component, function) if isinstance(function.func, type) else function


def takes(factory: Callable[..., Any], argument: str) -> bool:
    return argument in targets.parameters(factory)


def lacking(factory: Callable[..., Any]) -> list[str]:
    """The arguments that still have no value."""
    return [
        name
        for name, parameter in targets.parameters(factory).items()
        if parameter.default is Parameter.empty
        and parameter.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    ]


def offer(factory: partial[Any], **offered: Any) -> partial[Any]:
    """Add those of `offered` that the factory asks for by name. None does not replace a default."""
    needed = lacking(factory)
    asked = {
        key: value
        for key, value in offered.items()
        if takes(factory, key) and key not in factory.keywords and (value is not None or key in needed)
    }
    return partial(factory, **asked)


def call(component: Component, factory: partial[Any], **offered: Any) -> Any:
    factory = offer(factory, **offered)
    if needed := lacking(factory):
        others = f" These are passed to a factory that names them: {', '.join(offered)}." if offered else ""
        raise RequestError(
            f"'{component.target}' needs a value for {', '.join(needed)}. "
            f"Add it to {component.name}.yaml.{others}"
        )
    return factory()


def build(component: Component, **offered: Any) -> Any:
    """Call the factory with its own arguments and those of `offered` that it asks for by name."""
    return call(component, resolve(component), **offered)


def wrong_kind(component: Component, made: object, wanted: str) -> RequestError:
    return RequestError(f"'{component.target}' returned {type(made).__name__}, not {wanted}.")


def resolve_scheduler(component: Component) -> partial[Any]:
    """Without `unit`, which is ours, or any inner schedulers, which need the optimizer first."""
    return resolve(component, without=("unit", "schedulers") if inner_schedulers(component) else ("unit",))


def inner_schedulers(component: Component) -> list[Component]:
    """Those that torch's SequentialLR or ChainedScheduler is to be built from."""
    listed = component.arguments.get("schedulers")
    if not (component.is_torchs_own and isinstance(listed, list)):
        return []
    if not all(isinstance(each, dict) and "_target_" in each for each in listed):
        raise RequestError(f"Each entry of scheduler.schedulers in {component.name}.yaml needs a _target_.")
    settings = ({key: value for key, value in each.items() if key != "_partial_"} for each in listed)
    return [Component.model_validate({"name": component.name, **each}) for each in settings]
