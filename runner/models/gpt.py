"""A decoder-only transformer in the shape of GPT-2: pre-norm blocks, learned positions, a tied head."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from runner.errors import RequestError
from runner.models.traits import built_in

_WEIGHT_STD = 0.02


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, bias: bool) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.inward = nn.Linear(width, 3 * width, bias=bias)
        self.outward = nn.Linear(width, width, bias=bias)

    def forward(self, states: Tensor) -> Tensor:
        # Queries, keys and values each have the shape (batch, head, position, feature).
        split = self.inward(states).unflatten(-1, (3 * self.heads, -1)).transpose(1, 2)
        query, key, value = split.chunk(3, dim=1)
        dropout = self.dropout if self.training else 0.0
        mixed = functional.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True)
        result: Tensor = self.outward(mixed.transpose(1, 2).flatten(2))
        return result


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, bias: bool, residual_std: float) -> None:
        super().__init__()
        attention = Attention(width, heads, dropout, bias)
        widen, narrow = nn.Linear(width, 4 * width, bias=bias), nn.Linear(4 * width, width, bias=bias)
        self.attend = nn.Sequential(nn.LayerNorm(width, bias=bias), attention, nn.Dropout(dropout))
        self.think = nn.Sequential(
            nn.LayerNorm(width, bias=bias), widen, nn.GELU(), narrow, nn.Dropout(dropout)
        )
        for layer in (attention.inward, attention.outward, widen, narrow):
            nn.init.normal_(
                layer.weight, std=residual_std if layer in (attention.outward, narrow) else _WEIGHT_STD
            )
            if bias:
                nn.init.zeros_(layer.bias)

    def forward(self, states: Tensor) -> Tensor:
        states = states + self.attend(states)
        result: Tensor = states + self.think(states)
        return result


@built_in()
class GPT(nn.Module):
    def __init__(
        self, num_classes: int, context: int, layers: int, heads: int, width: int, dropout: float, bias: bool
    ) -> None:
        super().__init__()
        if width % heads:
            raise RequestError(f"model.width={width} must be a multiple of model.heads={heads}.")
        self.tokens = nn.Embedding(num_classes, width)
        nn.init.normal_(self.tokens.weight, std=_WEIGHT_STD)
        self.positions = nn.Parameter(torch.randn(context, width) * _WEIGHT_STD)
        self.dropout = nn.Dropout(dropout)
        # Every block adds to the residual stream twice. This keeps its variance the same at any depth.
        residual_std = _WEIGHT_STD / math.sqrt(2 * layers)
        self.blocks = nn.Sequential(
            *(Block(width, heads, dropout, bias, residual_std) for _ in range(layers))
        )
        self.norm = nn.LayerNorm(width, bias=bias)

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.dropout(self.tokens(tokens) + self.positions[: tokens.shape[1]])
        return functional.linear(self.norm(self.blocks(states)), self.tokens.weight)
