"""Keeps the module paths of earlier releases working, both as imports and as `_target_`s."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "runner.checkup": "runner.records.checkup",
    "runner.datasets.arrays": "runner.data.sources.arrays",
    "runner.datasets.folder": "runner.data.sources.folder",
    "runner.datasets.table": "runner.data.sources.table",
    "runner.exported": "runner.records.export",
    "runner.outputs": "runner.records.outputs",
    "runner.profile": "runner.records.profile",
    "runner.recipe": "runner.records.recipe",
    "runner.result": "runner.records.result",
    "runner.training.data.builtin": "runner.data.builtin",
    "runner.training.data.images": "runner.data.images",
    "runner.training.data.text": "runner.data.text",
    "runner.training.evaluation": "runner.backends.torch.evaluation",
    "runner.training.hooks": "runner.trial.hooks",
    "runner.training.keras_worker.models": "runner.backends.keras.worker.models",
    "runner.training.models.building": "runner.models.building",
    "runner.training.models.cifar_resnet": "runner.models.cifar_resnet",
    "runner.training.models.gpt": "runner.models.gpt",
    "runner.training.models.published": "runner.models.published",
    "runner.training.models.small": "runner.models.small",
    "runner.training.models.weights": "runner.models.weights",
    "runner.training.models.zoo": "runner.models.zoo",
    "runner.training.schedules": "runner.optim.schedules",
    "runner.tuning": "runner.records.tuning",
}


def current_target(target: str) -> str:
    """Today's spelling of a `_target_`, so that old and new settings compare as equal."""
    module, _, name = target.rpartition(".")
    return f"{MOVED[module]}.{name}" if module in MOVED else target


class OldPathImporter:
    """Imports an old path as the very module that replaced it, so that classes keep their identity."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_old_package = name.startswith("runner.") and any(old.startswith(f"{name}.") for old in MOVED)
        if name in MOVED or is_old_package:
            return ModuleSpec(name, self, is_package=is_old_package)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ in MOVED:
            sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
