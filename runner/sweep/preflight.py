"""What is checked before the first trial: the devices, the user's code and the data."""

import importlib.util
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from runner.common import hub, targets
from runner.common.redaction import hide_secrets
from runner.common.text import did_you_mean, format_command
from runner.data.sources.download import Progress, download_missing
from runner.data.sources.files import read_files
from runner.errors import RequestError, keeping_warnings
from runner.records.checkup import Survey
from runner.spec import GROUPS, Spec
from runner.spec.components import COMPONENTS, TIMM
from runner.spec.objective import ENERGY_OBJECTIVES, OBJECTIVES
from runner.spec.task_traits import TargetKind, wanted_by
from runner.sweep.children import NO_TRACE, Children, NoAnswerError, environment_for
from runner.sweep.isolation import runs_own_code

PROBE_SECONDS = 120
_TEXT_FILE = "runner.data.text.from_file"


def missing_devices(names: Sequence[str], children: Children) -> dict[str, str]:
    """Those of these devices that cannot be used, each with the reason."""
    return dict(json.loads(children.ask("find_missing_devices", names, {}, PROBE_SECONDS, NO_TRACE)))


def check_devices(specs: Sequence[Spec], arguments: Sequence[str], children: Children) -> None:
    """Stop if no trial has its device. If some have, the others become `unsupported` rows."""
    _check_energy_counters(specs, children)
    names = sorted({spec.device for spec in specs})
    if {"auto", "cpu"} & set(names):
        return
    try:
        missing = missing_devices(names, children)
    except NoAnswerError:
        return  # Each trial will say what is wrong.
    if len(missing) == len(names):
        instead = ["device=auto" if word.startswith("device=") else word for word in arguments]
        if "device=auto" not in instead:
            instead.append("device=auto")
        reasons = "\n".join(f"device={name} is not available. {reason}" for name, reason in missing.items())
        command = hide_secrets(format_command(instead))
        raise RequestError(f"{reasons}\nTo use the best device that this machine has, run:\n\n  {command}")


def _check_energy_counters(specs: Sequence[Spec], children: Children) -> None:
    """Stop if energy is the objective, and no trial could measure it."""
    reasons = []
    for spec in {spec.device: spec for spec in specs if spec.objective in ENERGY_OBJECTIVES}.values():
        try:
            answer = children.ask(
                "survey_device", [spec.as_config(), False], environment_for(spec), PROBE_SECONDS
            )
        except NoAnswerError:
            return
        reasons.append(Survey.model_validate_json(answer).no_energy)
    if reasons and all(reasons):
        raise RequestError(no_energy(specs[0], reasons[0]))


def no_energy(spec: Spec, reason: str | None) -> str:
    return f"objective={spec.objective} needs an energy counter. {reason}"


def check_signatures(specs: Sequence[Spec], children: Children) -> None:
    """If trials build different components, check all their arguments before the first trial runs."""
    built = {repr([*(getattr(s, group) for group in GROUPS), s.hooks]): s for s in specs}
    configs = [spec.as_config() for spec in built.values() if spec.trains_torch_module]
    if len(built) == 1:
        return
    kind = None if any(map(runs_own_code, built.values())) else NO_TRACE
    with suppress(NoAnswerError):  # Each trial will say what is wrong.
        if mistake := children.ask("check_signatures", configs, {}, PROBE_SECONDS, kind):
            raise RequestError(mistake)


def fetch_data(
    specs: Sequence[Spec], progress: Progress, decoding: Callable[[int, int], None] = lambda done, total: None
) -> list[str]:
    """Check that the named modules and files exist, then download and decode the data. Returns warnings."""
    check_names(specs)
    _fetch_models(specs)
    specs = [spec.with_model_size() for spec in specs]
    kinds: dict[str, TargetKind] = {}
    with keeping_warnings() as warned:
        for spec in {(repr(spec.dataset.published), spec.data_dir): spec for spec in specs}.values():
            if download := spec.dataset.published:
                download_missing(download, spec.data_dir, progress)
                read_files(download, spec.data_dir)
        for spec in {_reading(spec): spec for spec in specs}.values():
            if spec.dataset.is_own_files:
                # These load NumPy and Pillow, which other datasets do not need in this process.
                from runner.data.sources.cache import Cache
                from runner.data.sources.read import read_own_files

                data = read_own_files(
                    spec.dataset, Cache(spec.data_dir, decoding), wanted_by(spec.task.target)
                )
                kinds[_reading(spec)] = data.target_info.kind
    for spec in specs:
        if wanted_by(spec.task.target) == "auto" and (kind := kinds.get(_reading(spec))):
            objective = [] if spec.objective in OBJECTIVES else [spec.objective]
            if reason := spec.why_unsuitable(kind, *objective):
                raise RequestError(reason)
    return list(dict.fromkeys(warned))


def _fetch_models(specs: Sequence[Spec]) -> None:
    if any(spec.adapter.is_lora for spec in specs):
        hub.require_packages("adapter=lora", "peft")
    for model in {repr(spec.model): spec.model for spec in specs}.values():
        if model.hf:
            model.hf.folder(weights=model.wants_published_weights, refresh=True)


def _reading(spec: Spec) -> str:
    """Trials for which this is the same read the same data."""
    return repr((spec.dataset, spec.task.target, spec.data_dir))


def check_names(specs: Sequence[Spec]) -> None:
    """Modules and files are only looked for. None of the user's code runs in this process."""
    components = [getattr(spec, group) for spec in specs for group in COMPONENTS if group != "model"]
    # A Keras model may live in another Python environment, so it cannot be looked for here.
    components += [spec.model for spec in specs if spec.trains_torch_module]
    components += [hook for spec in specs for hook in (*spec.hooks.values(), *spec.own_metrics)]
    for target in dict.fromkeys(component.target for component in components):
        targets.check_module(target)
    if any(spec.model.target == TIMM for spec in specs) and not importlib.util.find_spec("timm"):
        raise RequestError("model=timm needs a package: pip install timm")
    for spec in specs:
        dataset = spec.dataset
        if dataset.path is not None:
            _check_exists("dataset.path", dataset.path, is_file=dataset.target == _TEXT_FILE)
        elif (dataset.is_own_files and "repo" not in dataset.arguments) or dataset.target == _TEXT_FILE:
            raise RequestError(f"dataset={dataset.name} needs your data. Add dataset.path=...")
        if reason := spec.why_framework_missing:
            raise RequestError(reason)
        if spec.model.weights_file:
            _check_exists("model.pretrained", spec.model.weights_file, is_file=True)


def _check_exists(key: str, path: Path, is_file: bool) -> None:
    if not os.path.exists(path):  # noqa: PTH110 (pathlib raises where it has no permission)
        hint = ""
        with suppress(OSError):
            hint = did_you_mean(path.name, (entry.name for entry in path.parent.iterdir()))
        raise RequestError(f"There is no {path}.{hint} Correct {key}.")
    if is_file and not (path.is_file() and os.access(path, os.R_OK)):
        raise RequestError(f"{path} is not a file that can be read. Correct {key}.")
