"""What a search can optimise."""

from dataclasses import dataclass
from typing import Literal

ObjectiveName = Literal["loss", "accuracy", "speed", "time_to_target", "memory"]


@dataclass(frozen=True)
class Objective:
    metric: str
    maximises: bool = False


OBJECTIVES: dict[ObjectiveName, Objective] = {
    "loss": Objective("val_loss"),
    "accuracy": Objective("val_accuracy", maximises=True),
    "speed": Objective("samples_per_second", maximises=True),
    "time_to_target": Objective("time_to_target_seconds"),
    "memory": Objective("peak_memory_bytes"),
}
