"""Steps are queued, so the host prepares the next batch while MLX computes."""

import importlib.metadata
import time
from collections.abc import Hashable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import mlx.core as mx
import torch
from torch import Tensor, nn

from runner.backends.base import Backend, Heartbeat, State, chosen_threads
from runner.backends.mlx import mlx_lm_adapter
from runner.backends.mlx.arrays import Weights, to_mlx, to_torch
from runner.backends.mlx.building import (
    batch_of_each_shape,
    build_network,
    build_step,
    choose_blocks,
    layout_for,
    load_data,
    prepare,
)
from runner.backends.mlx.device import Memory, select
from runner.backends.mlx.evaluation import Scored
from runner.backends.mlx.limits import SPEEDUPS, refuse_unsupported
from runner.backends.mlx.next_tokens import NextTokenNetwork
from runner.backends.torch import fine_tuned_files, weight_files
from runner.backends.torch.evaluation import Evaluator, eval_mode
from runner.backends.torch.generations import Generations
from runner.data.loaders.loaders import Loader
from runner.data.loaders.sampler import Sizes
from runner.devices import Device, process_memory
from runner.devices.base import Batch
from runner.devices.cpu import Cpu
from runner.devices.torch_private import tree_map
from runner.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from runner.errors import warn
from runner.models import base_weights
from runner.optim.optimizers import highest_rate, load_optimizer_state, set_rate
from runner.optim.schedulers import build_schedule
from runner.records.diagnostics import Diagnostics
from runner.records.outputs import TrialFolder
from runner.records.result import Result
from runner.spec import Spec
from runner.tasks import Score
from runner.tasks.scoring import Scoring, import_metrics


