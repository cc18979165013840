"""One Keras trial from start to end."""

from contextlib import ExitStack, closing
from typing import Any

import torch

from runner import devices
from runner.backends.keras import translation
from runner.backends.keras.limits import refuse_unsupported
from runner.backends.keras.link import Link, WorkerError, how_to_install
from runner.backends.keras.remote import (
    RemoteCurve,
    RemoteDevice,
    RemoteEngine,
    RemoteModel,
    RemoteStep,
)
from runner.backends.keras.transfer import transfer_data
from runner.backends.torch.activations import Activations
from runner.backends.torch.build import Setup, chosen_threads
from runner.backends.torch.losses import build_loss
from runner.backends.torch.optimizers import build_optimizer
from runner.data.loading import Data
from runner.devices.speedups import SpeedupFlags
from runner.errors import UnsupportedError, warn
from runner.optim.schedulers import build_schedule
from runner.records.outputs import TrialFolder, write_record
from runner.records.result import Result
from runner.spec import Spec
from runner.spec.advice import less_memory
from runner.trial import checkpoint, summary
from runner.trial.loop import Loop
from runner.trial.metrics_log import MetricsLog
from runner.trial.stopwatch import Stopwatch
from runner.trial.trial import Trial

WEIGHTS_FILE = "checkpoint.weights.h5"
_POLICIES = {"fp32": "float32", "bf16": "mixed_bfloat16", "fp16": "mixed_float16"}


class KerasTrial(Trial):
    def __init__(self, spec: Spec, folder: TrialFolder) -> None:
        super().__init__(spec, folder)
        self.device = self._remote = RemoteDevice(spec)
        self._cleanup = ExitStack()
        self._applied: dict[str, Any] = {}
        self._rss_before_model = 0

    def run(self) -> Result:
        with self._cleanup:
            result = super().run()
        if result.status == "oom" and result.reason:  # The usual advice names settings that Keras lacks.
            result.reason = result.reason.replace(
                less_memory(self.spec), "Lower batch, and raise accumulation."
            )
            write_record(self.folder.draft_file, result)
        return result

    def _train(self) -> None:
        spec, result, metrics_log = self.spec, self.result, MetricsLog(self.folder.metrics_file)
        refuse_unsupported(spec)
        translation.refuse_other_models(spec)
        link = self._start_worker()
        write_record(self.folder.draft_file, result)

        data = transfer_data(spec, link, metrics_log.alive)
        result.config["dataset"]["size"] = data.facts.get("image_size")
        loop = self._set_up(data, link, metrics_log)
        print(f"Training {spec.model.name} in {self._applied['framework']}, on {result.environment.chip}")
        if (state := checkpoint.read(self.folder.resume_file)) and checkpoint.restore(loop, state):
            self._carry_on(Result.model_validate_json(state["result"]), loop.steps)
        del state
        with self._stopping_on_request():
            loop.run(lambda: self._save_if_due(loop))

        self._measure()
        result.learned = summary.learned(loop)
        result.warnings += summary.doubts(loop)
        link.ask("save", path=str(self.folder.path / WEIGHTS_FILE))
        if loop.score and loop.score.confusion is not None:
            write_record(self.folder.confusion_file, summary.confusion(loop.score.confusion, data.classes))
        print(f"Done: {result.metrics.model_dump_json(exclude_none=True)}")

    def _start_worker(self) -> Link:
        """On the device that a PyTorch trial would use, so that `auto` means the same in both."""
        spec, environment, backend = self.spec, self.result.environment, self.spec.keras.backend
        assert backend is not None
        device = devices.select(spec)
        index = device.torch.index or 0
        try:
            link = self._cleanup.enter_context(closing(Link(spec.keras, backend, device.kind)))
            found = link.ask("survey")
        except WorkerError as error:
            raise UnsupportedError(f"{error} {how_to_install(backend)}") from error
        if device.kind != "cpu" and index >= len(found["gpus"]):
            raise UnsupportedError(
                f"This machine has {device.kind}, but {backend} in {spec.keras.interpreter} does not see it. "
                f"{how_to_install(backend)} Or use device=cpu."
            )
        options = {"compile": spec.compile, "threads": chosen_threads(spec), "tf32": device.tf32}
        link.ask("start", device=device.kind, index=index, policy=_POLICIES[spec.precision], **options)

        device.describe(environment)
        environment.versions = {"runner": environment.versions["runner"], **found["versions"]}
        versions = environment.versions
        self._applied = {"framework": f"Keras {versions['keras']} on {backend} {versions[backend]}"}
        self._applied["tf32"] = device.tf32
        self.result.applied = self.result.applied.model_copy(update=self._applied)
        if backend == "torch":
            warn("This is Keras on its torch back end. It says nothing of TensorFlow's speed.")
        elif device.kind == "mps" and not spec.mps.fallback:
            warn("TensorFlow runs any operator that Metal lacks on the CPU, even with mps.fallback=false.")
        self._remote.link = link
        return link

    def _set_up(self, data: Data, link: Link, metrics_log: MetricsLog) -> Loop:
        spec, device, model = self.spec, self._remote, RemoteModel(link)
        torch.set_num_threads(1)  # The cores are the worker's.
        flags = SpeedupFlags(spec, device)
        flags.on = dict.fromkeys(flags.on, False) | {"deferred_loss": True}
        loss = build_loss(spec.loss, len(data.classes), device, flags)
        optimizer = build_optimizer(spec, model, loss.module, device, flags)
        epoch_steps = data.train.sampler.steps
        total_steps = spec.steps or spec.epochs * epoch_steps
        schedule = build_schedule(spec, optimizer, total_steps, epoch_steps)

        self._rss_before_model = link.rss()
        self._applied |= link.ask(
            "build",
            seed=spec.seed,
            model=translation.describe_model(spec, data),
            classes=len(data.classes),
            clip=spec.clip,
            label_smoothing=spec.loss.arguments.get("label_smoothing", 0.0),
            **translation.describe_optimizer(spec, optimizer),
        )
        speedups = {"compile": spec.compile, "deferred_loss": device.defers_loss}
        self._applied |= {"speedups": speedups, "speedups_left_out": {}, "releases_memory": None}

        step = RemoteStep(model, loss, optimizer, data.train, device, None)
        engine = RemoteEngine(step, flags, spec.untimed_steps)
        engine.classes = len(data.classes)
        setup = Setup(
            device,
            data,
            model,
            engine,
            schedule,
            total_steps,
            Activations(spec, None, None),
            self.process_group,
        )
        self.loop = Loop(spec, setup, metrics_log, Stopwatch(device.synchronize))
        self.loop.curve = RemoteCurve(step, total_steps, spec.log_every)
        return self.loop

    def _measure(self) -> None:
        result = self.result
        if self.loop is None:
            return
        result.applied = summary.applied(self.loop).model_copy(update=self._applied)
        result.metrics = metrics = summary.metrics(self.loop)
        peaks = self._remote.link.ask("peaks")
        metrics.peak_rss_bytes = peaks["rss"]
        if result.environment.device == "cpu":
            metrics.peak_memory_bytes = peaks["rss"] - self._rss_before_model
            result.memory_method = "the Keras worker's peak RSS above its RSS before the model"
        elif peaks["gpu"]:
            metrics.peak_memory_bytes, result.memory_method = (
                peaks["gpu"],
                "the peak of the back end's allocator",
            )
        checkpoint.add_earlier(metrics, self._earlier)
