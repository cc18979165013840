"""runner's ResNet-20 and GPT as an MLX user would write them, with their layers in the same order."""

import mlx.core as mx
from mlx import nn


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.added = outputs - inputs
        self.branch = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride=2 if self.added else 1, padding=1, bias=False),
            nn.BatchNorm(outputs),
            nn.ReLU(),
            nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
            nn.BatchNorm(outputs),
        )

    def __call__(self, images: mx.array) -> mx.array:
        shortcut = mx.pad(images[:, ::2, ::2], [(0, 0)] * 3 + [(0, self.added)]) if self.added else images
        return nn.relu(self.branch(images) + shortcut)


def resnet(classes: int, depth: int) -> nn.Module:
    widths = [16, *(width for width in (16, 32, 64) for _ in range(depth // 6))]
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1, bias=False),
        nn.BatchNorm(16),
        nn.ReLU(),
        *map(ResidualBlock, widths, widths[1:]),
        lambda images: images.mean((1, 2)),
        nn.Identity(),
        nn.Linear(64, classes),
    )


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.inward, self.outward = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def __call__(self, states: mx.array) -> mx.array:
        split = mx.unflatten(self.inward(states), -1, (3 * self.heads, -1)).swapaxes(1, 2)
        query, key, value = mx.split(split, 3, axis=1)
        scale = query.shape[-1] ** -0.5
        mixed = mx.fast.scaled_dot_product_attention(query, key, value, scale=scale, mask="causal")
        return self.outward(mixed.swapaxes(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), Attention(width, heads))
        self.think = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def __call__(self, states: mx.array) -> mx.array:
        states = states + self.attend(states)
        return states + self.think(states)


class GPT(nn.Module):
    def __init__(self, classes: int, context: int, layers: int, heads: int, width: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(classes, width), mx.zeros((context, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)

    def __call__(self, tokens: mx.array) -> mx.array:
        return self.tokens.as_linear(self.norm(self.blocks(self.tokens(tokens) + self.positions)))
