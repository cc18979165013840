"""Keeps the import paths of earlier releases working, both in code and as `_target_`s.

The tables leave out the leading `runner.`. tests/compatibility checks them against the first release.
"""

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

# Modules that kept their names: their old package, their new package, and the names.
_MOVED_TOGETHER = [
    ("", "common", "locks redaction targets text"),
    ("", "records", "checkup outputs profile recipe result tuning"),
    ("datasets", "data.sources", "arrays cache download files folder labelled"),
    ("sweep", "sweep.launchers", "slurm torchrun"),
    ("sweep.slurm", "sweep.launchers.slurm", "job queue"),
    ("sweep.tuning", "tune", "budget evidence execute forecast probing search"),
    ("training", "", "data devices distributed models"),
    ("training", "backends.torch", "activations engine evaluation flops step"),
    ("training", "common", "tracebacks"),
    ("training", "devices", "environment failures speedups"),
    ("training", "optim", "optimizers schedulers schedules"),
    ("training", "spec", "factories"),
    ("training", "tools", "export"),
    ("training", "trial", "checkpoint hooks loop signatures stopwatch summary trial worker"),
    ("training.activations", "backends.torch.activations", "blocks recompute saved spill spill_file"),
    ("training.checks", "tools.doctor", "comparison mps_operators probes randomness speed tolerance"),
    ("training.data", "data", "builtin fingerprint images loading text"),
    ("training.data", "data.loaders", "choices samples transforms"),
    ("training.devices", "devices", "base cpu cuda cuda_graphs host_random mps"),
    (
        "training.export",
        "tools.export",
        "check draws job objective obstacles operators program recompute tracing",
    ),
    ("training.keras_trial", "backends.keras", "limits link survey transfer translation"),
    (
        "training.keras_worker",
        "backends.keras.worker",
        "backends memory models samples server step trainer wire",
    ),
    ("training.models", "models", "building cifar_resnet gpt published small weights zoo"),
    ("training.profiling", "tools.profiler", "boundaries diagnosis layers memory operators pace phases"),
    ("training.profiling", "tools.profiler", "profiler stepping"),
]

_RENAMED_MODULES = {
    "analysis.departures": "analysis.protocol_changes",
    "analysis.report.arrangement": "analysis.report.layout",
    "analysis.searched": "analysis.search_findings",
    "analysis.tuned": "analysis.tune_findings",
    "cli.ending": "cli.summary",
    "cli.probe_screen": "cli.tune_progress",
    "datasets": "data.sources",
    "datasets.listed": "data.sources.image_list",
    "datasets.own": "data.sources.read",
    "datasets.pictures": "data.sources.image_file",
    "datasets.table": "data.sources.image_table",
    "exported": "records.export",
    "naming": "common.text",
    "sweep.dispatch": "sweep.launchers.choice",
    "sweep.parallel": "sweep.launchers.local",
    "sweep.seat": "sweep.slot",
    "sweep.slurm.submission": "sweep.launchers.slurm.request",
    "sweep.task": "sweep.trial_runner",
    "sweep.tuning": "tune",
    "training": "trial",
    "training.activations.moment": "backends.torch.activations.snapshot",
    "training.activations.resting": "backends.torch.activations.optimizer_state",
    "training.checks": "tools.doctor",
    "training.checks.taps": "tools.doctor.forward_hooks",
    "training.closures": "backends.torch.closure_step",
    "training.curve": "trial.state",
    "training.data.feeds": "data.loaders.loaders",
    "training.data.forms": "data.loaders.sample_layout",
    "training.data.order": "data.loaders.sampler",
    "training.data.own": "data.custom",
    "training.data.own_feed": "data.loaders.dataset_loader",
    "training.distributed.launch": "trial.torchrun",
    "training.distributed.member": "trial.rank",
    "training.distributed.ranks": "distributed.gloo_group",
    "training.distributed.step": "backends.torch.distributed_step",
    "training.journal": "records.metrics_log",
    "training.keras_trial": "backends.keras",
    "training.keras_trial.remote": "backends.keras.backend",
    "training.keras_trial.trial": "backends.keras.backend",
    "training.keras_worker": "backends.keras.worker",
    "training.losses": "tasks.building",
    "training.process": "devices.process_memory",
    "training.profiling": "tools.profiler",
    "training.setup": "backends.torch.building",
    "training.team": "distributed.process_group",
}

