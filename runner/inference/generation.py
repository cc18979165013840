"""Continuing a text with a language model."""

import math
from typing import Any

import torch

from runner.common.text import some_of
from runner.data.sources.texts.rendering import Renderer
from runner.errors import RequestError
from runner.inference.restoring import Restored
from runner.inference.texts import prompt_tokens
from runner.models.generating import generate
from runner.records.inference import Sampling
from runner.records.preprocessing import TokenFormat


def encode(text: str, vocabulary: list[str], name: str) -> list[int]:
    numbers = {token: number for number, token in enumerate(vocabulary)}
    if unknown := [repr(character) for character in dict.fromkeys(text) if character not in numbers]:
        raise RequestError(f"{name} has {some_of(unknown)}, which the training text did not. Take them out.")
    return [numbers[character] for character in text]


def continue_text(restored: Restored, prompt: Any, sampling: Sampling) -> str:
    """Only what follows the prompt. Each prompt starts from the seed, so none depends on the others."""
    if sampling.length < 1 or not 0 <= sampling.temperature < math.inf:
        raise RequestError("Give a length of 1 or more, and a temperature of 0 or more.")
    if format := restored.record.inputs.tokens:
        return _answer(restored, prompt, format, sampling)
    if not isinstance(prompt, str) or not prompt:
        raise RequestError(f"A language model continues a text, and got {prompt!r:.40}. Give it a prompt.")
    vocabulary, context = restored.record.classes, restored.record.facts["context"]
    tokens = encode(prompt, vocabulary, "The prompt")
    # On the CPU, so that a seed means the same on every device.
    generator = torch.Generator().manual_seed(sampling.seed % 2**64)
    for _ in range(sampling.length):
        window = restored.device.receive(torch.tensor([tokens[-context:]]))
        outputs = restored.task.predictions_in(restored.run(window))
        logits = outputs[0, -1, : len(vocabulary)].cpu().double()
        if sampling.temperature:
            chances = ((logits - logits.max()) / sampling.temperature).softmax(0)
            tokens.append(int(torch.multinomial(chances, 1, generator=generator)))
        else:
            tokens.append(int(logits.argmax()))
    return "".join(vocabulary[token] for token in tokens[len(prompt) :])


def _answer(restored: Restored, prompt: Any, format: TokenFormat, sampling: Sampling) -> str:
    """A fine-tuned model takes the likeliest token unless it is given a temperature."""
    renderer = Renderer(restored.tokenizer)
    temperature = sampling.temperature if "temperature" in sampling.model_fields_set else 0
    tokens = prompt_tokens(prompt, renderer, format)
    with restored.device.autocast():
        (added,) = generate(
            restored.model, [tokens], renderer.stops, sampling.length, temperature, sampling.seed
        )
    # Some tokenizers drop the space before a text's first word, so the prompt's last token goes first.
    decode = renderer.tokenizer.decode
    text: str = decode(tokens[-1:] + added).removeprefix(decode(tokens[-1:]))
    return text.strip() if format.layout == "chat" else text
