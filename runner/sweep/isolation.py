"""Which trials may share a warm process, and what it imports. docs/sweeps.md gives the reasons."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from runner.records.outputs import SweepFolder, TrialFolder
from runner.records.result import Result, flatten
from runner.spec import Spec
from runner.sweep.children import COMPILER, TORCHVISION, Children

_BUILT_IN = ("runner.", "torch.nn.", "torch.optim.")
# torch keeps these for the whole process, or keeps the kernels that it chose under them.
_PROCESS_WIDE = {"mode", "device", "engine", "speedups", "threads", "parallel", "mps", "offload"}
# These settings change which numbers a trial computes, but not which tensors it needs for that.
_VALUES_ONLY = ("seed", "lr", "optimizer.lr")
# So do the fractions among these, except that zero may spare a tensor.
_FRACTIONS = ("optimizer.", "scheduler.", "loss.", "model.dropout", "clip", "ema", "mixup", "cutmix")


def runs_own_code(spec: Spec) -> bool:
    return bool(spec.hooks) or not all(target.startswith(_BUILT_IN) for target in _targets(spec.as_config()))


def needs_fresh_process(spec: Spec) -> bool:
    # The time to a target includes the warm-up, and the peak of a single step the search for kernels.
    has_cold_figure = spec.target_accuracy is not None or spec.steps == 1
    # An earlier trial has counted FLOPs on two samples, and cuDNN would keep the untuned kernels of that.
    inherits_kernels = spec.batch == 2
    is_apart = spec.framework != "torch" or spec.processes > 1 or spec.verify or spec.profile
    is_apart = (
        is_apart or spec.model.hf is not None
    )  # Its repository may bring code, and its trials are long.
    shapes_process = spec.memory_limit or spec.activations != "keep" or spec.mps.fallback
    return bool(
        (spec.isolation == "process" or spec.repeats != 1 or spec.trial or runs_own_code(spec))
        or (has_cold_figure or inherits_kernels or is_apart or shapes_process)
    )


def kind_of(spec: Spec) -> str:
    """Only trials of one kind can share a process."""
    return spec.model_dump_json(include=_PROCESS_WIDE)


def imports_for(specs: Sequence[Spec]) -> list[str]:
    """What is imported before any trial begins costs no trial its time, and counts in no peak memory."""
    modules: dict[str, None] = {}
    for spec in specs:
        if spec.framework == "torch":  # Another framework's modules may not survive a fork.
            targets = [target for target in _targets(spec.as_config()) if target.startswith(_BUILT_IN)]
            modules |= dict.fromkeys(target.rpartition(".")[0] for target in targets)
        if spec.mode == "train" or spec.compile:
            modules[COMPILER] = None  # Building an optimizer imports it.
        is_published = spec.model.is_torchvision or spec.model.pretrained or "timm" in spec.model.target
        if is_published or spec.randaugment is not None or spec.trial or runs_own_code(spec):
            modules[TORCHVISION] = None
    return list(modules)


class Sharing:
    """What a sweep has learned from its finished trials about the ones to come.

    The CPU's peak memory is the growth of the process, which only a fresh one shows. On Linux a fresh process
    is a quick fork. Elsewhere a trial on the CPU is trained warm only if it has a twin: the first trial of
    its shape, which then ran fresh.
    """

    def __init__(self) -> None:
        self._on_cpu = {"cpu"}
        self._twins: dict[Hashable, str] = {}

    def place(self, spec: Spec, folder: TrialFolder, children: Children) -> None:
        """Fill in the trial's slot."""
        # A recipe's published times include the start of a process.
        is_recipe = SweepFolder(folder.path.parent).protocol_file.exists()
        is_on_cpu = spec.device in self._on_cpu
        if is_recipe or (is_on_cpu and children.forks) or not children.is_reused or needs_fresh_process(spec):
            return
        children.slot.kind = kind_of(spec)
        children.slot.twin = self._twins.get(_shape(spec))
        if is_on_cpu and children.slot.twin is None:
            children.cool()

    def note(self, spec: Spec, result: Result) -> None:
        if result.environment.device == "cpu":
            self._on_cpu.add(spec.device)
        if result.status == "ok" and not result.resumed_at_steps:
            self._twins.setdefault(_shape(spec), result.model_dump_json(exclude={"provenance", "scores"}))


def _shape(spec: Spec) -> Hashable:
    settings = {key: value for key, value in flatten(spec.as_config()).items() if key not in _VALUES_ONLY}
    for key, value in settings.items():
        if isinstance(value, float) and key.startswith(_FRACTIONS):
            settings[key] = bool(value)
    return repr(settings)


def _targets(settings: Any) -> Iterator[str]:
    if isinstance(settings, dict) and "_target_" in settings:
        yield str(settings["_target_"])
    if isinstance(settings, dict | list):
        for inner in settings.values() if isinstance(settings, dict) else settings:
            yield from _targets(inner)
