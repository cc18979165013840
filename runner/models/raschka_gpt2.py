"""GPT-2 as the spam classifier of Raschka's "Build a Large Language Model (From Scratch)".

It differs from transformers' own classifier. The head has a bias, and reads the last position of a text that
is padded to `context`, with no attention mask. Query, key and value are separate layers, for LoRA.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.common.hub import explaining
from runner.models.traits import built_in
from runner.spec.fine_tuning import HfOptions


class SeparateProjections(nn.Module):
    def __init__(self, fused: Any) -> None:
        super().__init__()
        width = len(fused.weight)
        self.query, self.key, self.value = (nn.Linear(width, width, device="meta") for _ in range(3))
        for layer, weight, bias in zip(
            self.children(), fused.weight.T.chunk(3), fused.bias.chunk(3), strict=True
        ):
            layer.weight, layer.bias = nn.Parameter(weight.contiguous()), nn.Parameter(bias.clone())

    def forward(self, states: Tensor) -> Tensor:
        return torch.cat([self.query(states), self.key(states), self.value(states)], dim=-1)


class LastPositionClassifier(nn.Module):
    head_names, fresh_weights = ("head",), ("head.weight", "head.bias")

    def __init__(self, transformer: Any, head: nn.Module, context: int) -> None:
        super().__init__()
        self.transformer, self.head, self.context = transformer, head, context
        for block in transformer.h:
            block.attn.c_attn = SeparateProjections(block.attn.c_attn)

    def get_output_embeddings(self) -> None:
        """It has no head for the vocabulary."""

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        end = self.transformer.config.eos_token_id
        padded = functional.pad(input_ids, (0, self.context - input_ids.shape[1]), value=end)
        logits: Tensor = self.head(self.transformer(padded, use_cache=False).last_hidden_state[:, -1])
        return logits


@built_in()
def build(
    num_classes: int, context: int, pretrained: bool = True, dtype: torch.dtype = torch.float32, **keys: Any
) -> nn.Module:
    options = HfOptions(**keys)
    config = options.load_config()
    head = nn.Linear(config.hidden_size, num_classes)  # The source draws it first, right after seeding.
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0.0
    with explaining(options.repo) as transformers:
        if pretrained:
            body = transformers.GPT2Model.from_pretrained(
                options.folder(weights=True), config=config, dtype=dtype
            )
        else:
            body = transformers.GPT2Model(config).to(dtype)
    return LastPositionClassifier(body, head, context).train()
