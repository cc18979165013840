"""The training loops that runner is compared with. Each returns its steady-state samples per second.

They share the small models' definitions with runner, and time themselves.
"""

import logging
import os
import platform
import time
import warnings
from collections.abc import Callable
from typing import Any

import lightning
import numpy as np
import torch
import torchvision
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, TensorDataset
from torchvision import transforms

from benchmarks.recorder import Recorder
from benchmarks.workloads import CLASSES, COLUMNS, Workload
from runner.devices.process_memory import keep_freed_memory
from runner.models import small

SECONDS = 3.0


class Timer:
    """Call after each step. It lets the warm-up pass, then times steps between two synchronisations."""

    def __init__(self, work: Workload, warmup_steps: int = 5, sync_every: int | None = None) -> None:
        self.speed = 0.0
        self._work, self._steps, self._sync_every = work, -warmup_steps, sync_every

    def is_done(self) -> bool:
        self._steps += 1
        if self._steps == 0:
            self._started = self._now()
        if self._sync_every and self._steps % self._sync_every == 0:
            self._now()  # Synchronise, or the host could queue far more than SECONDS of work.
        if self._steps < 10 or time.perf_counter() - self._started < SECONDS:
            return False
        self.speed = self._steps * self._work.batch / (self._now() - self._started)
        return True

    def _now(self) -> float:
        getattr(torch, self._work.device).synchronize()
        return time.perf_counter()


class RandomImages(Dataset[tuple[Tensor, int]]):
    """Serves samples as torchvision's CIFAR10 does: from an array, through PIL and the transforms."""

    def __init__(self, work: Workload) -> None:
        random = np.random.default_rng(0)
        self.pixels = random.integers(0, 256, (work.samples, work.size, work.size, 3), dtype=np.uint8)
        self.labels = random.integers(0, CLASSES, work.samples).tolist()
        augment = [transforms.RandomCrop(work.size, 4), transforms.RandomHorizontalFlip()] * work.augment
        self.transform = transforms.Compose(
            [*augment, transforms.ToTensor(), transforms.Normalize(0.5, 0.25)]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def samples(work: Workload) -> Dataset[Any]:
    if work.table:
        return TensorDataset(torch.randn(work.samples, COLUMNS), torch.randint(CLASSES, (work.samples,)))
    return RandomImages(work)


def build(work: Workload) -> nn.Module:
    torch.manual_seed(0)
    if work.table:
        return small.mlp(COLUMNS, CLASSES, hidden=(128, 64), activation="gelu")
    if work.model == "mlp":
        return small.mlp(3 * work.size**2, CLASSES)
    if work.model == "simplecnn":
        return small.simplecnn(3, CLASSES, work.size)
    return torchvision.models.get_model(work.model, num_classes=CLASSES)


def autocast(work: Workload) -> torch.autocast:
    return torch.autocast(work.device, torch.bfloat16, enabled=work.precision == "bf16")


def textbook(work: Workload) -> float:
    model = build(work).to(work.device)
    optimizer = torch.optim.Adam(model.parameters())
    loader, timer = DataLoader(samples(work), work.batch, shuffle=True), Timer(work)
    while True:
        for inputs, targets in loader:
            inputs, targets = inputs.to(work.device), targets.to(work.device)
            optimizer.zero_grad()
            with autocast(work):
                loss = functional.cross_entropy(model(inputs), targets)
            loss.backward()
            optimizer.step()
            loss.item()
            if timer.is_done():
                return timer.speed


def with_lightning(work: Workload) -> float:
    workers = min(8, os.cpu_count() or 1)
    # Rows are so cheap to fetch that workers may cost more than they save.
    return max(_lightning_speed(work, count) for count in ((0, workers) if work.table else (workers,)))


def _lightning_speed(work: Workload, workers: int) -> float:
    # Warm-up also covers the batches that the workers prefetched during the slow first step.
    timer = Timer(work, warmup_steps=5 + 2 * workers)

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = build(work)

        def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
            return functional.cross_entropy(self.model(batch[0]), batch[1])

        def on_train_batch_end(self, *_: Any) -> None:
            self.trainer.should_stop = timer.is_done()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters(), fused=True)

    logging.disable(logging.WARNING)
    loader = DataLoader(
        samples(work),
        work.batch,
        shuffle=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=work.device == "cuda",
    )
    lightning.Trainer(
        accelerator=work.device,
        devices=1,
        precision="bf16-mixed" if work.precision == "bf16" else "32-true",
        benchmark=True,
        max_epochs=-1,
        barebones=True,  # Turns off the logger, checkpoints, progress bar and summary.
    ).fit(Module(), loader)
    return timer.speed


def bare_step(work: Workload, layout: torch.memory_format, compiled: bool) -> Callable[[], None]:
    """One step on a batch that is already on the device."""
    torch.backends.cudnn.benchmark = True
    model = build(work).to(work.device, memory_format=layout)
    optimizer = torch.optim.Adam(model.parameters(), fused=True, capturable=work.device == "cuda")
    shape = (COLUMNS,) if work.table else (3, work.size, work.size)
    inputs = torch.randn(work.batch, *shape, device=work.device).to(memory_format=layout)
    targets = torch.randint(CLASSES, (work.batch,), device=work.device)

    def forward() -> Tensor:
        with autocast(work):
            return functional.cross_entropy(model(inputs), targets)

    loss = torch.compile(forward) if compiled else forward

    def step() -> None:
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def repeat(work: Workload, step: Callable[[], None]) -> float:
    timer = Timer(work, sync_every=500 if work.size == 32 else 20)
    while True:
        step()
        if timer.is_done():
            return timer.speed


def limit_step(work: Workload) -> Callable[[], None]:
    """The bare step in the fastest memory format for the model. On CUDA it is replayed as one graph."""
    if work.device == "cpu":  # Use runner's CPU speed-ups too, or runner would beat the limit.
        torch.set_flush_denormal(True)
        if platform.libc_ver()[0] == "glibc":
            keep_freed_memory()
    layout = torch.contiguous_format if work.model == "mlp" or work.device == "mps" else torch.channels_last
    step = bare_step(work, layout, work.compile)
    if work.device != "cuda":
        return step
    torch.cuda.synchronize()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()

    # The default argument keeps `step` alive, because the graph uses the memory of its tensors.
    def replay(_step: object = step) -> None:
        graph.replay()

    return replay


def limit(work: Workload) -> float:
    return repeat(work, limit_step(work))


def record_limit(work: Workload, file: str, skip: int, steps: int) -> None:
    step, recorder = limit_step(work), Recorder(work.device, file, skip, steps)
    for _ in range(skip + steps):
        step()
        recorder.step()


def eager(work: Workload) -> float:
    """The bare step in channels_last, neither compiled nor replayed."""
    return repeat(work, bare_step(work, torch.channels_last, compiled=False))


def measure(rival: str, work: Workload) -> float:
    warnings.simplefilter("ignore")
    return {"textbook": textbook, "lightning": with_lightning, "limit": limit, "eager": eager}[rival](work)


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
