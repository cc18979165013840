"""Putting a wrapper around each block's `forward`, for as long as a training pass lasts."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from runner.backends.torch.activations.blocks import Block

Forward = Callable[..., Any]
# Takes a block's name and its module, and returns what runs in the place of the module's `forward`.
Wrap = Callable[[str, nn.Module], Forward]


class WrappedBlocks:
    def __init__(self, blocks: Sequence[Block], wrap: Wrap) -> None:
        self._forwards: dict[nn.Module, Forward] = {}
        segments: dict[nn.Module, list[Block]] = defaultdict(list)
        for block in blocks:
            if block.span:
                segments[block.module].append(block)
            else:
                self._forwards[block.module] = wrap(block.name, block.module)
        for sequence, its_segments in segments.items():
            self._forwards[sequence] = _segmented_forward(sequence, its_segments, wrap)

    @contextmanager
    def active(self) -> Iterator[None]:
        # Swapping `forward` rather than the module leaves names, hooks and the state_dict alone.
        originals = {module: vars(module).get("forward") for module in self._forwards}
        for module, forward in self._forwards.items():
            vars(module)["forward"] = forward
        try:
            yield
        finally:
            for module, before in originals.items():
                del vars(module)["forward"]
                if before:
                    vars(module)["forward"] = before


def _segmented_forward(sequence: nn.Module, segments: Sequence[Block], wrap: Wrap) -> Forward:
    assert isinstance(sequence, nn.Sequential)
    layers = list(sequence)
    steps: list[Forward] = list(layers)
    for block in reversed(segments):
        assert block.span
        span = slice(block.span.start, block.span.stop)
        steps[span] = [wrap(block.name, nn.Sequential(*layers[span]))]

    def forward(input: Any) -> Any:
        for step in steps:
            input = step(input)
        return input

    return forward
