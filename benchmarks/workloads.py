"""The workloads. Every contender gets the same model, data shape, optimizer, batch and precision."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

RIVALS = ("textbook", "lightning", "limit", "eager")
CLASSES = 10
# Of a table, besides its target.
COLUMNS = 50


@dataclass(frozen=True)
class Workload:
    model: str
    device: str
    precision: str
    steps: int  # Only runner trains for this many steps. A rival runs for a fixed time.
    batch: int = 128
    size: int = 32
    samples: int = 51_200
    compile: bool = False
    augment: bool = False
    rivals: tuple[str, ...] = ("textbook", "lightning", "limit")
    # The file that runner reads, if the samples are a table's rows and not images.
    table: Path | None = None

    @property
    def name(self) -> str:
        extras = (
            [f"{self.size}px"] * (self.size != 32) + ["augment"] * self.augment + ["compile"] * self.compile
        )
        return "+".join([self.model, *extras, *["table"] * bool(self.table)])

    def against(self, wanted: Collection[str]) -> "Workload":
        return replace(self, rivals=tuple(rival for rival in self.rivals if rival in wanted))

    def overrides(self) -> list[str]:
        keys = ("model", "device", "precision", "steps", "batch", "compile", "augment")
        data = ["dataset=synthetic", f"dataset.size={self.size}", f"dataset.limit={self.samples}"]
        if self.table:
            data = ["dataset=table", f"dataset.path={self.table}", "dataset.target=label"]
            data.append(f"data_dir={self.table.parent}")
        settings = [f"{key}={getattr(self, key)}" for key in keys]
        return [*settings, *data, "optimizer=adam", "scheduler=constant"]


def workloads(device: str) -> list[Workload]:
    if device != "cuda":
        steps = {"mlp": 1500, "simplecnn": 150, "resnet18": 30}
        longer = 1 if device == "cpu" else 5
        return [Workload(model, device, "fp32", count * longer) for model, count in steps.items()]
    steps = {"mlp": 16_000, "simplecnn": 6_000, "resnet18": 2_000}
    return [
        *(Workload(model, device, "bf16", count) for model, count in steps.items()),
        Workload("resnet18", device, "bf16", steps["resnet18"], augment=True),
        *(Workload(model, device, "bf16", steps[model], compile=True) for model in ("simplecnn", "resnet18")),
        Workload("resnet50", device, "bf16", 100, 256, 224, 5_120, compile=True, rivals=("eager",)),
    ]
