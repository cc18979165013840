"""How far a model's outputs lie from those of plain fp32, on the same device and samples."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from runner.backends.torch.forward import Forward
from runner.backends.torch.model_state import Snapshot
from runner.devices import Device
from runner.devices.torch_private import tree_leaves
from runner.errors import warn
from runner.records.result import Metrics

# Outputs are kept on the CPU. Further batches are left out once they hold this many numbers.
_MAX_KEPT_NUMBERS = 2**25

# A batch's outputs that are floats, and the answers that they stand for, if those are classes or labels.
Outcome = tuple[list[Tensor], Tensor | None]


def measure_deviation(
    forward: Forward,
    batches: Callable[[], Iterable[Any]],
    fp32_device: Callable[[], Device],
    metrics: Metrics,
) -> None:
    """It leaves `forward` computing in fp32. `batches` gives the same inputs each time."""
    # A model may draw at random, or keep a state, even in eval mode.
    generators, before = forward.device.rng_state(), Snapshot(nn.ModuleList([forward.model, forward.task]))
    found: list[Outcome] = []
    for outcome in _outcomes(forward, batches()):
        found.append(outcome)
        if sum(output.numel() for outputs, _ in found for output in outputs) >= _MAX_KEPT_NUMBERS:
            break
    before.restore()
    forward.become_reference(fp32_device())
    forward.device.set_rng_state(generators)
    _compare(zip(found, islice(_outcomes(forward, batches()), len(found)), strict=True), metrics)


def _outcomes(forward: Forward, batches: Iterable[Any]) -> Iterator[Outcome]:
    for inputs in batches:
        outputs = forward.outputs(forward.laid_out(inputs))
        floats = [x for x in tree_leaves(outputs) if isinstance(x, Tensor) and x.is_floating_point()]
        answers = forward.task.predict(outputs)
        is_discrete = isinstance(answers, Tensor) and not answers.is_floating_point()
        yield [x.to("cpu", copy=True) for x in floats], answers.cpu() if is_discrete else None


def _compare(pairs: Iterable[tuple[Outcome, Outcome]], metrics: Metrics) -> None:
    errors, sizes, largest, agreements = [], [], [], []
    for (outputs, answers), (references, reference_answers) in pairs:
        if [x.shape for x in outputs] != [x.shape for x in references]:
            warn("The outputs differ in shape from fp32's, so their distance was not measured.")
            return
        for output, reference in zip(outputs, references, strict=True):
            counts = reference.isfinite()  # A model may mask logits with -inf.
            if counts.any():
                expected = reference[counts].double()
                error = output[counts].double() - expected
                errors.append(float(error.square().sum()))
                sizes.append(float(expected.square().sum()))
                largest.append(float(error.abs().max()))
        if answers is not None and reference_answers is not None:
            agreements.append((answers == reference_answers).flatten())
    if agreements:
        metrics.same_predictions = float(torch.cat(agreements).double().mean())
    if not math.isfinite(sum(errors)):
        warn("Some outputs are infinite or NaN where fp32's are not. Use precision=bf16 or fp32.")
    elif sum(sizes):
        metrics.relative_error, metrics.max_absolute_error = math.sqrt(sum(errors) / sum(sizes)), max(largest)
