"""What a search can optimise."""

from dataclasses import dataclass

from runner.spec.scores import ScoreName

# A key of `OBJECTIVES`, or any validation score as `ScoreName` reads it.
ObjectiveName = str


@dataclass(frozen=True)
class Objective:
    metric: str
    maximises: bool = False

    @property
    def score(self) -> str | None:
        """The name of the validation score, if it is one."""
        return self.metric.removeprefix("val_") if self.metric.startswith("val_") else None


OBJECTIVES: dict[ObjectiveName, Objective] = {
    "loss": Objective("val_loss"),
    "accuracy": Objective("val_accuracy", maximises=True),
    "speed": Objective("samples_per_second", maximises=True),
    "latency": Objective("latency_ms_p50"),
    "time_to_target": Objective("time_to_target_seconds"),
    "memory": Objective("peak_memory_bytes"),
    "energy": Objective("joules_per_sample"),
    "power": Objective("mean_watts"),
}
ENERGY_OBJECTIVES = ("energy", "power")
# Over less time than this, the steps in which an energy counter moves are too coarse.
MIN_ENERGY_SECONDS = 2


def objective_of(name: ObjectiveName) -> Objective:
    score = ScoreName.parse(name)
    return OBJECTIVES.get(name) or Objective(f"val_{score.name}", bool(score.higher_is_better))
