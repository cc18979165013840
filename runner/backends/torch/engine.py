"""Runs the step and the evaluation with the speed-ups that work, and gives up those that do not."""

import random
import time
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from runner.backends.torch.activations import CannotCompileError
from runner.backends.torch.compiling import compile_forward
from runner.backends.torch.evaluation import Evaluator, eval_mode
from runner.backends.torch.model_state import Snapshot
from runner.backends.torch.step import Step
from runner.common.text import first_line
from runner.data.loaders.loaders import Loader
from runner.data.loaders.sampler import Sizes
from runner.devices.base import MicroBatches, Work, shapes_of
from runner.devices.speedups import SpeedupFlags
from runner.devices.torch_private import is_compiler_error, tree_leaves
from runner.errors import RequestError, UnsupportedError
from runner.optim.optimizers import CannotFuseError, has_modes, note_new_groups, set_rate, unfuse

# Beyond this, the shapes are taken to vary freely. Each one costs a graph and a search for kernels.
_MAX_SHAPES = 12


class _StridesError(RuntimeError):
    pass


class _RefusingStrides(TorchFunctionMode):
    """In channels_last, `as_strided` with the usual strides reads the wrong values and raises nothing."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in ("as_strided", "as_strided_"):
            raise _StridesError("the model calls as_strided, which depends on the layout")
        return function(*args, **kwargs or {})


class Engine:
    def __init__(self, step: Step, flags: SpeedupFlags, untimed_steps: int) -> None:
        self.step, self.flags = step, flags
        self.compile_seconds: float | None = None
        self._device, self._untimed_steps = step.device, untimed_steps
        self._seen: set[Hashable] = set()
        # The key of the latest step with these micro-batch sizes.
        self._keys: dict[Sizes, Hashable] = {}
        self._first_step_succeeded = self._is_training = self._has_evaluated = False
        self._is_second_step = True
        self._lr: float | None = None
        self._groups = len(step.optimizer.param_groups)
        if not flags["deferred_loss"]:
            flags.leave_out("cuda_graph", "it needs deferred_loss", cure="deferred_loss")
        self._replayer = self._device.replayer(self._give_up_graphs) if flags["cuda_graph"] else None
        if step.loader.sampler.sizes(0)[0] < step.loader.sampler.batch:
            flags.leave_out("compile", "the data does not fill one batch")
        if flags["compile"]:
            step.compiled = compile_forward(step)

    def is_warm(self, sizes: Sizes) -> bool:
        """Whether the next step, if it has these sizes, pays no one-off cost."""
        if self._untimed_steps > 0 or sizes not in self._keys:
            return False
        return (
            self._replayer.is_ready(self._graph_key(self._keys[sizes], self.step)) if self._replayer else True
        )

    def train(self, sizes: Sizes, micro_batches: MicroBatches, lr: float) -> None:
        if not self._is_training:
            self._set_optimizer_mode(training=True)
        if len(self.step.optimizer.param_groups) != self._groups:
            self._groups = len(self.step.optimizer.param_groups)
            note_new_groups(self.step.optimizer)
            self._give_up_graphs("a hook added weights to the optimizer")
        if lr != self._lr:
            set_rate(self.step.optimizer, lr)
            self._lr = lr
        key = self._keys[sizes] = sizes if self.step.loader.has_fixed_shapes else shapes_of(micro_batches)
        if not self._first_step_succeeded:
            self._first_step(key, micro_batches)
        elif self._replayer and self._is_second_step:
            # A recurrent state that the first step only filled in is replaced from now on.
            before, self._is_second_step = Snapshot(self.step.model), False
            self._run(key, self.step, micro_batches)
            self._give_up_graphs_if_reassigned(before)
        else:
            self._run(key, self.step, micro_batches)
        self._untimed_steps -= 1
        if not self.flags["deferred_loss"]:
            self.step.loss_sum.item()

    def call_after_backward(self, hook: Callable[[], None] | None) -> None:
        self.step.after_backward = hook
        if hook:
            self._give_up_graphs("a graph would not call a hook's after_backward")

    def evaluate(
        self,
        evaluator: Evaluator,
        heartbeat: Callable[[], None],
        weights: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`weights` puts those to be scored into the model, once the optimizer has had its turn."""
        self._set_optimizer_mode(training=False)
        work = partial(self._evaluate, evaluator, evaluator.loader, heartbeat)
        with weights(), eval_mode(self.step.model, self.step.task):
            if self._has_evaluated:
                work()
            else:
                self._with_fallbacks(work)  # The model may take another path than in training.
                self._has_evaluated = True

    def _evaluate(self, evaluator: Evaluator, loader: Loader, heartbeat: Callable[[], None]) -> None:
        evaluator.reset()
        for batch in loader.batches(0):
            shapes = len(batch[0]) if loader.has_fixed_shapes else shapes_of([batch])
            self._run((evaluator, shapes), evaluator, [batch])
            heartbeat()

    def _set_optimizer_mode(self, training: bool) -> None:
        """A schedule-free optimizer swaps in its averaged weights, which stay until the next step."""
        self._is_training = training
        if has_modes(self.step.optimizer):
            getattr(self.step.optimizer, "train" if training else "eval")()

    def _run(self, key: Hashable, work: Work, micro_batches: MicroBatches) -> None:
        if key in self._seen or len(self._seen) > _MAX_SHAPES:
            self._dispatch(key, work, micro_batches)
            return
        with self._device.first_run():
            self._dispatch(key, work, micro_batches)
        self._seen.add(key)
        if len(self._seen) > _MAX_SHAPES:
            self._give_up_graphs("the batches vary in shape")
            self.flags.leave_out("cudnn_benchmark", "the batches vary in shape")
            self._device.apply_speedups(self.flags.on)

    def _dispatch(self, key: Hashable, work: Work, micro_batches: MicroBatches) -> None:
        if self._replayer and getattr(work, "is_capturable", True):
            self._replayer.run(self._graph_key(key, work), work, micro_batches)
        else:
            work(micro_batches)

    def _graph_key(self, key: Hashable, work: Work) -> Hashable:
        """A graph cannot branch, so the steps that also measure the gradient norm have one of their own."""
        return (key, "norm") if work is self.step and self.step.measures_norm else key

    def _first_step(self, key: Hashable, micro_batches: MicroBatches) -> None:
        step, started = self.step, 0.0

        def attempt() -> None:
            nonlocal started
            started = time.perf_counter()
            # The compiler would compile again once the mode is gone.
            with _RefusingStrides() if self.flags["channels_last"] and not step.compiled else nullcontext():
                self._run(key, step, micro_batches)

        # The user's code may write to the batch. The copy that undoes this counts in the peak memory.
        may_retry = any(self.flags[name] for name in ("fused_optimizer", "compile", "channels_last"))
        self._give_up_graphs_if_reassigned(self._with_fallbacks(attempt, micro_batches if may_retry else ()))
        # A resumed trial can begin on a short batch, which the compiler never sees.
        self._first_step_succeeded = (
            not step.compiled or len(micro_batches[0][0]) == step.loader.sampler.batch
        )
        if step.compiled and self._first_step_succeeded:
            self._device.synchronize()
            self.compile_seconds = time.perf_counter() - started
            self._device.after_compiling()

    def _with_fallbacks(self, work: Callable[[], None], micro_batches: MicroBatches = ()) -> Snapshot:
        """If `work` fails, undo it and try again without the speed-up that may be to blame."""
        step = self.step
        before = Snapshot(step.model)
        task_before = Snapshot(step.task, [step.loss_sum, *tree_leaves(list(micro_batches))])
        python, numpy, pytorch = random.getstate(), np.random.get_state(), self._device.rng_state()
        while True:
            try:
                work()
                return before
            except (RequestError, UnsupportedError, MemoryError):
                raise
            except Exception as error:
                give_up = self._fallback_for(error)
                if give_up is None:
                    raise
            before.restore()
            task_before.restore()
            random.setstate(python)
            np.random.set_state(numpy)
            self._device.set_rng_state(pytorch)
            step.optimizer.zero_grad()
            give_up()

    def _fallback_for(self, error: Exception) -> Callable[[], None] | None:
        if isinstance(error, CannotFuseError):
            return partial(self._give_up_fusing, str(error))
        if isinstance(error, _StridesError):
            return partial(self._give_up_channels_last, str(error))
        if isinstance(error, CannotCompileError):
            return partial(self._give_up_compiling, str(error))
        if self.flags["compile"] and "modified by an inplace operation" in str(error):
            return partial(
                self._give_up_compiling, "compiled code overwrote a tensor that the gradients need"
            )
        if self.flags["compile"] and is_compiler_error(error):
            return partial(self._give_up_compiling, f"the compiler failed ({first_line(error)})")
        if self.flags["channels_last"] and "view size is not compatible" in str(error):
            return partial(self._give_up_channels_last, "the model calls .view() on a convolution's output")
        is_about_memory = "allocate memory" in str(error) or self._device.diagnose(error)
        if self.flags["channels_last"] and not is_about_memory and self.step.loader.sampler.processes == 1:
            return partial(self._give_up_channels_last, f"the model failed with it ({first_line(error)})")
        return None

    def _give_up_compiling(self, reason: str) -> None:
        self.flags.leave_out("compile", reason)
        self.step.compiled = None

    def _give_up_fusing(self, reason: str) -> None:
        self.flags.leave_out("fused_optimizer", reason)
        self._give_up_graphs("the unfused optimizer reads values back from the GPU")
        unfuse(self.step.optimizer)

    def _give_up_channels_last(self, reason: str) -> None:
        step = self.step
        self.flags.leave_out("channels_last", reason)
        step.layout = torch.contiguous_format
        states = [value for state in step.optimizer.state.values() for value in state.values()]
        for tensor in (*step.model.parameters(), *step.model.buffers(), *states):
            if isinstance(tensor, torch.Tensor) and tensor.ndim == 4 and tensor.layout == torch.strided:
                # contiguous() would leave the strides of a one-channel filter, which still decide the layout.
                tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
        if self._replayer:  # Its graphs hold the addresses of the old tensors.
            self._replayer.forget()

    def _give_up_graphs_if_reassigned(self, before: Snapshot) -> None:
        if self._replayer and (name := before.reassigned()):
            self._give_up_graphs(f"the model assigns to {name} as it runs, which a graph would not repeat")

    def _give_up_graphs(self, reason: str) -> None:
        if not self._replayer:
            return
        self.flags.leave_out("cuda_graph", reason)
        self._replayer.forget()
        self._replayer = None
        # Whatever a failed capture made was never computed.
        self.step.optimizer.zero_grad()
        state = self.step.scaler.state_dict()
        self.step.scaler = self._device.scaler()
        self.step.scaler.load_state_dict(state)
