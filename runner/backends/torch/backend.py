"""Training in PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from runner.backends.base import Backend, Heartbeat, State, chosen_threads
from runner.backends.loss_sum import LossSum
from runner.backends.torch import fine_tuned_files, flops, model_state, untrained, weight_files
from runner.backends.torch.averaging import AveragedWeights
from runner.backends.torch.building import build_model_and_task, build_step
from runner.backends.torch.engine import Engine
from runner.backends.torch.evaluation import Evaluator
from runner.backends.torch.generations import Generations
from runner.backends.torch.mutated_state import MutatedState
from runner.common.text import some_of
from runner.data.loaders.loaders import Loader
from runner.data.loaders.sampler import Shard, Sizes
from runner.devices import Device, process_memory
from runner.devices.base import Batch
from runner.devices.speedups import SpeedupFlags
from runner.devices.torch_private import compile_cache_hit
from runner.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from runner.errors import warn
from runner.models import base_weights
from runner.optim.optimizers import has_rate, held_parameters, highest_rate, load_optimizer_state
from runner.optim.schedulers import TorchSchedule, build_schedule
from runner.records.diagnostics import Diagnostics
from runner.records.metrics_log import MetricsLog
from runner.records.outputs import TrialFolder
from runner.records.result import Result
from runner.spec import Spec
from runner.tasks import Score
from runner.tasks.building import load_task_data
from runner.tasks.scoring import Scoring, import_metrics


class TorchBackend(Backend):
    framework = "torch"

    model: nn.Module
    optimizer: torch.optim.Optimizer

    def __init__(
        self,
        spec: Spec,
        device: Device,
        process_group: ProcessGroup = SINGLE_PROCESS,
        heartbeat: Heartbeat = lambda: None,
    ) -> None:
        super().__init__(spec, device, process_group, heartbeat)
        if threads := chosen_threads(spec.threads, spec.parallel):
            torch.set_num_threads(threads)
        flags = SpeedupFlags(spec, device)
        device.apply_speedups(flags.on)
        shard = Shard(process_group.rank, process_group.size)
        self.task_choice, self.data = load_task_data(spec, device, flags, shard)
        data = self.data

        import_metrics(spec, self.task_choice.kind)
        device.start_peak()
        step = self.step = build_step(spec, self.task_choice, data, device, flags, process_group)
        self.model, self.task, self.optimizer = step.model, step.task, step.optimizer
        self.activations = step.activations
        self.engine = Engine(step, flags, spec.untimed_steps + self._prefetched_steps(flags))
        self.total_steps = spec.total_steps(data.train.sampler.steps)
        self.scoring = Scoring(spec, self.task, process_group)
        self.schedule = build_schedule(
            spec,
            self.optimizer,
            self.total_steps,
            data.train.sampler.steps,
            self.scoring.monitor.higher_is_better,
        )
        self._averaged = (
            AveragedWeights(spec.ema, self.model, self.task, self.optimizer) if spec.ema else None
        )
        # torch's schedulers set the rates in the optimizer, where hooks may change them as in any loop.
        self._hooks_need_watching = bool(spec.hooks) and not isinstance(self.schedule, TorchSchedule)
        self._spec = spec
        self._generations: Generations | None = None
        self._lr: float | None = None
        self._mutated_state = MutatedState(self.model, self.task, device.torch)
        self._first_task_buffers = weight_files.buffer_checksum(self.task)
        self._loss_sum = LossSum(step.loss_sum)
        self._evaluators = {
            part: Evaluator(step, part, process_group, self.scoring) for part in (data.val, data.test) if part
        }

    def _prefetched_steps(self, flags: SpeedupFlags) -> int:
        """Batches that workers prepare during warm-up would look free, so their steps are warm-up too.

        Processes must agree on it, or they would close their timing windows at different steps and hang.
        """
        loader = self.data.train
        own = loader.prefetched // loader.sampler.accumulation, flags["resident_data"]
        steps, resident = zip(*self.process_group.all_gather(own), strict=True)
        if len(set(resident)) > 1:
            warn(f"Process {resident.index(False)} had no room for the data on its GPU, so it streamed it.")
        return int(max(steps))

    def is_warm(self, sizes: Sizes) -> bool:
        return self.engine.is_warm(sizes)

    def train(self, sizes: Sizes, batches: Iterator[Batch], lr: float) -> None:
        if self._hooks_need_watching and self._lr is not None and not has_rate(self.optimizer, self._lr):
            self._hooks_need_watching = False
            warn(
                "A hook changed the optimizer's rate, which the schedule overwrites and does not log. "
                "Change the rate in a scheduler of your own."
            )
        self._lr = lr
        with self._averaged.stepping() if self._averaged else nullcontext():
            self.engine.train(sizes, self.step.take(batches, sizes), lr)

    def highest_rate(self, lr: float) -> float:
        return highest_rate(self.optimizer, lr)

    def measure_gradient_norm(self, is_wanted: bool) -> None:
        self.step.measures_norm = is_wanted and self.step.clip is None

    def gradient_norm(self) -> torch.Tensor | None:
        step = self.step
        return step.gradient_norm.clone() if step.measures_norm or step.clip is not None else None

    def call_after_backward(self, hook: Callable[[], None] | None) -> None:
        self.engine.call_after_backward(hook)

    def mark_loss(self) -> None:
        self._loss_sum.mark()

    def read_losses(self) -> list[float]:
        return self.process_group.all_reduce(self._loss_sum.take_marked()).tolist()

    def synchronize(self) -> None:
        self.device.synchronize()

    def evaluate(self, loader: Loader) -> Score:
        self.engine.evaluate(self._evaluators[loader], self.heartbeat, self._shared_weights)
        return self._evaluators[loader].score()

    def diagnose(self) -> Diagnostics | None:
        if self._generations:
            with self._scored_weights():
                return self._generations.diagnose(self.model)
        return self.task.diagnose(self._evaluators[self.data.val].observed, self.data.examples)

    def _scored_weights(self) -> AbstractContextManager[None]:
        return self._averaged.swapped_in() if self._averaged else nullcontext()

    @contextmanager
    def _shared_weights(self) -> Iterator[None]:
        with self._scored_weights():
            if self.process_group.size > 1:
                self._take_the_leaders_buffers()
            yield

    def score_untrained(self, spec: Spec, last: Score) -> None:
        process_memory.release_free_memory()
        make = partial(build_model_and_task, spec, self.task_choice, self.data, self.device)
        with self._scored_weights():
            trained = untrained.losses(self.step, self.data.val, self.model, self.task, self.heartbeat)
            with untrained.model_and_task(self.step, make) as (model, task):
                self.task.untrained = untrained.compare(
                    self.step, self.data.val, last.loss, trained, model, task, self.heartbeat
                )
                if self.data.examples.sample and spec.model.hf:
                    self._generations = Generations(self.data.examples, spec.model.hf, self.device, model)

    def _take_the_leaders_buffers(self) -> None:
        """So that all processes score one model, with the same BatchNorm statistics."""
        group = self.process_group
        leaders = group.broadcast(
            [buffer.cpu() for buffer in self.model.buffers()] if group.is_leader else []
        )
        if not group.is_leader:
            for buffer, value in zip(self.model.buffers(), leaders, strict=True):
                buffer.copy_(value)

    def after_first_step(self, metrics_log: MetricsLog) -> None:
        self.activations.warn_of_ssd_wear(self.total_steps, metrics_log)

    def report(self, result: Result) -> None:
        applied, metrics, flags = result.applied, result.metrics, self.engine.flags
        applied.parameters = sum(parameter.numel() for parameter in self.model.parameters())
        held = set(held_parameters(self.optimizer))
        applied.trained_parameters = sum(
            p.numel() for p in self.model.parameters() if p.requires_grad and p in held
        )
        if idle := [
            name for name, p in self.model.named_parameters() if p.grad is not None and p not in held
        ]:
            warn(
                f"These weights get gradients but are not trained, since the optimizer lacks them: "
                f"{some_of(idle)}. Add them to it, or save the time with requires_grad_(False)."
            )
        if dtype := self._evaluators[self.data.val].output_dtype:
            applied.output_dtype = str(dtype).removeprefix("torch.")
        applied.loss_scaling, applied.threads = self.step.scaler.is_enabled(), torch.get_num_threads()
        applied.speedups, applied.speedups_left_out = flags.on, flags.left_out
        applied.compile_cache_hit = compile_cache_hit() if flags["compile"] else None
        applied.releases_memory, applied.rss_limit_bytes = self.device.releases_memory, self.device.rss_limit
        self.activations.report(result)

        metrics.compile_seconds = self.engine.compile_seconds
        if self.step.first_gradient_norm is not None:
            metrics.first_gradient_norm = self.step.first_gradient_norm.item()
        if peak := self.device.peak():
            metrics.peak_memory_bytes = peak.bytes
            result.memory_method, result.memory_is_lower_bound = peak.method, peak.is_lower_bound
        metrics.peak_rss_bytes = process_memory.peak_rss()

    def memory(self) -> dict[str, float | None]:
        peak = self.device.peak()
        return {
            "peak_bytes": peak.bytes if peak else None,
            "rss_bytes": process_memory.rss(),
            **self.device.memory_now(),
        }

    def check_memory_limit(self) -> None:
        self.device.check_limit()

    def flops_per_sample(self) -> float:
        process_memory.release_free_memory()  # What follows must fit in memory_limit too.
        step, loader = self.step, self.data.train

        def forward_backward(samples: int) -> int:
            batch = self.device.receive_batch(loader.head(next(loader.batches(0)), samples))
            # A recurrent state of these few samples would not fit the profiler's batches.
            before = model_state.Snapshot(nn.ModuleList([self.model, self.task]))
            try:
                step.forward(*step.prepare(batch)).backward()
            finally:
                before.restore()
            return len(batch[0])

        with self.activations.counting():
            per_row = flops.flops_per_sample(self.model, forward_backward, loader.sampler.batch)
        return per_row * (loader.sampler.samples / loader.samples)

    def ceiling_flops_per_second(self) -> float | None:
        return flops.matmul_ceiling(self.device) * self.process_group.size or None

    def state_dict(self) -> State:
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        return {
            "groups": [[names.get(p) for p in group["params"]] for group in self.optimizer.param_groups],
            "model": base_weights.trained_state(self.model),
            "base": base_weights.probes_of(self.model),
            "buffer_names": [name for name, _ in self.model.named_buffers()],
            "unsaved_buffers": model_state.unsaved_buffers(self.model),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.step.scaler.state_dict(),
            "first_gradient_norm": self.step.first_gradient_norm,
            "averaged": self._averaged.state_dict() if self._averaged else None,
        }

    def load_state_dict(self, state: State) -> bool:
        base, buffers = state.get("base", {}), state.get("buffer_names", ())
        if base_weights.first_difference(self.model, base):
            return False
        weights = base_weights.completed(self.model, state["model"], base)
        if not model_state.fits(self.model, weights, buffers):
            return False
        for name, value in state["unsaved_buffers"].items():
            model_state.load_buffer(self.model, name, value, persistent=False)
        model_state.load_weights(self.model, weights)
        for names in state.get("groups", [])[len(self.optimizer.param_groups) :]:  # A hook added these.
            self.optimizer.add_param_group({"params": list(map(self.model.get_parameter, names))})
        load_optimizer_state(self.optimizer, state["optimizer"])
        self.step.scaler.load_state_dict(state["scaler"])
        self.step.first_gradient_norm = state["first_gradient_norm"]
        if self._averaged and state.get("averaged"):
            self._averaged.load_state_dict(state["averaged"])
        return True

    def stateful_parts(self) -> dict[str, Any]:
        return {
            "schedule": self.schedule,
            "loss_sum": self._loss_sum,
            "activations": self.activations,
            "mutated_state": self._mutated_state,  # Before the task, whose buffers it makes room for.
            "task": self.task,
            "loss": getattr(self.task, "loss_function", None),  # It need not be a module.
        }

    def weight_files(self, folder: TrialFolder, best: bool = False) -> list[Path]:
        files = (
            [folder.best_file, folder.best_task_file] if best else [folder.checkpoint_file, folder.task_file]
        )
        is_trained = any(parameter.requires_grad for parameter in self.task.parameters())
        has_changed = is_trained or weight_files.buffer_checksum(self.task) != self._first_task_buffers
        return files if has_changed else files[:1]

    def save_weights(self, folder: TrialFolder, best: bool = False) -> None:
        with self._scored_weights():
            for module, file in zip((self.model, self.task), self.weight_files(folder, best), strict=False):
                weight_files.save(module, file)
            fine_tuned_files.save(self.model, self._spec, folder, best)

    def stash_weights(self, file: Path) -> None:
        with self._scored_weights():
            weight_files.stash([self.model, self.task], file, may_thaw=bool(self._spec.hooks))

    def unstash_weights(self, file: Path) -> bool:
        with self._scored_weights():
            return weight_files.unstash([self.model, self.task], file, self.process_group)
