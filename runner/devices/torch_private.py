"""The only module that uses torch's private names.

A new torch may rename any of them. Each has a test in tests/devices/test_torch_private.py, so an upgrade
shows what broke. Slow imports and operator look-ups happen inside the functions that need them.
"""

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage, nn, overrides
from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
from torch.nn.modules.conv import _ConvNd as ConvolutionBase
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

__all__ = [
    "BatchNormBase",
    "ConvolutionBase",
    "TorchDispatchMode",
    "active_function_modes",
    "buffer_table",
    "compile_cache_hit",
    "compiling_blocks",
    "copy_layer_versions",
    "core_decompositions",
    "flop_formula_on_tensors",
    "forget_compiled",
    "free_cublas_workspaces",
    "function_modes",
    "has_gradient_hooks",
    "import_compiler",
    "is_compiler_error",
    "parameter_table",
    "private_operator",
    "sparse_values",
    "stop_scaling_in_step",
    "storage_id",
    "storage_use_count",
    "tensor_version",
    "trace_with_fake_tensors",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_unflatten",
    "written_arguments",
]

Formula = TypeVar("Formula", bound=Callable[..., int])

PRIVATE_OPERATORS = {
    "adaptive_average_pool_backward": "_adaptive_avg_pool2d_backward",
    "batch_norm": "_native_batch_norm_legit",
    "cpu_attention": "_scaled_dot_product_flash_attention_for_cpu",
    "cpu_attention_backward": "_scaled_dot_product_flash_attention_for_cpu_backward",
    "cudnn_attention_backward": "_scaled_dot_product_cudnn_attention_backward",
    "efficient_attention_backward": "_scaled_dot_product_efficient_attention_backward",
    "flash_attention_backward": "_scaled_dot_product_flash_attention_backward",
    "mps_attention": "_scaled_dot_product_attention_math_for_mps",
    "mps_lstm": "_lstm_mps",
}


# Tensors and storages


def tensor_version(tensor: Tensor) -> int:
    """Autograd's counter, which every in-place operation on the tensor or on a view of it raises."""
    return tensor._version


def has_gradient_hooks(model: nn.Module) -> bool:
    """Whether a hook on one of its layers or weights would run in the backward pass."""
    on_weights = (p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters())
    return any(on_weights) or any(layer._backward_hooks for layer in model.modules())


def sparse_values(tensor: Tensor) -> Tensor:
    """The values of a sparse tensor. Unlike `Tensor.values`, this also takes an uncoalesced one."""
    return tensor._values()


def storage_id(storage: UntypedStorage) -> int:
    """A number that all views of one storage share, and that no other live storage has."""
    return int(storage._cdata)


def storage_use_count(storage: UntypedStorage) -> int:
    """How many tensors refer to the storage."""
    # torch's count includes the Python storage object itself.
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def free_cublas_workspaces() -> None:
    """torch keeps one for each thread and stream that has multiplied matrices."""
    torch._C._cuda_clearCublasWorkspaces()


# Modules


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The dict that holds the module's own parameters. Any tensor can be put in a parameter's place here."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """The dict that holds the module's own buffers, including those that are None."""
    return module._buffers


def copy_layer_versions(state: Any, *sources: Mapping[str, Any]) -> None:
    """Give `state`, an OrderedDict, the layer versions of the first state dict in `sources` that has them.

    `load_state_dict` needs them to convert what an older version of a layer saved.
    """
    versions = (getattr(source, "_metadata", None) for source in sources)
    state._metadata = next((found for found in versions if found is not None), None)


def stop_scaling_in_step(optimizer: torch.optim.Optimizer) -> None:
    """Have GradScaler unscale the gradients itself, for an optimizer that was fused and no longer is."""
    optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]


# Operators and modes


def private_operator(name: str) -> Any:
    """The ATen operator that `PRIVATE_OPERATORS` lists under this name."""
    return getattr(torch.ops.aten, PRIVATE_OPERATORS[name])


def written_arguments(operator: Any) -> list[int]:
    """The positions of the arguments that an operator overload changes in place."""
    aliases = (argument.alias_info for argument in operator._schema.arguments)
    return [position for position, alias in enumerate(aliases) if alias and alias.is_write]


def flop_formula_on_tensors(formula: Formula) -> Formula:
    """Make `FlopCounterMode` call this formula with the operator's tensors instead of their shapes."""
    formula._get_raw = True  # type: ignore[attr-defined]
    return formula


def active_function_modes() -> list[Any]:
    """The `TorchFunctionMode`s that are active, outermost first."""
    return list(overrides._get_current_function_mode_stack())


@contextmanager
def function_modes(modes: Sequence[Any]) -> Iterator[None]:
    """Activate those of `modes` that are not active, without running their `__enter__` again."""
    with ExitStack() as stack:
        for mode in modes:
            if mode not in active_function_modes():
                overrides._push_mode(mode)
                stack.callback(overrides._pop_mode)
        yield


# Compiling and tracing


def import_compiler() -> None:
    """Import TorchDynamo, which takes seconds. Building any optimizer imports it too."""
    importlib.import_module("torch._dynamo")


@contextmanager
def compiling_blocks(count: int) -> Iterator[None]:
    """The compiler's settings for a model with this many blocks that are checkpointed, or compiled apart."""
    from torch._dynamo import config as tracing
    from torch._functorch import config as differentiating

    with (
        tracing.patch(
            # What a block does to Python objects happens once, as without a checkpoint.
            skip_fwd_side_effects_in_bwd_under_checkpoint=True,
            # All blocks are called by one function, and each may differ from the others.
            recompile_limit=tracing.recompile_limit * count,
            accumulated_recompile_limit=tracing.accumulated_recompile_limit * count,
        ),
        # Or attention's dropout would draw from generators of its own, which our CUDA graphs do not know.
        differentiating.patch(graphsafe_rng_functionalization=False),
    ):
        yield


def forget_compiled() -> None:
    """Drop the traced graphs and the counts of cache hits. The kernels that were built stay loaded."""
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()


def is_compiler_error(error: BaseException) -> bool:
    """Whether `torch.compile` itself failed, as opposed to the model."""
    from torch._dynamo.exc import TorchDynamoException

    return isinstance(error, TorchDynamoException)


def compile_cache_hit() -> bool:
    """Whether this process has compiled something, and found all of it in Inductor's cache."""
    from torch._dynamo.utils import counters

    counts = counters["inductor"]
    return counts["fxgraph_cache_hit"] > 0 and counts["fxgraph_cache_miss"] == 0


def core_decompositions(further: Sequence[Any] = ()) -> dict[Any, Callable[..., Any]]:
    """torch's rules for rewriting operators in the Core ATen set, and its rules for `further` operators."""
    from torch._decomp import core_aten_decompositions, get_decompositions

    return {**core_aten_decompositions(), **get_decompositions(further)}


def trace_with_fake_tensors(
    function: Callable[..., Any], decompositions: Mapping[Any, Callable[..., Any]], *arguments: Any
) -> torch.fx.GraphModule:
    """Trace without computing. Real tensors that `function` closes over become constants of the graph."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, decompositions, "fake", _allow_non_fake_inputs=True)(*arguments)
