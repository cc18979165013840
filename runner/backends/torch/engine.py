"""Runs the step and the evaluation with the speed-ups that work, and gives up those that do not."""

import time
from collections.abc import Callable, Hashable

import torch

from runner.backends.torch.evaluation import Score, Scorer
from runner.backends.torch.optimizers import set_rate
from runner.backends.torch.step import Step
from runner.common.text import first_line
from runner.data.loaders.sampler import Sizes
from runner.devices.base import MicroBatches, Work
from runner.devices.speedups import SpeedupFlags


class Engine:
    def __init__(self, step: Step, flags: SpeedupFlags, untimed_steps: int) -> None:
        self.step, self.flags = step, flags
        self.compile_seconds: float | None = None
        self._device = step.device
        self._seen: set[Hashable] = set()
        self._is_proven = False
        self._lr: float | None = None
        # Batches that workers prepared during warm-up would look free.
        self._untimed_steps = untimed_steps + step.loader.prefetched // step.loader.sampler.accumulation
        if not flags["deferred_loss"]:
            flags.leave_out("cuda_graph", "it needs deferred_loss", cure="deferred_loss")
        self._replayer = self._device.replayer(self._give_up_graphs) if flags["cuda_graph"] else None
        if step.loader.sampler.sizes(0)[0] < step.loader.sampler.batch:
            flags.leave_out("compile", "the data does not fill one batch")
        if flags["compile"]:
            step.compiled = torch.compile(step.forward, dynamic=False)

    def is_warm(self, sizes: Sizes) -> bool:
        """Whether the next step, if it has these sizes, pays no one-off cost."""
        if self._untimed_steps > 0:
            return False
        return self._replayer.is_ready(sizes) if self._replayer else sizes in self._seen

    def train(self, sizes: Sizes, group: MicroBatches, lr: float) -> None:
        if lr != self._lr:
            set_rate(self.step.optimizer, lr)
            self._lr = lr
        if self._is_proven:
            self._run(sizes, self.step, group)
        else:
            self._first_step(sizes, group)
        self._untimed_steps -= 1
        if not self.flags["deferred_loss"]:
            self.step.loss_sum.item()

    def evaluate(self, scorer: Scorer, alive: Callable[[], None]) -> Score:
        modules = torch.nn.ModuleList([self.step.model, self.step.loss.module])
        frozen = [module for module in modules.modules() if not module.training]
        modules.eval()
        for batch in scorer.loader.batches(0):
            self._run((scorer, len(batch[0])), scorer, [batch])
            alive()
        modules.train()
        for module in frozen:
            module.training = False
        return scorer.take()

    def _run(self, key: Hashable, work: Work, group: MicroBatches) -> None:
        if key in self._seen:
            self._dispatch(key, work, group)
        else:
            with self._device.first_run():
                self._dispatch(key, work, group)
            self._seen.add(key)

    def _dispatch(self, key: Hashable, work: Work, group: MicroBatches) -> None:
        if self._replayer:
            self._replayer.run(key, work, group)
        else:
            work(group)

    def _first_step(self, sizes: Sizes, group: MicroBatches) -> None:
        """If a speed-up breaks the model, undo the attempt and try again without it."""
        step = self.step
        buffers = [buffer.to("cpu", copy=True) for buffer in step.model.buffers()]
        loss_sum = step.loss_sum.clone()
        rng_state = self._device.rng_state()
        while True:
            started = time.perf_counter()
            try:
                self._run(sizes, step, group)
                break
            except RuntimeError as error:
                if not self._give_up_the_cause(error):
                    raise
            for buffer, saved in zip(step.model.buffers(), buffers, strict=True):
                buffer.copy_(saved)
            self._device.set_rng_state(rng_state)
            step.optimizer.zero_grad()
            step.loss_sum.copy_(loss_sum)
        # A resumed trial can begin on a short batch, which the compiler never sees.
        self._is_proven = not step.compiled or sizes[0] == step.loader.sampler.batch
        if step.compiled and self._is_proven:
            self._device.synchronize()
            self.compile_seconds = time.perf_counter() - started
            self._device.after_compiling()

    def _give_up_the_cause(self, error: RuntimeError) -> bool:
        if self.flags["compile"] and isinstance(error, torch._dynamo.exc.TorchDynamoException):
            self.flags.leave_out("compile", f"the compiler failed ({first_line(error)})")
            self.step.compiled = None
            return True
        if self.flags["channels_last"] and "view size is not compatible" in str(error):
            self.flags.leave_out("channels_last", "the model calls .view() on a convolution's output")
            self.step.layout = torch.contiguous_format
            states = [value for state in self.step.optimizer.state.values() for value in state.values()]
            for tensor in (*self.step.model.parameters(), *self.step.model.buffers(), *states):
                if isinstance(tensor, torch.Tensor):
                    tensor.data = tensor.data.contiguous()
            return True
        return False

    def _give_up_graphs(self, reason: str) -> None:
        self.flags.leave_out("cuda_graph", reason)
        self._replayer = None
        # Whatever the capture made was never computed.
        self.step.optimizer.zero_grad()
        state = self.step.scaler.state_dict()
        self.step.scaler = self._device.scaler()
        self.step.scaler.load_state_dict(state)
