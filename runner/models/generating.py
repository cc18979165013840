"""Continuing texts with a Hugging Face language model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from runner.common.hub import quiet_transformers
from runner.errors import RequestError


@torch.no_grad()
def generate(
    model: Any,
    prompts: Sequence[list[int]],
    stops: list[int],
    length: int,
    temperature: float = 0,
    seed: int = 0,
) -> list[list[int]]:
    """Up to `length` tokens for each prompt, without the one among `stops` that ends them."""
    width = max(map(len, prompts))
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or width + length
    if width >= positions:
        raise RequestError(f"The prompt has {width:,} tokens, and the model takes {positions:,}. Shorten it.")
    ids = torch.tensor([[stops[0]] * (width - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    generator = torch.Generator().manual_seed(seed % 2**64)

    def draw(_: Tensor, logits: Tensor) -> Tensor:
        """The highest of these is a draw from the softmax. The noise is the same on any device."""
        noise = torch.empty(logits.shape).exponential_(generator=generator).log().to(logits.device)
        return logits.float() - temperature * noise

    with quiet_transformers():
        whole = model.generate(
            input_ids=ids.to(model.device),
            attention_mask=mask.to(model.device),
            max_new_tokens=min(length, positions - width),
            eos_token_id=stops,
            pad_token_id=stops[0],
            logits_processor=[draw] if temperature else [],
            # The repository may ask for other ways to choose a token.
            do_sample=False,
            num_beams=1,
            repetition_penalty=1.0,
            use_cache=True,
        )
    rows = whole[:, width:].tolist()
    return [row[: next((n for n, token in enumerate(row) if token in stops), None)] for row in rows]
