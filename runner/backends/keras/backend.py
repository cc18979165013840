"""Steps are queued, as they are on a GPU. Synchronising sends them to the worker and waits for them."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runner.backends.base import Backend, Heartbeat, State, chosen_threads
from runner.backends.keras import translation
from runner.backends.keras.limits import refuse_unsupported
from runner.backends.keras.link import Link, WorkerError, how_to_install
from runner.backends.keras.transfer import RowLoader, transfer_data
from runner.backends.loss_sum import LossSum
from runner.data.loaders.loaders import Loader
from runner.data.loaders.sampler import Sizes
from runner.devices import Device
from runner.devices.base import Batch
from runner.devices.cpu import Cpu
from runner.devices.speedups import SpeedupFlags
from runner.distributed.process_group import SINGLE_PROCESS, ProcessGroup
from runner.errors import UnsupportedError, warn
from runner.optim.decay import with_decay_for
from runner.optim.optimizers import build_optimizer, load_optimizer_state, set_rate
from runner.optim.schedulers import build_schedule
from runner.records.outputs import TrialFolder
from runner.records.result import Result
from runner.spec import Spec
from runner.tasks import Score
from runner.tasks.building import build_task, named_task
from runner.tasks.scoring import Scoring

WEIGHTS_FILE = "checkpoint.weights.h5"
BEST_WEIGHTS_FILE = "best.weights.h5"
POLICIES = {"fp32": "float32", "bf16": "mixed_bfloat16", "fp16": "mixed_float16"}
_BATCHES_PER_HEARTBEAT = 100


@dataclass
class _QueuedStep:
    lr: float
    micro_batches: list[Tensor]
    is_marked: bool = False


class KerasBackend(Backend):
    framework = "keras"

    def __init__(
        self,
        spec: Spec,
        device: Device,
        process_group: ProcessGroup = SINGLE_PROCESS,
        heartbeat: Heartbeat = lambda: None,
    ) -> None:
        refuse_unsupported(spec)
        super().__init__(spec, device, process_group, heartbeat)
        named_task(
            spec
        )  # It refuses a task that Keras cannot train, before the worker takes seconds to start.
        translation.refuse_other_models(spec.model)
        defers_loss = spec.speedups.deferred_loss
        self._defers_loss = spec.engine == "fast" if defers_loss is None else defers_loss
        self._applied: dict[str, Any] = {
            "speedups": {"compile": spec.compile, "deferred_loss": self._defers_loss}
        }
        self._untimed_steps, self._seen = spec.untimed_steps, set[Sizes]()
        self._queue: list[_QueuedStep] = []
        self._loss_sum = LossSum(torch.zeros(()))
        self._first_options: list[Any] | None = None
        with ExitStack() as on_failure:
            self._start_worker(spec, on_failure)
            self._build(spec)
            on_failure.pop_all()

    def _start_worker(self, spec: Spec, cleanup: ExitStack) -> None:
        """On the device that a PyTorch trial would use, so that `auto` means the same in both."""
        device, library = self.device, spec.keras.backend
        assert library is not None
        index = device.torch.index or 0
        try:
            self._link = cleanup.enter_context(closing(Link(spec.keras, library, device.kind)))
            found = self._link.ask("survey")
        except WorkerError as error:
            raise UnsupportedError(f"{error} {how_to_install(library)}") from error
        if device.kind != "cpu" and index >= len(found["gpus"]):
            raise UnsupportedError(
                f"This machine has {device.kind}, but {library} in {spec.keras.interpreter} does not see it. "
                f"{how_to_install(library)} Or use device=cpu."
            )
        options = {"compile": spec.compile, "threads": chosen_threads(spec.threads, spec.parallel)}
        policy = POLICIES[device.spec.precision]
        self._link.ask("start", device=device.kind, index=index, policy=policy, tf32=device.tf32, **options)

        versions = self._versions = found["versions"]
        self._applied["framework"] = f"Keras {versions['keras']} on {library} {versions[library]}"
        if library == "torch":
            warn("This is Keras on its torch back end. It says nothing of TensorFlow's speed.")
        elif device.kind == "mps" and not spec.mps.fallback:
            warn("TensorFlow runs any operator that Metal lacks on the CPU, even with mps.fallback=false.")

    def _build(self, spec: Spec) -> None:
        self.task_choice, self.data = transfer_data(spec, self._link, self.heartbeat)
        data = self.data
        torch.set_num_threads(1)  # The cores are the worker's.
        cpu = Cpu(spec, 0)
        self.task = build_task(spec, self.task_choice, data, cpu.torch)

        # torch's schedulers need an optimizer to set the rate on. This one is never stepped.
        flags = SpeedupFlags(spec.model_copy(update={"engine": "plain"}), cpu)
        settings = with_decay_for(spec, data.train.sampler.samples)
        self._rates = build_optimizer(settings, nn.Linear(1, 1, bias=False), self.task, cpu, flags)
        self.total_steps = spec.total_steps(data.train.sampler.steps)
        self.scoring = Scoring(spec, self.task)
        self.schedule = build_schedule(
            spec,
            self._rates,
            self.total_steps,
            data.train.sampler.steps,
            self.scoring.monitor.higher_is_better,
        )

        self._rss_before_model = self._link.rss()
        self._applied |= self._link.ask(
            "build",
            seed=spec.seed,
            model=translation.describe_model(spec.model, spec.seed, data, self.task, cpu),
            classes=len(data.classes),
            clip=spec.clip,
            label_smoothing=spec.loss.arguments.get("label_smoothing", 0.0),
            **translation.describe_optimizer(spec, self._rates),
        )

    def is_warm(self, sizes: Sizes) -> bool:
        return self._untimed_steps <= 0 and sizes in self._seen

    def train(self, sizes: Sizes, batches: Iterator[Batch], lr: float) -> None:
        set_rate(self._rates, lr)
        options = self._rates.param_groups[0]
        others = [options.get(key) for key in ("momentum", "betas", "weight_decay")]
        self._first_options = self._first_options or others
        if others != self._first_options:
            raise UnsupportedError(
                "The scheduler changes more than the rate, which Keras trials cannot follow."
            )
        self._queue.append(
            _QueuedStep(float(options["lr"]), [rows for (rows,) in islice(batches, len(sizes))])
        )
        self._seen.add(sizes)
        self._untimed_steps -= 1

    def mark_loss(self) -> None:
        self._queue[-1].is_marked = True

    def read_losses(self) -> list[float]:
        return self._loss_sum.take_marked().tolist()

    def synchronize(self) -> None:
        queue, self._queue = self._queue, []
        if not queue:
            return
        rows = torch.cat([rows for step in queue for rows in step.micro_batches]).numpy()
        steps = [(step.lr, [len(rows) for rows in step.micro_batches]) for step in queue]
        losses = self._link.ask("train", rows=rows, steps=steps, reads_each=not self._defers_loss)
        for step, (_, sizes), loss in zip(queue, steps, losses, strict=True):
            self._loss_sum.total += loss * sum(sizes)
            if step.is_marked:
                self._loss_sum.mark()

    def evaluate(self, loader: Loader) -> Score:
        assert isinstance(loader, RowLoader)
        samples, batch, parts = loader.sampler.samples, loader.sampler.batch, []
        self.scoring.reset()
        for start in range(0, samples, length := batch * _BATCHES_PER_HEARTBEAT):
            rows = {"part": loader.part, "start": start, "stop": start + length}
            part = self._link.ask("score", **rows, batch=batch, with_logits=self.scoring.has_metrics)
            if self.scoring.has_metrics:
                self.scoring.update(torch.tensor(part.pop("logits")), torch.tensor(part["labels"]).long())
            parts.append(part)
            self.heartbeat()
        observed = {
            name: torch.cat([torch.from_numpy(part[key]).long() for part in parts])
            for name, key in (("label", "labels"), ("prediction", "answers"))
        }
        loss = sum(part["loss_sum"] for part in parts) / samples
        return self.scoring.complete(self.task.summarize(loss, samples, observed))

    def report(self, result: Result) -> None:
        environment, metrics = result.environment, result.metrics
        environment.versions = {"runner": environment.versions["runner"], **self._versions}
        scaling = {"loss_scaling": self.device.dtype == torch.float16}
        result.applied = result.applied.model_copy(update=self._applied | scaling)
        peaks = self._link.ask("peaks")
        metrics.peak_rss_bytes = peaks["rss"]
        if self.device.kind == "cpu" and self._rss_before_model:
            metrics.peak_memory_bytes = peaks["rss"] - self._rss_before_model
            result.memory_method = "the Keras worker's peak RSS above its RSS before the model"
        elif peaks["gpu"]:
            metrics.peak_memory_bytes = peaks["gpu"]
            result.memory_method = "the peak of the back end's allocator"

    def memory(self) -> dict[str, float | None]:
        return {"rss_bytes": self._link.rss()}

    def state_dict(self) -> State:
        worker = torch.frombuffer(bytearray(self._link.ask("state")), dtype=torch.uint8)
        return {"worker": worker, "optimizer": self._rates.state_dict()}

    def load_state_dict(self, state: State) -> bool:
        worker = state["worker"] if "worker" in state else state["model"]["_extra_state"][0]  # Format 1.
        self._link.ask("restore", state=worker.numpy().tobytes())
        load_optimizer_state(self._rates, state["optimizer"])
        return True

    def stateful_parts(self) -> dict[str, Any]:
        return {"schedule": self.schedule, "loss_sum": self._loss_sum}

    def weight_files(self, folder: TrialFolder, best: bool = False) -> list[Path]:
        return [folder.path / (BEST_WEIGHTS_FILE if best else WEIGHTS_FILE)]

    def save_weights(self, folder: TrialFolder, best: bool = False) -> None:
        self._link.ask("save", path=str(self.weight_files(folder, best)[0]))

    def stash_weights(self, file: Path) -> None:
        self._link.ask("stash", path=str(file))

    def unstash_weights(self, file: Path) -> bool:
        self._link.ask("unstash", path=str(file))
        return True

    def close(self) -> None:
        self._link.close()
