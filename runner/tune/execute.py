"""Starts or resumes `tune`: finds the device's memory and precisions, and runs the search as a sweep."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from runner.common import machine
from runner.common.redaction import hide_secrets
from runner.config.tune_request import TuneRequest
from runner.errors import RequestError
from runner.records.checkup import Survey
from runner.records.files import read_record, write_record
from runner.records.outputs import SweepFolder
from runner.records.tuning import Space, Tuning
from runner.spec import Spec
from runner.spec.memory import no_host_memory
from runner.spec.objective import ENERGY_OBJECTIVES
from runner.sweep import preflight, recovery
from runner.sweep.children import Children, NoAnswerError, environment_for
from runner.sweep.execute import Display, Outcome, Workload, new_sweep, preparing, run_sweep
from runner.sweep.naming import check_name_is_free, create_folder
from runner.tracking.locations import chosen_uri, stored_uri
from runner.tune.probing import Probing

# The share of the free RAM that trials may fill. The rest is for Python, torch and other programs.
_RAM_SHARE = 0.8


def tune(request: TuneRequest, arguments: Sequence[str], display: Display, started: float) -> Outcome:
    spec, goal = request.spec, request.goal
    check_name_is_free(request.plan)
    with preparing([spec], display, is_local=True) as children:
        survey = _survey(spec, arguments, children)
        space, uri = _supported(request.space, survey), chosen_uri(spec.tracking)
        sweep = new_sweep(arguments, space.free_keys, uri, spec.tracking.experiment)
        tuning = Tuning(**goal.model_dump(), memory_bytes=_memory(spec, survey, display.warn))
        if spec.objective in ENERGY_OBJECTIVES:
            tuning.objective = spec.objective
        folder = create_folder(request.plan, sweep)
        with recovery.claiming(folder):
            write_record(folder.tuning_file, tuning)
            probing = Probing(request, space, folder, tuning)
            work = Workload(partial(probing.search, started=started), uri, children)
            return run_sweep(folder, sweep, work, display, started)


def resume(request: TuneRequest, folder: SweepFolder, display: Display, started: float) -> Outcome:
    """Go on with the search, with a new time budget and the same memory."""
    sweep, spec, tuning = folder.read(), request.spec, read_record(folder.tuning_file, Tuning)
    assert tuning
    tuning.time_budget = request.goal.time_budget
    given = spec.tracking.uri
    uri = stored_uri(sweep, given if given and given != sweep.tracking_uri else None)
    sweep.tracking_uri = uri and hide_secrets(uri)
    with recovery.claiming(folder), preparing([spec], display, is_local=True) as children:
        recovery.finalize(folder)
        space = _supported(request.space, _survey(spec, sweep.arguments, children))
        probing = Probing(request, space, folder, tuning)
        work = Workload(partial(probing.search, started=started), uri, children)
        return run_sweep(folder, sweep, work, display, started)


def _survey(spec: Spec, arguments: Sequence[str], children: Children) -> Survey:
    config = spec.as_config() | {"memory_limit": None}
    try:
        answer = children.ask(
            "survey_device", [config, False], environment_for(spec), preflight.PROBE_SECONDS
        )
    except NoAnswerError as error:
        raise RequestError(f"device={spec.device} could not be started. {error}") from None
    survey = Survey.model_validate_json(answer)
    if survey.problem:
        preflight.check_devices([spec], arguments, children)  # Its message for a missing device is better.
        raise RequestError(survey.problem)
    if survey.no_energy and spec.objective in ENERGY_OBJECTIVES:
        raise RequestError(preflight.no_energy(spec, survey.no_energy))
    return survey


def _supported(space: Space, survey: Survey) -> Space:
    if (device := str(survey.environment.device)) != "cuda":
        if space.activations == ["host"]:
            raise RequestError(no_host_memory(device))
        space = replace(space, activations=[way for way in space.activations if way != "host"])
    if precisions := [precision for precision in space.precisions if precision in survey.precisions]:
        return replace(space, precisions=precisions)
    first = space.precisions[0]
    raise RequestError(f"precision={first} cannot be used. {survey.refused[first]}")


def _memory(spec: Spec, survey: Survey, warn: Callable[[str], None]) -> int:
    """The memory to search within: the user's limit, unless the machine has less."""
    device, size = survey.environment.device, survey.environment.device_memory_bytes
    limits: list[float | None] = [spec.memory_limit_bytes]
    if device in ("cuda", "mps") and size:
        limits.append(size * spec.mps.memory_fraction if device == "mps" else size)
    if device != "cuda":  # The CPU and MPS use main memory, which other programs need too.
        if (ram := machine.available_memory()) is None:
            warn("The free memory could not be read, so half of the RAM is taken to be free.")
            ram = (machine.total_memory() or 0) // 2 or None
        limits.append(None if ram is None else _RAM_SHARE * ram)
    if not (known := [limit for limit in limits if limit is not None]):
        raise RequestError("This machine's memory could not be read. Give memory_limit, such as 8GB.")
    return int(min(known))