class MlxBackend(Backend):
    framework = "mlx"

    # A torch module. Its trained weights are brought up to date only to be saved.
    model: nn.Module
    optimizer: torch.optim.Optimizer

    def __init__(
        self,
        spec: Spec,
        device: Device,
        process_group: ProcessGroup = SINGLE_PROCESS,
        heartbeat: Heartbeat = lambda: None,
    ) -> None:
        refuse_unsupported(spec)
        super().__init__(spec, device, process_group, heartbeat)
        select(device)
        if threads := chosen_threads(None, spec.parallel):
            torch.set_num_threads(threads)
        # torch prepares the batches and scores the predictions, on the CPU.
        host = Cpu(device.spec.model_copy(update={"memory_limit": None}), 0)
        self._spec = spec
        self.task_choice, self.data, self.flags = load_data(spec, host)
        data, sampler = self.data, self.data.train.sampler

        import_metrics(spec, self.task_choice.kind)
        device.start_peak()
        self._memory = Memory(device)
        network = build_network(spec, self.task_choice, data, host)
        step = self.step = build_step(spec, network, data, host, self.flags)
        self._blocks = choose_blocks(spec, network)
        self.model, self.task, self.optimizer = network.model, network.task, step.optimizer
        for name, parameter in self.model.named_parameters():
            if name in step.others and parameter.ndim != 4:  # So that a frozen model is held only once.
                parameter.data = to_torch(step.others[name])
        self.total_steps = spec.total_steps(sampler.steps)
        self.scoring = Scoring(spec, self.task)
        self.schedule = build_schedule(
            spec, self.optimizer, self.total_steps, sampler.steps, self.scoring.monitor.higher_is_better
        )
        scored = self._scored = Scored(step, host, layout_for(data))
        self._evaluators = {
            part: Evaluator(scored, part, process_group, self.scoring)
            for part in (data.val, data.test)
            if part
        }
        self._generations: Generations | None = None
        self._foreseen = batch_of_each_shape(data, self.task, self.total_steps)
        self._untimed_steps = spec.untimed_steps + data.train.prefetched // sampler.accumulation
        self._seen: set[Hashable] = set()
        self._measures_norm = True
        self._marked: list[mx.array] = []
        self._first_gradient_norm: float | None = None
        self._compile_seconds: float | None = None

    def is_warm(self, sizes: Sizes) -> bool:
        return self._untimed_steps <= 0 and (sizes, self._measures_norm) in self._seen

    def train(self, sizes: Sizes, batches: Iterator[Batch], lr: float) -> None:
        set_rate(self.optimizer, lr)
        prepared = [prepare(batch, self.data, self.task) for batch in islice(batches, len(sizes))]
        started, translations = time.perf_counter(), self.step.network.translations
        with self._memory.limited():
            while self._foreseen:
                self.step.trace(self._foreseen.pop(), accumulates=self._spec.accumulation > 1)
            self.step(prepared, self._measures_norm)
            if not (self._seen and self.flags["deferred_loss"]):
                self.step.wait()
        if self.is_warm(sizes) and self.step.network.translations > translations:
            warn("Batches of new shapes were translated in timed steps, so the speed is too low.")
        if not self._seen and self.flags["compile"]:
            self._compile_seconds = time.perf_counter() - started
        if self._first_gradient_norm is None and self.step.gradient_norm is not None:
            self._first_gradient_norm = float(self.step.gradient_norm)
        self._seen.add((sizes, self._measures_norm))
        self._untimed_steps -= 1

    def highest_rate(self, lr: float) -> float:
        return highest_rate(self.optimizer, lr)

    def measure_gradient_norm(self, is_wanted: bool) -> None:
        self._measures_norm = is_wanted or self.step.clip is not None

    def gradient_norm(self) -> mx.array | None:
        return self.step.gradient_norm

    def mark_loss(self) -> None:
        self._marked.append(self.step.loss_sum)
        self.step.loss_sum = mx.array(0.0)

    def read_losses(self) -> list[float]:
        marked, self._marked = self._marked, []
        return list(map(float, marked))

    def synchronize(self) -> None:
        with self._memory.limited():
            self.step.wait()

    def evaluate(self, loader: Loader) -> Score:
        evaluator = self._evaluators[loader]
        evaluator.reset()
        with eval_mode(self.model, self.task):
            for batch in loader.batches(0):
                with self._memory.limited():
                    evaluator([batch])
                self.heartbeat()
        return evaluator.score()

    def score_untrained(self, spec: Spec, last: Score) -> None:
        self.task.untrained = self._scored.untrained(self.data.val, last.loss, self.heartbeat)
        if self.data.examples.sample and spec.model.hf:
            self._generations = Generations(
                self.data.examples, spec.model.hf, self._scored.device, self.model
            )

    def diagnose(self) -> Diagnostics | None:
        if self._generations:
            self._write_back()
            return self._generations.diagnose(self.model)
        return self.task.diagnose(self._evaluators[self.data.val].observed, self.data.examples)

    def report(self, result: Result) -> None:
        applied, metrics, flags = result.applied, result.metrics, self.flags
        version = result.environment.versions["mlx"] = importlib.metadata.version("mlx")
        applied.parameters = sum(parameter.numel() for parameter in self.model.parameters())
        applied.trained_parameters = sum(p.numel() for p in self.model.parameters() if p.requires_grad)
        if dtype := self._evaluators[self.data.val].output_dtype:
            applied.output_dtype = str(dtype).removeprefix("torch.")
        applied.loss_scaling, applied.rss_limit_bytes = self.step.scales_loss, self.device.rss_limit
        applied.speedups = {name: flags[name] for name in SPEEDUPS}
        applied.speedups_left_out = {name: why for name, why in flags.left_out.items() if name in SPEEDUPS}
        applied.recomputed_blocks = self._blocks
        result.applied = applied.model_copy(update={"framework": f"MLX {version}"})
        metrics.compile_seconds, metrics.first_gradient_norm = (
            self._compile_seconds,
            self._first_gradient_norm,
        )
        metrics.peak_memory_bytes, result.memory_method = self._memory.peak(), "mx.get_peak_memory"
        metrics.peak_rss_bytes = process_memory.peak_rss()

    def memory(self) -> dict[str, float | None]:
        held = {"peak_bytes": self._memory.peak(), "allocated_bytes": self._memory.now()}
        return {**held, "rss_bytes": process_memory.rss()}

    def check_memory_limit(self) -> None:
        self._memory.check()
        self.device.check_limit()

    def state_dict(self) -> State:
        step = self.step
        arrays = {"learned": step.learned, "buffers": self._buffers(), "loss_sum": step.loss_sum}
        arrays["averages"] = step.averages
        return {
            "arrays": tree_map(_copy_to_torch, arrays),
            "base": base_weights.probes_of(self.model),
            "optimizer": self.optimizer.state_dict(),
            "micro_batches_done": step.micro_batches_done,
            "first_gradient_norm": self._first_gradient_norm,
        }

    def load_state_dict(self, state: State) -> bool:
        step, arrays = self.step, state.get("arrays")
        if arrays is None or not self._fits(arrays["learned"]["weights"] | arrays["buffers"]):
            return False
        if base_weights.first_difference(self.model, state["base"]):
            return False
        arrays = tree_map(to_mlx, arrays)
        step.learned, step.loss_sum = arrays["learned"], arrays["loss_sum"]
        step.others |= arrays["buffers"]
        step.averages = arrays.get("averages", {}) if self._spec.ema else {}
        step.micro_batches_done, self._first_gradient_norm = (
            state["micro_batches_done"],
            state["first_gradient_norm"],
        )
        load_optimizer_state(self.optimizer, state["optimizer"])
        mx.reset_peak_memory()
        return True

    def stateful_parts(self) -> dict[str, Any]:
        return {"schedule": self.schedule}

    def weight_files(self, folder: TrialFolder, best: bool = False) -> list[Path]:
        return [folder.best_file if best else folder.checkpoint_file]

    def save_weights(self, folder: TrialFolder, best: bool = False) -> None:
        self._write_back()
        weight_files.save(self.model, self.weight_files(folder, best)[0])
        fine_tuned_files.save(self.model, self._spec, folder, best)
        has_new_adapter = self._spec.adapter.is_lora and (self._spec.patience or not best)
        if has_new_adapter and isinstance(self.step.network, NextTokenNetwork):
            mlx_lm_adapter.save(self.model, folder.adapter_dir)

    def stash_weights(self, file: Path) -> None:
        with file.open("wb") as opened:
            torch.save(tree_map(to_torch, self._changing()), opened)

    def unstash_weights(self, file: Path) -> bool:
        stashed = torch.load(file, weights_only=True, mmap=True)
        if fits := self._fits(stashed):
            holders = self.step.averages, self.step.learned["weights"], self.step.others
            for name, tensor in stashed.items():
                next(weights for weights in holders if name in weights)[name] = to_mlx(tensor)
        return fits

    @torch.no_grad()
    def _write_back(self) -> None:
        """Give the torch module the weights as they are now."""
        tensors = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        for name, array in self._changing().items():
            tensors[name].copy_(to_torch(array))

    def close(self) -> None:
        self._memory.close()

    def _buffers(self) -> Weights:
        return {name: self.step.others[name] for name, _ in self.model.named_buffers()}

    def _changing(self) -> Weights:
        return self.step.learned["weights"] | self._buffers() | self.step.averages

    def _fits(self, tensors: dict[str, Tensor]) -> bool:
        own = {name: to_torch(array).shape for name, array in self._changing().items()}
        return own == {name: tensor.shape for name, tensor in tensors.items()}


def _copy_to_torch(array: mx.array) -> Tensor:
    return to_torch(array).clone()
