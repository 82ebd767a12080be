"""Networks that map a batch of images to class scores."""

import math
from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional

from lightning_lockstep.errors import ConfigurationError


class MLP(nn.Module):
    """Fully connected layers. `MLP((784,), hidden=(2048, 2048))` is the benchmark's."""

    def __init__(self, input_shape: Sequence[int] = (1, 8, 8), classes: int = 10, hidden: Sequence[int] = (512, 512)):
        super().__init__()
        widths = [math.prod(input_shape), *hidden]
        self.body = nn.Sequential(nn.Flatten())
        for inputs, outputs in pairwise(widths):
            self.body.extend([nn.Linear(inputs, outputs), nn.ReLU()])
        self.head = nn.Linear(widths[-1], classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(images))


class LeNet(nn.Module):
    """LeNet-5, for images of 28 by 28. Others are resized."""

    SIZE = (28, 28)

    def __init__(self, input_shape: Sequence[int] = (1, 28, 28), classes: int = 10):
        super().__init__()
        # With ReLU or max pooling a rounding error can flip a branch, and two runs then drift apart. The original
        # tanh and average pooling are smooth, so runs that sum in another order stay together.
        self.body = nn.Sequential(
            nn.Conv2d(_channels("LeNet", input_shape), 6, 5, padding=2),
            nn.Tanh(),
            nn.AvgPool2d(2),
            nn.Conv2d(6, 16, 5),
            nn.Tanh(),
            nn.AvgPool2d(2),
            nn.Flatten(),
            nn.Linear(16 * 5 * 5, 120),
            nn.Tanh(),
            nn.Linear(120, 84),
            nn.Tanh(),
        )
        self.head = nn.Linear(84, classes)

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[-2:] != self.SIZE:
            images = functional.interpolate(images, self.SIZE, mode="bilinear")
        return self.head(self.body(images))


class ResNet(nn.Module):
    """A residual network of three stages, for small images.

    It normalises by groups: BatchNorm's result depends on how a batch is split, so strategies could not be compared.
    """

    def __init__(self, input_shape: Sequence[int] = (1, 28, 28), classes: int = 10, width: int = 16, blocks: int = 1):
        super().__init__()
        self.body = nn.Sequential(_convolution(_channels("ResNet", input_shape), width, 3), nn.SiLU())
        inputs = width
        for stage in range(3):
            for block in range(blocks):
                outputs = width * 2**stage
                self.body.append(_Residual(inputs, outputs, stride=2 if stage and not block else 1))
                inputs = outputs
        self.head = nn.Linear(inputs, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(images).mean(dim=(2, 3)))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int):
        super().__init__()
        self.branch = nn.Sequential(
            _convolution(inputs, outputs, 3, stride), nn.SiLU(), _convolution(outputs, outputs, 3)
        )
        self.shortcut = nn.Identity() if stride == 1 else _convolution(inputs, outputs, 1, stride)

    def forward(self, features: Tensor) -> Tensor:
        return functional.silu(self.branch(features) + self.shortcut(features))


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False),
        nn.GroupNorm(math.gcd(4, outputs), outputs),
    )


def _channels(network: str, input_shape: Sequence[int]) -> int:
    if len(input_shape) != 3:
        raise ConfigurationError(
            f"{network} needs images of shape (channels, height, width), and a sample has shape {tuple(input_shape)}. "
            "Use model=mlp for flat samples."
        )
    return input_shape[0]
