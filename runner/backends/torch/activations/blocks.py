"""Choosing the parts of a model to recompute, or to compile one by one."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import groupby

import torch
from torch import nn

from runner.common.text import did_you_mean
from runner.errors import RequestError

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


@dataclass(frozen=True)
class Block:
    """A module to recompute. With `span`, only that segment of an `nn.Sequential`'s layers."""

    name: str
    module: nn.Module
    span: range | None = None

    def modules(self) -> list[nn.Module]:
        if self.span and isinstance(self.module, nn.Sequential):
            layers = list(self.module)[self.span.start : self.span.stop]
            return [module for layer in layers for module in layer.modules()]
        return list(self.module.modules())


def find_blocks(model: nn.Module) -> list[Block]:
    """Find the repeated units, such as residual blocks, and split rows of plain layers into segments.

    A module that is more than half of the model, or holds a stack of units, is searched instead of taken.
    """
    half = _module_count(model) / 2

    def inside(parent: nn.Module, path: str) -> Iterator[Block]:
        if isinstance(parent, torch.jit.ScriptModule):
            return
        if isinstance(parent, nn.Sequential) and type(parent).forward is nn.Sequential.forward:
            yield from (
                Block(f"{path}[{span.start}:{span.stop}]", parent, span) for span in _segments(parent)
            )
        for name, child in parent.named_children():
            name = f"{path}.{name}".lstrip(".")
            if (
                _module_count(child) > half
                or not _can_recompute(child)
                or any(map(_is_stack, child.modules()))
            ):
                yield from inside(child, name)
            elif _module_count(child) > 1:
                yield Block(name, child)

    return list(inside(model, ""))


def named_blocks(model: nn.Module, patterns: Sequence[str]) -> list[Block]:
    """The outermost modules whose name or class fits a pattern. A `ModuleList` stands for its members."""
    modules = {name: module for name, module in model.named_modules() if name}
    chosen: set[str] = set()
    for pattern in patterns:
        found = {
            name
            for name, module in modules.items()
            if fnmatchcase(name, pattern) or type(module).__name__ == pattern
        }
        if not found:
            examples = [block.name for block in find_blocks(model) if not block.span] or list(modules)
            raise RequestError(
                f"offload.blocks: the model has no module '{pattern}'.{did_you_mean(pattern, modules)} "
                f"Give names such as {', '.join(examples[:3])}, patterns with *, or class names."
            )
        chosen |= found
    blocks: list[Block] = []
    for name, module in modules.items():  # A parent comes before its children.
        if name not in chosen or any(name.startswith(f"{block.name}.") for block in blocks):
            continue
        if type(module).forward is nn.Module.forward:
            chosen |= {f"{name}.{member}" for member, _ in module.named_children()}
        elif _can_recompute(module):
            blocks.append(Block(name, module))
        else:
            raise RequestError(f"offload.blocks: '{name}' holds TorchScript, which cannot be recomputed.")
    return blocks


def _segments(sequence: nn.Sequential) -> Iterator[range]:
    """Split each row of n plain layers into about √n segments of √n, which needs the least memory."""
    plain = [_module_count(layer) == 1 and _can_recompute(layer) for layer in sequence]
    for is_plain, group in groupby(range(len(plain)), key=plain.__getitem__):
        indices = list(group)
        if is_plain:
            length = math.ceil(math.sqrt(len(indices)))
            row = range(indices[0], indices[-1] + 1)
            segments = (row[start : start + length] for start in range(0, len(row), length))
            yield from (segment for segment in segments if len(segment) > 1)


def _module_count(module: nn.Module) -> int:
    return sum(1 for _ in module.modules())


def _is_stack(module: nn.Module) -> bool:
    """Whether the module is a container with several units of one class."""
    units = (
        child
        for child in module.children()
        if _module_count(child) > 1 and not isinstance(child, nn.Sequential)
    )
    return isinstance(module, _CONTAINERS) and max(Counter(map(type, units)).values(), default=0) > 1


def _can_recompute(module: nn.Module) -> bool:
    # A ModuleList has no forward. TorchScript optimises between calls, so a second call saves other tensors.
    scripted = any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())
    return not scripted and type(module).forward is not nn.Module.forward
