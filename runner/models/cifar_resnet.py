"""The residual networks that He et al. (2015, section 4.2) made for CIFAR-10."""

from torch import Tensor, nn
from torch.nn import functional

from runner.errors import RequestError
from runner.models.traits import built_in


def _convolve(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(convolution.weight, nonlinearity="relu")
    return [convolution, nn.BatchNorm2d(outputs)]


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.added = outputs - inputs
        first = _convolve(inputs, outputs, stride=2 if self.added else 1)
        self.branch = nn.Sequential(*first, nn.ReLU(), *_convolve(outputs, outputs))

    def forward(self, images: Tensor) -> Tensor:
        # The paper's option A: a shortcut without weights takes every other pixel and adds empty channels.
        shortcut = (
            functional.pad(images[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.added)) if self.added else images
        )
        return functional.relu(self.branch(images) + shortcut)


@built_in(images="square")
def cifar_resnet(in_channels: int, num_classes: int, depth: int = 20) -> nn.Module:
    if depth < 8 or depth % 6 != 2:
        raise RequestError(f"model.depth={depth} must be 6n + 2: 8, 14, 20, 32, 44, 56 or 110, for example.")
    widths = [16, *(width for width in (16, 32, 64) for _ in range(depth // 6))]
    return nn.Sequential(
        *_convolve(in_channels, 16),
        nn.ReLU(),
        *map(Block, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, num_classes),
    )
