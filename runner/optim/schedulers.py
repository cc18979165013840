"""Building the schedule, which may be a function of the steps or one of torch's schedulers."""

from typing import Any

from torch.optim import Optimizer, lr_scheduler

from runner.backends.torch.optimizers import note_rates
from runner.errors import RequestError
from runner.optim.schedules import Schedule
from runner.spec import Spec, factories

_PER_STEP = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)


class SteppedSchedule:
    """A scheduler that changes the optimizer itself, stepped once in `every` optimizer steps."""

    def __init__(self, scheduler: Any, optimizer: Optimizer, every: int) -> None:
        self._scheduler, self._optimizer, self._every = scheduler, optimizer, every
        self._on_plateau = isinstance(scheduler, lr_scheduler.ReduceLROnPlateau)
        self._stepped = 0

    def __call__(self, done: int) -> float:
        while self._stepped < done // self._every and not self._on_plateau:
            self._scheduler.step()
            self._stepped += 1
        highest = max(float(group["lr"]) for group in self._optimizer.param_groups)
        note_rates(self._optimizer, highest)
        return highest

    def evaluated(self, loss: float, accuracy: float) -> None:
        if self._on_plateau:
            self._scheduler.step(accuracy if self._scheduler.mode == "max" else loss)

    def state_dict(self) -> dict[str, Any]:
        """The rates themselves are in the optimizer's state."""
        own = self._scheduler.state_dict() if hasattr(self._scheduler, "state_dict") else None
        return {"stepped": self._stepped, "scheduler": own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stepped = state["stepped"]
        if state["scheduler"] is not None:
            self._scheduler.load_state_dict(state["scheduler"])


def build_schedule(spec: Spec, optimizer: Optimizer, total_steps: int, epoch_steps: int) -> Schedule:
    component = spec.scheduler
    factory = factories.resolve(component, without=("unit",))
    unit = component.arguments.get("unit")
    made = factories.call(
        component,
        factory,
        optimizer=optimizer,
        lr=spec.lr,
        total_steps=total_steps,
        epoch_steps=epoch_steps,
        epochs=-(-total_steps // epoch_steps),
        unit=unit,
    )
    if not hasattr(made, "step"):
        if not callable(made):
            raise factories.wrong_kind(component, made, "a scheduler or a function from steps to the rate")
        schedule: Schedule = made
        return schedule
    if unit not in (None, "epochs", "steps"):
        raise RequestError(f"scheduler.unit={unit}: it should be epochs or steps.")
    per_step = unit == "steps" if unit else isinstance(made, _PER_STEP)
    return SteppedSchedule(made, optimizer, 1 if per_step else epoch_steps)
