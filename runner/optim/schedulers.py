"""Building the schedule: a function of the steps, or a scheduler that is driven as its library says."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from runner.errors import RequestError, warn
from runner.optim.optimizers import RELATIVE_LR, note_rates
from runner.optim.schedules import Schedule
from runner.spec import Component, factories
from runner.spec.training import OptimSpec

_PER_STEP = (lr_scheduler.OneCycleLR, lr_scheduler.CyclicLR)
# A factory that takes one of these counts in optimizer steps. The last two are transformers' names.
_STEP_COUNTS = ("total_steps", "epoch_steps", "num_training_steps", "num_warmup_steps")
# timm, MAE and others keep a group's layer-wise decay under this key, for the training loop to apply.
_LAYER_DECAY = "lr_scale"


class TorchSchedule:
    """Drives a scheduler with torch's protocol, which is stepped once in `every` optimizer steps."""

    def __init__(self, scheduler: Any, optimizer: Optimizer, every: int, decayed: list[int]) -> None:
        """`decayed` are the numbers of the groups whose layer decay is still to be applied."""
        self._scheduler, self._optimizer, self._every, self._decayed = scheduler, optimizer, every, decayed
        self._follows_scores = bool(factories.lacking(scheduler.step))
        self._stepped = 0
        with self._undecayed_rates():
            pass  # This applies the decay to the first rates.

    def __call__(self, done: int) -> float:
        self._advance(done)
        highest = max(float(group["lr"]) for group in self._optimizer.param_groups)
        note_rates(self._optimizer, highest)
        return highest

    def evaluated(self, loss: float, score: float) -> None:
        if self._follows_scores:
            with self._undecayed_rates():
                self._scheduler.step(score if getattr(self._scheduler, "mode", "min") == "max" else loss)

    def state_dict(self) -> dict[str, Any]:
        """The rates themselves are in the optimizer's state."""
        own = self._scheduler.state_dict() if hasattr(self._scheduler, "state_dict") else None
        return {"stepped": self._stepped, "scheduler": own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stepped = state["stepped"]
        if state["scheduler"] is not None:
            self._scheduler.load_state_dict(state["scheduler"])

    def _advance(self, done: int) -> None:
        while self._stepped < done // self._every and not self._follows_scores:
            with self._undecayed_rates():
                self._scheduler.step()
            self._stepped += 1

    @contextmanager
    def _undecayed_rates(self) -> Iterator[None]:
        """torch's schedulers know nothing of layer decay, so it is applied to whatever rates they set."""
        groups = [self._optimizer.param_groups[number] for number in self._decayed]
        for group in groups:
            group["lr"] = group.get("undecayed_lr", group["lr"])
        yield
        for group in groups:
            group["undecayed_lr"], group["lr"] = group["lr"], group["lr"] * group[_LAYER_DECAY]


class TimmSchedule(TorchSchedule):
    """timm's schedulers hear of every update and every epoch, and act on one of the two."""

    def __init__(self, scheduler: Any, optimizer: Optimizer, epoch_steps: int) -> None:
        super().__init__(scheduler, optimizer, epoch_steps, decayed=[])  # They apply layer decay themselves.
        self._metric: float | None = None

    def evaluated(self, loss: float, score: float) -> None:
        plateau = getattr(self._scheduler, "lr_scheduler", None)
        self._metric = score if getattr(plateau, "mode", "min") == "max" else loss

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"metric": self._metric}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._metric = state["metric"]

    def _advance(self, done: int) -> None:
        while self._stepped < done:
            self._stepped += 1
            self._scheduler.step_update(self._stepped)
            if self._stepped % self._every == 0:
                self._scheduler.step(self._stepped // self._every, self._metric)


def build_schedule(
    spec: OptimSpec, optimizer: Optimizer, total_steps: int, epoch_steps: int, higher_is_better: bool = True
) -> Schedule:
    """`higher_is_better` is the direction of the monitored score."""
    component, epochs = spec.scheduler, -(-total_steps // epoch_steps)
    unit = component.arguments.get("unit")
    if unit not in (None, "epochs", "steps") and not factories.takes(
        factories.resolve_scheduler(component), "unit"
    ):
        raise RequestError(f"scheduler.unit={unit}: it should be epochs or steps.")
    decayed = _groups_to_decay(optimizer)
    offered = {"optimizer": optimizer, "lr": spec.lr, "total_steps": total_steps, "epoch_steps": epoch_steps}
    offered |= {"epochs": epochs, "unit": unit, "num_training_steps": total_steps}
    offered |= {"num_epochs": epochs, "updates_per_epoch": epoch_steps}
    made = _build(component, offered)
    if spec.monitor and higher_is_better and _plateau_mode(made) == "min":
        key = (
            "plateau_mode"
            if factories.takes(factories.resolve_scheduler(component), "plateau_mode")
            else "mode"
        )
        if factories.takes(factories.resolve_scheduler(component), key):
            made = _build(component.model_copy(update={key: "max"}), offered)
    if isinstance(made, tuple) and made and hasattr(made[0], "step_update"):
        made, wanted = made  # timm's create_scheduler_v2 returns the number of epochs too.
        if wanted > epochs:
            warn(
                f"The schedule lasts {wanted} epochs, but the trial ends after {epochs}. "
                "Set scheduler.num_epochs so that it ends with the trial, warm-up and cooldown included."
            )
    if _plateau_mode(made) == "max" and not higher_is_better:
        raise RequestError(
            f"'{component.target}' waits for the monitored score to rise, but for that score lower is "
            "better. Set scheduler.mode=min or, for timm's factory, scheduler.plateau_mode=min."
        )

    if hasattr(made, "step_update"):
        if unit and (unit == "epochs") != getattr(made, "t_in_epochs", True):
            raise RequestError(f"timm's schedulers ignore scheduler.unit={unit}. Set t_in_epochs instead.")
        return TimmSchedule(made, optimizer, epoch_steps)
    if hasattr(made, "step"):
        _check_step_arguments(component, made)
        per_step = (
            unit == "steps" if unit else isinstance(made, _PER_STEP) or _counts_steps(component, made, epochs)
        )
        return TorchSchedule(made, optimizer, 1 if per_step else epoch_steps, decayed)
    if not callable(made):
        raise factories.wrong_kind(component, made, "a scheduler or a function from steps to the rate")
    for number in decayed:
        optimizer.param_groups[number][RELATIVE_LR] *= optimizer.param_groups[number][_LAYER_DECAY]
    schedule: Schedule = made
    return schedule


def _plateau_mode(made: Any) -> object:
    """timm's factory returns a tuple, and its scheduler wraps torch's."""
    scheduler = made[0] if isinstance(made, tuple) and made else made
    return getattr(getattr(scheduler, "lr_scheduler", scheduler), "mode", None)


def _build(component: Component, offered: dict[str, Any]) -> Any:
    factory = factories.resolve_scheduler(component)
    if inner := factories.inner_schedulers(component):
        factory.keywords["schedulers"] = [_build(each, offered) for each in inner]
    return factories.call(component, factory, **offered)


def _groups_to_decay(optimizer: Optimizer) -> list[int]:
    """Those with a layer decay that their rate does not already include."""
    return [
        number
        for number, group in enumerate(optimizer.param_groups)
        if RELATIVE_LR in group
        and not math.isclose(group.get(_LAYER_DECAY, 1), 1)
        and not math.isclose(group[_LAYER_DECAY], group[RELATIVE_LR])
    ]


def _counts_steps(component: Component, scheduler: Any, epochs: int) -> bool:
    factories_used = list(
        map(factories.resolve_scheduler, (component, *factories.inner_schedulers(component)))
    )

    def takes(*names: str) -> bool:
        return any(factories.takes(factory, name) for factory in factories_used for name in names)

    if takes(*_STEP_COUNTS) and takes("epochs", "epoch_steps"):
        if epochs in (getattr(scheduler, length, None) for length in ("T_max", "total_iters")):
            return False
        warn(
            f"'{component.target}' may count in steps or in epochs, and is stepped after every optimizer "
            "step. Set scheduler.unit to say which."
        )
    return takes(*_STEP_COUNTS)


def _check_step_arguments(component: Component, scheduler: Any) -> None:
    needed = factories.lacking(scheduler.step)
    if needed and needed not in (["metrics"], ["metric"]):
        raise RequestError(
            f"The step() of '{component.target}' needs {', '.join(needed)}, which runner cannot give. "
            "Wrap it in a class whose step() takes nothing, or only `metrics`."
        )
