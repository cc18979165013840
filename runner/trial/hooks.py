"""The user's own code, called as a trial goes along."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from runner.errors import RequestError
from runner.records.metrics_log import MetricsLog
from runner.spec import Component, Spec, factories
from runner.tasks import Score
from runner.trial.state import TrainState

MOMENTS = ("start", "after_backward", "step", "epoch", "end")


@dataclass
class TrialView:
    """What a hook is given."""

    spec: Spec
    model: nn.Module
    optimizer: Optimizer
    folder: Path
    _metrics_log: MetricsLog = field(repr=False)
    steps: int = 0
    epochs: int = 0
    score: Score | None = None

    def log(self, name: str, value: float) -> None:
        """Add a point to the curve `hook/<name>`, in metrics.jsonl and MLflow."""
        self._metrics_log.add("hook", self.steps, {name: float(value)})


class Hooks:
    def __init__(self, view: TrialView) -> None:
        self.view = view
        components: Mapping[str, Component] = view.spec.hooks
        self.objects = {name: factories.build(component) for name, component in components.items()}
        self._methods: dict[str, list[Callable[[TrialView], object]]] = {moment: [] for moment in MOMENTS}
        for name, hook in self.objects.items():
            known = [moment for moment in MOMENTS if callable(getattr(hook, moment, None))]
            if not known:
                raise RequestError(
                    f"The hook '{components[name].target}' needs a method: {', '.join(MOMENTS)}."
                )
            for moment in known:
                self._methods[moment].append(getattr(hook, moment))

    def has(self, moment: str) -> bool:
        return bool(self._methods[moment])

    def call(self, moment: str, state: TrainState) -> None:
        for method in self._methods[moment]:
            self.view.steps, self.view.epochs, self.view.score = state.steps, state.epochs, state.score
            method(self.view)
