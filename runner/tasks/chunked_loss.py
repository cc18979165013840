"""A language model's cross-entropy, computed for a few positions at a time.

The logits of a whole batch can be larger than all other activations together. So each chunk's gradient is
worked out straight after its loss, and its logits are dropped.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_MAX_LOGITS = 2**26
_MIN_CHUNKS = 4


class NextTokens(NamedTuple):
    """The logits, not yet computed: the last hidden states, and the head that turns them into logits."""

    states: Tensor
    weight: Tensor
    bias: Tensor | None
    # Gemma keeps its logits within this bound, by a tanh.
    cap: float | None

    def logits(self) -> Tensor:
        bias = None if self.bias is None else self.bias.to(self.states.dtype)
        logits = functional.linear(self.states, self.weight.to(self.states.dtype), bias).float()
        return (logits / self.cap).tanh() * self.cap if self.cap else logits

    def chunks(self) -> list["NextTokens"]:
        states, weight = self.states.flatten(0, -2), self.weight.to(self.states.dtype)
        count = max(_MIN_CHUNKS, math.ceil(len(states) * len(weight) / _MAX_LOGITS))
        count = 1 << (count - 1).bit_length()  # A power of two usually gives chunks of one size.
        return [self._replace(states=chunk, weight=weight) for chunk in states.chunk(count)]

    def likeliest(self) -> Tensor:
        return torch.cat([chunk.logits().argmax(-1) for chunk in self.chunks()]).view(self.states.shape[:-1])


class ChunkLoss(nn.Module):
    """One chunk's summed loss, and its gradient by the logits. It is a module, so that it can be compiled."""

    def forward(
        self, chunk: NextTokens, targets: Tensor, needs_gradient: bool
    ) -> tuple[Tensor, Tensor | None]:
        logits, index = chunk.logits(), targets.clamp_min(0)[:, None]
        log_chances = logits.log_softmax(-1)
        loss = -log_chances.gather(1, index)[:, 0].where(targets >= 0, 0).sum()
        if not needs_gradient:
            return loss, None
        gradient = log_chances.exp_()
        if torch.compiler.is_compiling():  # The compiler fuses a comparison, but not a scatter.
            gradient = gradient - (torch.arange(gradient.shape[1], device=index.device) == index).float()
        else:
            gradient.scatter_add_(1, index, torch.full_like(index, -1, dtype=gradient.dtype))
        if chunk.cap:
            gradient *= 1 - (logits / chunk.cap).square()
        return loss, gradient.to(chunk.states.dtype)


def summed_loss(outputs: NextTokens, targets: Tensor, chunk_loss: ChunkLoss) -> Tensor:
    """Negative targets do not count."""
    states, targets = outputs.states.flatten(0, -2), targets.flatten()
    if states.is_cpu and (counts := targets >= 0).any():  # A GPU would lose its fixed shapes by this.
        states, targets = states[counts], targets[counts]
    tensors = (states, outputs.weight, outputs.bias)
    needs = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in tensors]
    loss: Tensor = _SummedLoss.apply(*tensors, outputs.cap, targets, chunk_loss, needs)
    return loss


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        cap: float | None,
        targets: Tensor,
        chunk_loss: ChunkLoss,
        needs: list[bool],
    ) -> Tensor:
        chunks = NextTokens(states.detach(), weight.detach(), bias, cap).chunks()
        loss, by_states = states.new_zeros((), dtype=torch.float32), []
        by_weight = torch.zeros_like(weight) if needs[1] else None
        by_bias = torch.zeros_like(bias) if bias is not None and needs[2] else None
        for chunk, own in zip(chunks, targets.split(len(chunks[0].states)), strict=True):
            part, gradient = chunk_loss(chunk, own, any(needs))
            loss += part
            # The positions that do not count are zeroed here, where the rows are short.
            counts = (own >= 0)[:, None].to(states.dtype)
            if needs[0]:
                by_states.append(gradient @ chunk.weight * counts)
            if by_weight is not None:
                by_weight += gradient.T @ (chunk.states * counts)
            if by_bias is not None:
                by_bias += (counts.T @ gradient)[0]
        context.save_for_backward(torch.cat(by_states) if by_states else None, by_weight, by_bias)
        return loss

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        # In float32, since fp16 cannot hold the loss scale.
        gradients = (None if x is None else (x.float() * outer).to(x.dtype) for x in context.saved_tensors)
        return *gradients, None, None, None, None
