"""Profiles a trial that has finished training."""

from contextlib import suppress

import torch
from hydra.utils import get_object

from runner import devices
from runner.backends.base import Backend
from runner.backends.torch import flops
from runner.backends.torch.backend import TorchBackend
from runner.backends.torch.closure_step import ClosureStep
from runner.common import machine
from runner.errors import UnsupportedError
from runner.records.files import write_record
from runner.records.outputs import TrialFolder
from runner.records.profile import Evidence, Profile
from runner.records.result import Metrics
from runner.spec import Spec
from runner.tools.profiler.diagnosis import diagnose
from runner.tools.profiler.layers import time_layers
from runner.tools.profiler.memory import split_memory
from runner.tools.profiler.operators import trace_operators
from runner.tools.profiler.pace import TINY_BATCH, time_launch, time_pace
from runner.tools.profiler.phases import time_phases
from runner.tools.profiler.stepping import endless_batches


def write_profile(spec: Spec, backend: Backend, metrics: Metrics, folder: TrialFolder) -> None:
    """This trains the model further, so call it only after the weights and the metrics are saved."""
    assert isinstance(backend, TorchBackend), "Other backends refuse profile=true."
    device, engine, steps = backend.device, backend.engine, spec.profiler.steps
    step, sampler = engine.step, engine.step.loader.sampler
    batches = endless_batches(step.loader)
    folder.profile_dir.mkdir(exist_ok=True)

    pace = time_pace(engine, batches, steps)
    phases = time_phases(step, batches, steps)
    memory = split_memory(step, next(batches))
    layers = time_layers(step, next(batches), steps)
    traced = trace_operators(step, batches, steps, folder.profile_dir)

    fetch_ms = phases.pop("fetch")
    batch = sampler.sizes(0)[0]
    evidence = Evidence(
        step_ms=pace.step_ms,
        preloaded_ms=pace.preloaded_ms,
        tiny_ms=pace.tiny_ms,
        loading_ms=pace.fetch_ms + phases["copy"],
        transform_share=phases["data"] / sum(phases.values()),
        operator_calls=traced.calls,
        launch_ms=time_launch(device),
        precision_gains=_precision_gains(spec, metrics),
        peak_bytes=(metrics.peak_memory_bytes or 0) + (metrics.data_bytes or 0),
        budget_bytes=device.memory_budget(),
        swap_growth_bytes=_swap_growth(folder),
        activation_bytes=_activation_bytes(spec, memory, metrics),
        optimizer_state_bytes=memory["optimizer_state"],
        batch=batch,
        tiny_batch=min(batch, TINY_BATCH),
        accumulation=spec.accumulation,
        train_samples=sampler.used,
        replayed=engine.flags["cuda_graph"],
        augmented=bool(spec.augmentations),
        without_augmentation=[
            f"{key}={'none' if key == 'augment' else 'null'}" for key in spec.augmentations
        ],
        can_drop_optimizer_state=not isinstance(step.optimizer, torch.optim.SGD),
        workers=None if engine.flags["resident_data"] else backend.data.workers,
        cores=machine.usable_cores(),
        untried=_untried(backend),
        budget_is_limit=device.memory_budget() == spec.memory_limit_bytes,
        recomputes=backend.activations.recomputation is not None,
        spills=backend.activations.spill is not None,
        trained_step_ms=metrics.step_ms,
        step_hooks=_step_hooks(spec),
    )
    profile = Profile(
        steps=steps,
        phases_ms=phases | {"data": fetch_ms + phases["data"]},
        memory_bytes=memory,
        layers=layers,
        operators=traced.top,
        evidence=evidence,
        diagnosis=diagnose(evidence),
        notes=_notes(backend),
    )
    write_record(folder.profile_file, profile)  # Saved early, in case the device's own profilers fail.
    profile.notes += device.run_native_profilers(lambda: step(next(batches)), folder.profile_dir)
    write_record(folder.profile_file, profile)


def _activation_bytes(spec: Spec, memory: dict[str, int], metrics: Metrics) -> int:
    """The memory that grows with the batch. Recomputed or spilled activations still pass through it."""
    if spec.activations == "keep":
        return memory["activations"]
    persistent = memory["weights"] + memory["gradients"] + memory["optimizer_state"]
    return max(memory["activations"], (metrics.peak_memory_bytes or 0) - persistent)


def _untried(backend: TorchBackend) -> list[str]:
    """The speed-ups that are off, and could be on."""
    flags = backend.engine.flags
    names = backend.device.advisable_speedups()
    if not any(parameter.ndim == 4 for parameter in backend.model.parameters()):
        names -= {"channels_last", "cudnn_benchmark"}
    return sorted(name for name in names if not flags[name] and flags.could_apply(name))


def _step_hooks(spec: Spec) -> list[str]:
    """The hooks that may be called in a step. Only a class shows that without running the user's code."""
    factories = {name: get_object(hook.target) for name, hook in spec.hooks.items()}
    return [
        name
        for name, made in factories.items()
        if not isinstance(made, type) or hasattr(made, "step") or hasattr(made, "after_backward")
    ]


def _precision_gains(spec: Spec, metrics: Metrics) -> dict[str, float]:
    """Each half precision's speed-up over fp32. It is measured, because on some chips it is a slowdown."""
    gains = {}
    if devices.select(spec).spec.precision == "fp32":
        ceiling = metrics.ceiling_flops_per_second or flops.matmul_ceiling(devices.select(spec))
        for precision in ("bf16", "fp16"):
            with suppress(UnsupportedError, ZeroDivisionError):
                device = devices.select(spec.model_copy(update={"precision": precision}))
                gains[precision] = flops.matmul_ceiling(device) / ceiling
    return gains


def _swap_growth(folder: TrialFolder) -> int:
    used = [
        event.values.get("swap_bytes") or 0 for event in folder.read_events()[0] if event.kind == "memory"
    ]
    return int(max(used) - used[0]) if used else 0


def _notes(backend: TorchBackend) -> list[str]:
    notes = []
    if backend.engine.flags["cuda_graph"]:
        notes.append(
            "Training replayed CUDA graphs, which cannot be timed in parts. Phases, layers and operators are "
            "from steps without them, and so add up to more; the diagnosis is from replayed steps."
        )
    if backend.engine.flags["compile"]:
        notes.append("Layers are timed without the compiler, which fuses across them.")
    if backend.activations.recomputation:
        notes.append("Recomputing a block counts as backward time of the last layer in it that needs it.")
    if backend.activations.spill:
        notes.append("The memory split shows no activations, because they are offloaded.")
    if isinstance(backend.step, ClosureStep):
        notes.append(
            "This optimizer takes as many passes as a step needs, so times vary from step to step. "
            "Its own arithmetic between the passes is in no phase."
        )
    return notes