# By today's module, what its functions and classes were called. A value with a dot is in another module.
_RENAMED = {
    "analysis.columns": {
        "Figure": "MetricColumn",
        "figure_columns": "metric_columns",
        "captions": "analysis.captions.captions",
    },
    "analysis.findings": {"decisions": "key_findings", "what_ran": "shared_settings"},
    "analysis.notes": {"cautions": "sweep_warnings", "first_of": "first_and_more"},
    "analysis.protocol_changes": {"Departure": "ProtocolDiff", "departure": "diff_from_protocol"},
    "analysis.stored": {"thinned": "downsample"},
    "backends.keras.backend": {"KerasTrial": "trial.trial.Trial"},
    "backends.keras.transfer": {"RowFeed": "RowLoader"},
    "backends.torch.activations.optimizer_state": {"RestingState": "OffloadedOptimizerState"},
    "backends.torch.activations.saved": {"Version": "VersionCheck"},
    "backends.torch.activations.snapshot": {"Moment": "Snapshot"},
    "backends.torch.activations.spill": {
        "Stored": "SpilledStorage",
        "tensors_on": "devices.torch_private.storage_use_count",
    },
    "backends.torch.building": {
        "Setup": "backends.torch.backend.TorchBackend",
        "chosen_threads": "backends.base.chosen_threads",
        "set_up": "backends.torch.backend.TorchBackend",
    },
    "backends.torch.distributed_step": {"SharedStep": "DistributedStep"},
    "backends.torch.evaluation": {"Scorer": "Evaluator"},
    "cli.progress": {"Screen": "ProgressDisplay"},
    "cli.summary": {"print_ending": "print_summary"},
    "cli.train": {"on_screen": "run_with_progress"},
    "cli.tune_progress": {"ProbeScreen": "TuneProgressDisplay"},
    "data.custom": {"OwnSplit": "CustomSplit", "call_factory": "data.factory.call_factory"},
    "data.loaders.choices": {"choose_loading": "choose_loader_options", "training_order": "training_sampler"},
    "data.loaders.dataset_loader": {"DatasetFeed": "DatasetLoader", "Form": "SampleLayout"},
    "data.loaders.loaders": {
        "Feed": "Loader",
        "LoaderFeed": "HostLoader",
        "Loading": "LoaderOptions",
        "PlainFeed": "PlainLoader",
        "ResidentFeed": "ResidentLoader",
        "StreamedFeed": "StreamingLoader",
    },
    "data.loaders.sample_layout": {"choose_form": "choose_layout"},
    "data.loaders.sampler": {"Order": "Sampler"},
    "data.sources.image_file": {"NoImageError": "NotAnImageError", "read_picture": "read_image"},
    "data.sources.image_list": {"decode_listed": "decode_images"},
    "data.sources.labelled": {"divide": "split_rows"},
    "devices.speedups": {"Switches": "SpeedupFlags"},
    "distributed.gloo_group": {"Ranks": "GlooGroup"},
    "distributed.process_group": {"Team": "ProcessGroup"},
    "optim.schedulers": {"SteppedSchedule": "TorchSchedule"},
    "records.metrics_log": {"Journal": "MetricsLog"},
    "records.outputs": {name: f"records.files.{name}" for name in ("remove_scratch_files", "writing")},
    "spec.trial": {
        "MpsSpec": "spec.device.MpsSpec",
        "ProfilerSpec": "spec.device.ProfilerSpec",
        "Speedups": "spec.device.Speedups",
    },
    "sweep.execute": {"Work": "Workload", "conduct": "run_sweep"},
    "sweep.launchers.slurm.queue": {"announce": "register_array", "logs_of": "log_folder"},
    "sweep.recovery": {"settle": "finalize"},
    "sweep.search": {"changed": "with_changes"},
    "sweep.slot": {"Seat": "Slot", "Seating": "Slots"},
    "sweep.trial_runner": {"TrialTask": "TrialRunner"},
    "tools.doctor.forward_hooks": {"tapping": "visiting_tensors"},
    "tools.profiler.stepping": {"full_groups": "endless_batches"},
    "tracking.entries": {"saved_view": "tracking.view.saved_view"},
    "tracking.store": {"open_experiment": "tracking.experiment.open_experiment"},
    "trial.checkpoint": {"add_earlier": "trial.summary.add_earlier"},
    "trial.state": {"Point": "LossPoint"},
    "trial.worker": {"train_in_keras": "train"},
}

