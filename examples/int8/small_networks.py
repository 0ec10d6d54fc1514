"""A residual network and a depthwise one, small enough to train in a minute or two on one core."""

import torch
from torch import Tensor, nn

CLASSES = 10


def convolution(
    inputs: int, outputs: int, size: int = 3, stride: int = 1, groups: int = 1
) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
    )


class Residual(nn.Module):
    """ResNet's basic block."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = convolution(inputs, outputs, stride=stride)
        self.second = convolution(outputs, outputs)
        same = inputs == outputs and stride == 1
        self.shortcut = nn.Identity() if same else convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.second(self.first(x).relu()) + self.shortcut(x)
        return y.relu()


class Inverted(nn.Module):
    """MobileNetV2's block: widen, filter each channel alone, and narrow with no activation."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        wide = 3 * inputs
        self.adds = inputs == outputs and stride == 1
        self.layers = nn.Sequential(
            convolution(inputs, wide, 1),
            nn.ReLU6(),
            convolution(wide, wide, stride=stride, groups=wide),
            nn.ReLU6(),
            convolution(wide, outputs, 1),
        )

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.layers(x)
        return x + y if self.adds else y


def _classifier(*layers: nn.Module, width: int) -> nn.Module:
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))
    # Depthwise convolutions train several times faster in this layout.
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model


def residual() -> nn.Module:
    blocks = Residual(16, 16, 1), Residual(16, 32, 2), Residual(32, 64, 2)
    return _classifier(convolution(1, 16, stride=2), nn.ReLU(), *blocks, width=64)


def depthwise() -> nn.Module:
    blocks = Inverted(16, 32, 2), Inverted(32, 32, 1), Inverted(32, 48, 2), Inverted(48, 48, 1)
    stem = convolution(1, 16, stride=2), nn.ReLU6()
    return _classifier(*stem, *blocks, convolution(48, 128, 1), nn.ReLU6(), width=128)
