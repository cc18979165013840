"""`python -m benchmarks.mlx_translation`: runner's translated step beside a hand-written MLX one.

Both start from the same weights, are compiled, and take turns on the same batch, on MLX's default device.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import mlx.core as mx
import torch
from mlx import nn, optimizers
from mlx.utils import tree_flatten

from benchmarks import mlx_models
from benchmarks.tables import print_table
from runner.backends.mlx.arrays import to_mlx
from runner.backends.mlx.network import Network
from runner.backends.mlx.optimizers import RULES
from runner.backends.mlx.step import Step
from runner.models.cifar_resnet import cifar_resnet
from runner.models.gpt import GPT
from runner.tasks.classification import Classification

Batch = tuple[torch.Tensor, torch.Tensor]
# Takes a step, waits for it, and returns its loss.
Stepper = Callable[[], float]

_CLASSES, _LR = 65, 1e-3
_GPT = {"context": 64, "layers": 4, "heads": 4, "width": 128}


def translated(model: torch.nn.Module, batch: Batch) -> Stepper:
    task = Classification(torch.nn.CrossEntropyLoss(), list(map(str, range(_CLASSES))))
    network, optimizer = Network(model, task, torch.float32), torch.optim.AdamW(model.parameters(), _LR)
    rule = RULES["torch.optim.AdamW"]
    step = Step(network, optimizer, rule, network.rehearse(*batch), seed=0, clip=None, compiles=True)

    def take() -> float:
        step.loss_sum = mx.array(0.0)
        step([batch], measures_norm=False)
        step.wait()
        return float(step.loss_sum) / len(batch[0])

    return take


def hand_written(model: nn.Module, twin: torch.nn.Module, batch: Batch) -> Stepper:
    """The loop of MLX's own documentation. Its batch is in MLX already."""
    weights = twin.state_dict()
    names = (name for name, _ in tree_flatten(model.parameters()))
    model.load_weights([(name, to_mlx(weights[name.replace("layers.", "")])) for name in names])
    optimizer, (inputs, targets) = optimizers.AdamW(_LR, bias_correction=True), map(to_mlx, batch)
    optimizer.init(model.trainable_parameters())
    state = [model.state, optimizer.state]

    def loss_of(inputs: mx.array, targets: mx.array) -> mx.array:
        return nn.losses.cross_entropy(model(inputs), targets, reduction="mean")

    @partial(mx.compile, inputs=state, outputs=state)
    def step(inputs: mx.array, targets: mx.array) -> mx.array:
        loss, gradients = nn.value_and_grad(model, loss_of)(inputs, targets)
        optimizer.update(model, gradients)
        return loss

    def take() -> float:
        loss = step(inputs, targets)
        mx.eval(loss, state)
        return float(loss)

    return take


def compare(name: str, ours: Stepper, theirs: Stepper, rounds: int) -> dict[str, str]:
    for _ in range(2):  # These compile.
        if abs(ours() / theirs() - 1) > 1e-3:
            raise SystemExit(f"The two {name}s have different losses, so they are not the same model.")
    seconds, peaks = {ours: [], theirs: []}, {ours: [], theirs: []}
    for number in range(rounds):
        for take in (ours, theirs) if number % 2 else (theirs, ours):
            before, started = mx.get_active_memory(), time.perf_counter()
            mx.reset_peak_memory()
            take()
            seconds[take].append(time.perf_counter() - started)
            peaks[take].append(mx.get_peak_memory() - before)
    ratios = [own / other for own, other in zip(seconds[ours], seconds[theirs], strict=True)]
    low, middle, high = statistics.quantiles(ratios, n=4)
    return {
        "model": name,
        "hand-written, ms": f"{1000 * statistics.median(seconds[theirs]):,.1f}",
        "translated, ms": f"{1000 * statistics.median(seconds[ours]):,.1f}",
        "ratio of times (quartiles)": f"{middle:.2f} ({low:.2f} to {high:.2f})",
        "ratio of peaks": f"{max(peaks[ours]) / max(peaks[theirs]):.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.mlx_translation", description=__doc__)
    parser.add_argument("--batch", type=int, default=128 if mx.default_device() == mx.gpu else 8)
    parser.add_argument("--rounds", type=int, default=20)
    flags = parser.parse_args()
    torch.manual_seed(0)
    images = torch.randn(flags.batch, 32, 32, 3).movedim(-1, 1), torch.randint(_CLASSES, [flags.batch])
    text = tuple(torch.randint(_CLASSES, [2, flags.batch, _GPT["context"]]))
    works = {
        "ResNet-20": (cifar_resnet(3, _CLASSES, 20), mlx_models.resnet(_CLASSES, 20), images),
        "GPT": (GPT(_CLASSES, **_GPT, dropout=0, bias=True), mlx_models.GPT(_CLASSES, **_GPT), text),
    }
    rows = [
        compare(name, translated(model, batch), hand_written(twin, model, batch), flags.rounds)
        for name, (model, twin, batch) in works.items()
    ]
    print_table(f"One step at batch {flags.batch}, MLX {mx.__version__} on {mx.default_device()}", rows)


if __name__ == "__main__":
    main()
