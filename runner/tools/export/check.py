"""Trains a program for a few steps in ExecuTorch's runtime, and compares each step with PyTorch.

PyTorch starts each step from the runtime's weights, so that rounding does not build up and hide a fault.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from runner.errors import RequestError
from runner.records.export import Agreement, Sgd
from runner.tools.export.draws import Draws
from runner.tools.export.objective import Objective, Pass, Tensors, stored_name
from runner.tools.export.program import Program, Session
from runner.tools.export.tracing import Layout

STEPS = 3
TOLERANCE, _MAX_TOLERANCE = 1e-3, 0.25
# A gradient that cancels, like a bias's before BatchNorm, is only noise. So errors are measured against at
# least this share of the norm of all gradients.
_MIN_NORM_SHARE = 1e-3
# Rounding decides on which side of a ReLU or a maximum some values fall. Perturbing the weights by this
# share shows how large an error that explains.
_PERTURBATION = 2e-5
_PERTURBATION_SEEDS, _MARGIN = 2, 3


class MismatchError(Exception):
    """The runtime and PyTorch disagree."""


def check(
    program: Program,
    layout: Layout,
    objective: Objective,
    batches: Sequence[tuple[Tensor, Tensor]],
    sgd: Sgd,
) -> Agreement:
    """Raises `MismatchError` where the two disagree. The objective's weights are trained along the way."""
    session, state = Session(program, sgd), objective.state()
    agreement = Agreement(gradients=len(layout.gradients))
    optimizer = torch.optim.SGD([state[name] for name in layout.gradients], **sgd.model_dump())
    for number, batch in enumerate(batches, start=1):
        (loss, predictions, *rest), by_name = session.run(*batch)
        gradients = {name: by_name[stored_name(name)] for name in layout.gradients}
        found = Pass(loss, predictions, dict(zip(layout.buffers, rest, strict=False)), gradients)
        reference = _Reference(objective, state, batch, rest[len(layout.buffers) :], number)
        agreement.gradient_error = max(agreement.gradient_error, reference.compare(found))
        agreement.losses.append(loss.item())
        agreement.torch_losses.append(reference.expected.loss.item())

        for name, gradient in gradients.items():
            state[name].grad = gradient.clone()
        optimizer.step()
        weights = session.update()
        with torch.no_grad():
            for name in layout.gradients:
                if not torch.allclose(weights[stored_name(name)], state[name], rtol=1e-4, atol=1e-6):
                    raise MismatchError(f"After step {number}, {stored_name(name)} is not what SGD makes it.")
                state[name].copy_(weights[stored_name(name)])
            for name, buffer in found.buffers.items():
                state[name].copy_(buffer)
    return agreement


class _Reference:
    """PyTorch's forward and backward pass for one step, with the random numbers that the runtime drew."""

    def __init__(
        self,
        objective: Objective,
        state: Tensors,
        batch: tuple[Tensor, Tensor],
        draws: list[Tensor],
        number: int,
    ) -> None:
        self._objective, self._state, self._batch, self._draws = objective, state, batch, draws
        self._number = number
        self.expected = self._run(state)
        if not all(
            tensor.isfinite().all() for tensor in (self.expected.loss, *self.expected.gradients.values())
        ):
            raise RequestError(
                f"Step {number} is not finite even in PyTorch. Use optimizer=sgd with a lower lr."
            )

    def compare(self, found: Pass) -> float:
        """Return the largest error of a gradient. Raise if anything is off by more than rounding explains."""
        errors = self._errors(found)
        allowed = dict.fromkeys(errors, TOLERANCE)
        perturbed = self._perturbed_passes()
        while wrong := [what for what, error in errors.items() if not error <= allowed[what]]:
            if (other := next(perturbed, None)) is None:
                raise MismatchError(
                    f"In step {self._number}, {wrong[0]} is off by {errors[wrong[0]]:.2g}, "
                    f"where {allowed[wrong[0]]:.2g} is allowed."
                )
            for what, moved in self._errors(other).items():
                allowed[what] = min(max(allowed[what], _MARGIN * moved), _MAX_TOLERANCE)
        return max(error for what, error in errors.items() if what.startswith("the gradient"))

    def _errors(self, found: Pass) -> dict[str, float]:
        """Relative errors in the order of computation, so the first large one is nearest to the cause."""
        expected = self.expected
        errors = {"the loss": _error(found.loss, expected.loss, 0.01)}
        for name, buffer in found.buffers.items():
            # A running mean can be almost 0, but its error matters only beside activations of about 1.
            errors[stored_name(name)] = _error(buffer, expected.buffers[name], 0.1 * buffer.numel() ** 0.5)
        min_norm = _MIN_NORM_SHARE * max(
            float(torch.nn.utils.get_total_norm(expected.gradients.values())), 0.01
        )
        for name, gradient in reversed(expected.gradients.items()):
            in_runtime = found.gradients.get(name, torch.zeros_like(gradient))
            errors[f"the gradient of {stored_name(name)}"] = _error(in_runtime, gradient, min_norm)
        return errors

    def _perturbed_passes(self) -> Iterator[Pass]:
        """Passes with perturbed weights. Both signs are tried, so a value near a threshold crosses it."""
        if max(self._errors(self._run(self._state)).values()) > TOLERANCE / _MARGIN:
            return  # The model is not repeatable in PyTorch, so its variation is not from rounding.
        for seed in range(_PERTURBATION_SEEDS):
            for sign in (1, -1):
                generator, state = torch.Generator().manual_seed(seed), dict(self._state)
                for name, weight in self._objective.named_parameters():
                    noise = torch.randn(weight.shape, generator=generator)
                    perturbed = (weight.detach() * (1 + sign * _PERTURBATION * noise)).to(weight.dtype)
                    state[name] = perturbed.requires_grad_(weight.requires_grad)
                yield self._run(state)

    def _run(self, state: Tensors) -> Pass:
        with Draws(self._draws):
            return self._objective.run(state, *self._batch)


def _error(found: Tensor, expected: Tensor, min_norm: float) -> float:
    distance = (found.double() - expected.double()).norm()
    return float(distance) / max(float(expected.double().norm()), min_norm)