# Internals that have no direct successor, with what does their work now. Importing one says so.
_REMOVED = {
    "analysis.report.drawing": {
        **dict.fromkeys(["finish", "new_axes", "styled"], "analysis.report.drawing.Chart"),
        **dict.fromkeys(["set_ticks", "short_bytes", "short_number"], "analysis.report.drawing.axis"),
    },
    "backends.keras.backend": dict.fromkeys(
        ["RemoteCurve", "RemoteDevice", "RemoteEngine", "RemoteModel", "RemoteStep"],
        "backends.keras.backend.KerasBackend",
    ),
    "data.sources.image_file": {"short_side": "data.sources.image_file.inspect_image"},
    "sweep.launchers.choice": {"own_dispatch": "sweep.launchers.choice.choose_launcher"},
    "sweep.launchers.local": {"side_by_side": "sweep.launchers.local.LocalLauncher"},
    "sweep.launchers.slurm.request": {"on_slurm": "sweep.launchers.slurm.launcher.SlurmLauncher"},
    "sweep.memory_guard": {"group_quota": "common.machine.total_memory"},
    "sweep.trial_runner": {"in_turn": "sweep.launchers.local.LocalLauncher"},
    "tasks.building": {"Loss": "tasks.base.Task", "build_loss": "tasks.losses.build_loss_function"},
    "trial.state": {"LossCurve": "trial.state.TrainState"},
    "trial.summary": {
        **dict.fromkeys(["applied", "confusion", "learned", "metrics"], "trial.summary.measure"),
        "doubts": "trial.summary.warnings",
    },
}


def _path(*parts: str) -> str:
    return ".".join(filter(None, ["runner", *parts]))


# The full path of each module that moved, and its full path today.
MOVED = {
    _path(old, name): _path(new, name) for old, new, names in _MOVED_TOGETHER for name in names.split()
} | {_path(old): _path(new) for old, new in _RENAMED_MODULES.items()}
_OLD_PACKAGES = MOVED.keys() & {old.rpartition(".")[0] for old in MOVED}


def current_target(target: str) -> str:
    """Today's spelling of a `_target_`, so that old and new settings compare as equal."""
    module, _, name = target.rpartition(".")
    return f"{MOVED[module]}.{name}" if module in MOVED else target


class OldPathImporter:
    """Imports an old path as the very module that replaced it, so that classes keep their identity."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name in MOVED:
            return ModuleSpec(name, self, is_package=name in _OLD_PACKAGES)  # type: ignore[arg-type]
        short = name.removeprefix("runner.")
        if short != name and (short in _RENAMED or short in _REMOVED):
            spec = PathFinder.find_spec(name, path)
            if spec and isinstance(spec.loader, SourceFileLoader):
                spec.loader = _LoaderWithOldNames(name, spec.loader.path)
                return spec
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__
        if old in _OLD_PACKAGES:
            # An old package is a module of its own, or its children would be attached to the new package.
            vars(module)["__getattr__"] = partial(_from_old_package, old)
        else:
            sys.modules[old] = importlib.import_module(MOVED[old])


class _LoaderWithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        vars(module)["__getattr__"] = partial(_by_old_name, self.name.removeprefix("runner."))


def _from_old_package(package: str, name: str) -> object:
    if f"{package}.{name}" in MOVED:
        return importlib.import_module(f"{package}.{name}")
    return getattr(importlib.import_module(MOVED[package]), name)


def _by_old_name(module: str, name: str) -> object:
    if new := _RENAMED.get(module, {}).get(name):
        return pkgutil.resolve_name(_path(new) if "." in new else _path(module, new))
    if successor := _REMOVED.get(module, {}).get(name):
        raise ImportError(f"{name} is no longer part of runner. {_path(successor)} does its work now.")
    raise AttributeError(f"module '{_path(module)}' has no attribute '{name}'")
