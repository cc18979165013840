"""The Python side of the simulated MPS device. shim.cpp is the other side.

torch's own MPS dispatch, autocast table, loss scaler and memory statistics run, with the CPU's arithmetic.
"""

import ctypes
import os

# A library's kernels are unregistered when it is collected.
_libraries = []


def import_torch(torch, execute):
    shim = ctypes.CDLL(os.environ["MPS_SIM_LIBRARY"])  # It must be loaded before libtorch_cuda.
    execute(torch)
    generator = torch.Generator()
    _add_bindings(torch, shim, generator)
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    _repair_fallback(torch, library, generator)
    _add_operators_of_mps(torch, library)
    torch.multiprocessing.set_sharing_strategy("file_system")  # the only one on macOS


def _add_bindings(torch, shim, generator):
    """The torch._C._mps_* functions that a Linux build lacks. Dynamo hashes them, which ctypes forbids."""
    for counter in (shim.sim_used, shim.sim_reserved, shim.sim_recommended):
        counter.restype = ctypes.c_int64
    shim.sim_set_fraction.argtypes = [ctypes.c_double]
    shim.sim_set_fraction.restype = shim.sim_empty_cache.restype = None
    native = torch._C
    native._has_mps = True
    native._mps_is_available = lambda: True
    native._mps_is_on_macos_or_newer = lambda major, minor: (major, minor) <= (15, 0)
    native._mps_get_name = lambda: "Simulated MPS"
    native._mps_get_core_count = lambda: 0
    native._mps_deviceSynchronize = lambda: None
    native._mps_emptyCache = lambda: shim.sim_empty_cache()
    native._mps_profilerStartTrace = lambda mode, wait: None
    native._mps_profilerStopTrace = lambda: None
    native._mps_currentAllocatedMemory = lambda: shim.sim_used()
    native._mps_driverAllocatedMemory = lambda: shim.sim_reserved()
    native._mps_recommendedMaxMemory = lambda: shim.sim_recommended()
    native._mps_setMemoryFraction = lambda fraction: shim.sim_set_fraction(fraction)
    native._mps_get_default_generator = lambda: generator
    torch.backends.mps.is_available.cache_clear()


def _on_host(*tensors):
    return [None if tensor is None else tensor.cpu() for tensor in tensors]


def _repair_fallback(torch, library, generator):
    """Kernels for the operators that cannot simply be passed on to the CPU."""

    # As on a Mac, random operators draw from a stream of their own.
    def random_kernel(name):
        def kernel(tensor, *args, **_):
            host = torch.empty(tensor.shape, dtype=tensor.dtype)
            return tensor.copy_(getattr(host, name)(*args, generator=generator))

        return kernel

    for schema in ("bernoulli_.float", "uniform_", "normal_"):
        library.impl(schema, random_kernel(schema.partition(".")[0]), "MPS")

    # A Linux build cannot choose a fused attention kernel for mps.
    def attention(query, key, value, mask=None, *args, **kwargs):
        if mask is not None and mask.dtype == torch.bool:  # torch does this before it calls any kernel.
            mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
        return torch.ops.aten._scaled_dot_product_attention_math(query, key, value, mask, *args, **kwargs)[0]

    library.impl("scaled_dot_product_attention", attention, "AutogradMPS")

    # On a Mac, transformers' `generate` waits on these.
    class Event(torch.Event):
        def synchronize(self):
            return torch.mps.synchronize() if self.device.type == "mps" else super().synchronize()

    torch.Event = Event


def _add_operators_of_mps(torch, library):
    """Other devices split these into simpler operators. MPS has kernels for them, and for their gradients."""
    aten = torch.ops.aten

    def linear(inputs, weight, bias=None):
        return aten.linear(*_on_host(inputs, weight, bias)).to(inputs.device)

    def linear_backward(inputs, gradient, weight, wanted):
        rows, upstream, matrix = _on_host(inputs, gradient, weight)
        rows, upstream = rows.reshape(-1, weight.shape[-1]), upstream.reshape(-1, len(weight))
        formulas = (
            lambda: (upstream @ matrix).reshape(inputs.shape),
            lambda: upstream.T @ rows,
            lambda: upstream.sum(0),
        )
        pairs = zip(formulas, wanted, strict=True)
        return tuple(formula().to(inputs.device) if is_wanted else None for formula, is_wanted in pairs)

    def max_pool2d(inputs, *options):
        return aten.max_pool2d_with_indices(inputs.cpu(), *options)[0].to(inputs.device)

    def max_pool2d_backward(gradient, inputs, kernel, stride=(), padding=0, dilation=1, ceil_mode=False):
        options = (kernel, stride, padding, dilation, ceil_mode)
        upstream, host = _on_host(gradient, inputs)
        indices = aten.max_pool2d_with_indices(host, *options)[1]
        return aten.max_pool2d_with_indices_backward(upstream, host, *options, indices).to(inputs.device)

    def _adaptive_avg_pool2d(inputs, size):
        pairs = list(zip(inputs.shape[-2:], size, strict=True))
        is_even = all(old % new == 0 for old, new in pairs) or all(new % old == 0 for old, new in pairs)
        if not is_even and torch.__version__ < "2.16":
            raise RuntimeError("Adaptive pool MPS: input sizes must be divisible by output sizes.")
        return aten._adaptive_avg_pool2d(inputs.cpu(), size).to(inputs.device)

    for kernel in (linear, linear_backward, max_pool2d, max_pool2d_backward, _adaptive_avg_pool2d):
        library.impl(kernel.__name__, kernel, "MPS")
