"""Compiling a forward pass whose activations are recomputed or offloaded."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from runner.backends.torch.activations.blocks import Block
from runner.backends.torch.activations.recompute import Recomputation
from runner.backends.torch.activations.wrapping import Forward, WrappedBlocks
from runner.common.text import some_of
from runner.devices.torch_private import BatchNormBase, compiling_blocks, tensor_version, tree_leaves
from runner.errors import UnsupportedError, warn


class CannotCompileError(RuntimeError):
    """The pass that was just run would get wrong gradients. It changed no weights."""


def compile_whole(forward: Forward, recomputation: Recomputation, dynamic: bool | None) -> Forward:
    """The compiler sees which blocks to recompute, and builds their second run into the backward pass."""
    compiled = _refusing_overwrites(torch.compile(forward, dynamic=dynamic))

    def run(*arguments: Any) -> Any:
        with compiling_blocks(len(recomputation.blocks)):
            return compiled(*arguments)

    return _Checked(run, recomputation)


def compile_each_block(
    forward: Forward, blocks: Sequence[Block], recomputation: Recomputation | None, dynamic: bool | None
) -> Forward:
    """Compiled code hands over what it saved only when it ends, so a whole model would offload too late."""

    def compile_block(name: str, module: nn.Module) -> Forward:
        own = recomputation.wrap(name, module) if recomputation else module.forward
        compiled = torch.compile(lambda *args, **kwargs: own(*args, **kwargs), dynamic=dynamic)
        return _refusing_overwrites(compiled) if recomputation else compiled

    wrapped = WrappedBlocks(blocks, compile_block)

    def run(*arguments: Any) -> Any:
        with compiling_blocks(len(blocks)), wrapped.active():
            return forward(*arguments)

    return _Checked(run, recomputation) if recomputation else run


def _refusing_overwrites(compiled: Forward) -> Forward:
    """The compiler keeps no copy of an input that it overwrites, and would recompute from the new values."""

    def run(*args: Any, **kwargs: Any) -> Any:
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        versions = list(map(tensor_version, inputs))
        outputs = compiled(*args, **kwargs)
        if versions != list(map(tensor_version, inputs)):
            raise CannotCompileError("it cannot recompute a layer that overwrites its input")
        return outputs

    return run


class _Checked:
    """Refuses a compiled block that writes to its own tensors: its second run would read the new values."""

    def __init__(self, compiled: Forward, recomputation: Recomputation) -> None:
        self._compiled, self._recomputation = compiled, recomputation
        self._tensors = [(block.name, tensor) for block in recomputation.blocks for tensor in _read_by(block)]
        self._has_warned = False

    def __call__(self, *arguments: Any) -> Any:
        untraced = self._recomputation.ran_eagerly
        untraced.clear()
        versions = [tensor_version(tensor) for _, tensor in self._tensors]
        outputs = self._compiled(*arguments)
        written = [
            (name, tensor)
            for (name, tensor), version in zip(self._tensors, versions, strict=True)
            if tensor_version(tensor) != version and name not in untraced
        ]
        if names := [name for name, tensor in written if isinstance(tensor, nn.Parameter)]:
            raise UnsupportedError(
                f"Block {names[0]} writes to its weights as it runs, so the compiler cannot recompute it. "
                "Use compile=false, or name other blocks in offload.blocks."
            )
        if written:
            raise CannotCompileError(
                f"it cannot recompute block {written[0][0]}, which writes to its buffers"
            )
        if untraced and not self._has_warned:
            self._has_warned = True
            warn(
                "These blocks were recomputed without compile, which cannot trace them in one piece: "
                f"{some_of([name for name in self._recomputation.names if name in untraced])}. "
                "TORCH_LOGS=graph_breaks shows why."
            )
        return outputs


def _read_by(block: Block) -> Iterator[Tensor]:
    for module in block.modules():
        yield from module.parameters(recurse=False)
        if not isinstance(module, BatchNormBase):  # In training it only writes its statistics.
            yield from module.buffers(recurse=False)
