"""A language model's answers to a few validation prompts, before and after training, for the report."""

from collections.abc import Callable
from itertools import groupby

from torch import nn

from runner.backends.torch.evaluation import eval_mode
from runner.data.loaded import Examples
from runner.data.sources.texts.rendering import Renderer
from runner.devices import Device
from runner.models.generating import generate
from runner.records.diagnostics import Diagnostics, Generation
from runner.spec.fine_tuning import HfOptions

_TOKENS = 48
_SHOWN_CHARACTERS = 600


class Generations:
    def __init__(self, examples: Examples, options: HfOptions, device: Device, untrained: nn.Module) -> None:
        self._sample, self._device, self._renderer = examples.sample, device, Renderer(options.tokenizer())
        self._pairs = [_prompt_and_answer(*prompt) for prompt in examples.prompts]
        self._before = self._answers(untrained)

    def diagnose(self, trained: nn.Module) -> Diagnostics:
        decode: Callable[[list[int]], str] = self._renderer.tokenizer.decode
        generations = [
            Generation(prompt=_end_of(decode(prompt)), expected=decode(answer), before=before, after=after)
            for (prompt, answer), before, after in zip(
                self._pairs, self._before, self._answers(trained), strict=True
            )
        ]
        return Diagnostics(sample=list(self._sample), generations=generations)

    def _answers(self, model: nn.Module) -> list[str]:
        if not self._pairs:
            return []
        with eval_mode(model), self._device.autocast():
            answers = generate(model, [prompt for prompt, _ in self._pairs], self._renderer.stops, _TOKENS)
        return list(map(self._renderer.tokenizer.decode, answers))


def _prompt_and_answer(ids: list[int], marks: list[int]) -> tuple[list[int], list[int]]:
    """The last answer, and all before it. A text that is trained on as a whole is cut in two."""
    runs = [list(run) for mark, run in groupby(range(len(ids)), key=marks.__getitem__) if mark]
    start, end = runs[-1][0], runs[-1][-1] + 1
    if start <= 1:
        start = min(end // 2, _TOKENS)
    return ids[:start], ids[start : min(end, start + _TOKENS)]


def _end_of(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else f"…{text[-_SHOWN_CHARACTERS:]}"
