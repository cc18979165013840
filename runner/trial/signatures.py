"""Checking a sweep's arguments against the signatures of its factories, before the first trial."""

from collections.abc import Iterable
from contextlib import suppress

from runner.errors import RequestError
from runner.models.building import resolve_model
from runner.spec import Spec, factories
from runner.spec.dataset_traits import JSONL
from runner.tasks.building import named_task


def first_mistake(specs: Iterable[Spec]) -> str:
    for spec in specs:
        # An error in the user's own code is left to its trial, which shows the traceback.
        with suppress(Exception):
            try:
                _resolve(spec)
            except RequestError as error:
                return str(error)
    return ""


def _resolve(spec: Spec) -> None:
    resolve_model(spec.model)
    for scheduler in (spec.scheduler, *factories.inner_schedulers(spec.scheduler)):
        factories.resolve_scheduler(scheduler)
    named_task(spec)
    dataset = [] if spec.dataset.target == JSONL else [spec.dataset]  # The spec itself checks its keys.
    for component in (spec.optimizer, spec.loss, *dataset, *spec.hooks.values(), *spec.own_metrics):
        factories.resolve(component)
