"""The user's own code, called as a trial goes along."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn
from torch.optim import Optimizer

from runner.backends.torch.evaluation import Score
from runner.errors import RequestError
from runner.spec import Spec, factories
from runner.trial.metrics_log import MetricsLog

MOMENTS = ("start", "step", "epoch", "end")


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
        self._methods: dict[str, list[Callable[[TrialView], object]]] = {moment: [] for moment in MOMENTS}
        self.objects = {name: factories.build(component) for name, component in view.spec.hooks.items()}
        for component, hook in zip(view.spec.hooks.values(), self.objects.values(), strict=True):
            known = [moment for moment in MOMENTS if callable(getattr(hook, moment, None))]
            if not known:
                raise RequestError(f"The hook '{component.target}' needs a method: {', '.join(MOMENTS)}.")
            for moment in known:
                self._methods[moment].append(getattr(hook, moment))

    def call(self, moment: str) -> None:
        for method in self._methods[moment]:
            method(self.view)
