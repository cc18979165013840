"""Choosing the parts of a model to recompute."""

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
    """A module, or with `span` a run of the layers of an `nn.Sequential`."""

    name: str
    module: nn.Module
    span: range | None = None


def find_blocks(model: nn.Module) -> list[Block]:
    """The repeated units, such as residual blocks; where there are only layers in a row, runs of them."""
    half = _size(model) / 2

    def inside(parent: nn.Module, path: str) -> Iterator[Block]:
        if isinstance(parent, torch.jit.ScriptModule):
            return
        if isinstance(parent, nn.Sequential) and type(parent).forward is nn.Sequential.forward:
            yield from (Block(f"{path}[{run.start}:{run.stop}]", parent, run) for run in _runs(parent))
        for name, child in parent.named_children():
            name = f"{path}.{name}".lstrip(".")
            if _size(child) > half or not _can_run_again(child) or any(map(_is_stack, child.modules())):
                yield from inside(child, name)
            elif _size(child) > 1:
                yield Block(name, child)

    return list(inside(model, ""))


def named_blocks(model: nn.Module, patterns: Sequence[str]) -> list[Block]:
    """The outermost modules whose name or class fits a pattern. A list stands for its members."""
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
    for name, module in modules.items():  # Parents come first.
        if name not in chosen or any(name.startswith(f"{block.name}.") for block in blocks):
            continue
        if type(module).forward is nn.Module.forward:
            chosen |= {f"{name}.{member}" for member, _ in module.named_children()}
        elif _can_run_again(module):
            blocks.append(Block(name, module))
        else:
            raise RequestError(f"offload.blocks: '{name}' holds TorchScript, which cannot be recomputed.")
    return blocks


def _runs(sequence: nn.Sequential) -> Iterator[range]:
    """n layers in a row need the least memory as about √n runs of √n."""
    plain = [_size(layer) == 1 and _can_run_again(layer) for layer in sequence]
    for is_plain, group in groupby(range(len(plain)), key=plain.__getitem__):
        places = list(group)
        if is_plain:
            length = math.ceil(math.sqrt(len(places)))
            row = range(places[0], places[-1] + 1)
            runs = (row[start : start + length] for start in range(0, len(row), length))
            yield from (run for run in runs if len(run) > 1)


def _size(module: nn.Module) -> int:
    return sum(1 for _ in module.modules())


def _is_stack(module: nn.Module) -> bool:
    """Whether it lists several units of one class."""
    units = (
        child for child in module.children() if _size(child) > 1 and not isinstance(child, nn.Sequential)
    )
    return isinstance(module, _CONTAINERS) and max(Counter(map(type, units)).values(), default=0) > 1


def _can_run_again(module: nn.Module) -> bool:
    # A list has no forward of its own. TorchScript optimises as it goes, and then saves other tensors.
    scripted = any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())
    return not scripted and type(module).forward is not nn.Module.forward
