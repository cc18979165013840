"""`compile=true` for a training step."""

from runner.backends.torch.activations.blocks import Block, find_blocks
from runner.backends.torch.activations.compiling import compile_each_block
from runner.backends.torch.step import Forward, Step
from runner.tasks.chunked_loss import ChunkLoss


def compile_forward(step: Step) -> Forward:
    """A Hugging Face model is compiled by the block. Its blocks are alike, so one compilation serves all."""
    dynamic = False if step.loader.has_fixed_shapes else None
    is_hugging_face = type(step.model).__module__.startswith("transformers")
    forward = step.activations.compile(
        step.forward, dynamic, find_blocks(step.model) if is_hugging_face else ()
    )
    losses = [Block(name, part) for name, part in step.task.named_children() if isinstance(part, ChunkLoss)]
    # On the CPU, its chunks vary in length.
    return compile_each_block(forward, losses, None, None) if losses else forward
