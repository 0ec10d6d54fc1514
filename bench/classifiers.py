"""ResNet-50 and MobileNetV2 with random weights, so that timing them downloads nothing."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

import roundel
import roundel.torch
from roundel._int8.graph import Node

IMAGE = (3, 224, 224)
CLASSES = 1000


def _convolution(
    inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1
) -> list[nn.Module]:
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(layer.weight)
    return [layer, nn.BatchNorm2d(outputs)]


class _Sum(nn.Module):
    def __init__(self, branch: Sequence[nn.Module], shortcut: Sequence[nn.Module] = ()) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*branch), nn.Sequential(*shortcut)
        # Or the values, and their rounding errors, would double in every block.
        nn.init.constant_(self.branch.get_parameter(f"{len(branch) - 1}.weight"), 0.25)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.branch(x) + self.shortcut(x)
        return y


def _classifier(layers: Sequence[nn.Module], width: int) -> nn.Module:
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES)
    return nn.Sequential(*layers, *head).eval()


def resnet50() -> nn.Module:
    layers, inputs = [*_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks, first_stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for stride in [first_stride] + [1] * (blocks - 1):
            outputs = 4 * width
            branch = [*_convolution(inputs, width, 1), nn.ReLU()]
            branch += [*_convolution(width, width, 3, stride), nn.ReLU()]
            branch += _convolution(width, outputs, 1)
            shortcut = [] if inputs == outputs else _convolution(inputs, outputs, 1, stride)
            layers += [_Sum(branch, shortcut), nn.ReLU()]
            inputs = outputs
    return _classifier(layers, inputs)


def mobilenet_v2() -> nn.Module:
    layers, inputs = [*_convolution(3, 32, 3, 2), nn.ReLU6()], 32
    stages = (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)
    for outputs, blocks, first_stride in stages:
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = inputs if outputs == 16 else 6 * inputs
            branch = [] if wide == inputs else [*_convolution(inputs, wide, 1), nn.ReLU6()]
            branch += [*_convolution(wide, wide, 3, stride, wide), nn.ReLU6()]
            branch += _convolution(wide, outputs, 1)
            layers.append(_Sum(branch) if inputs == outputs else nn.Sequential(*branch))
            inputs = outputs
    return _classifier([*layers, *_convolution(inputs, 1280, 1), nn.ReLU6()], 1280)


NETWORKS: dict[str, Callable[[], nn.Module]] = {"resnet50": resnet50, "mobilenet-v2": mobilenet_v2}


def seeded(name: str) -> tuple[nn.Module, list[Tensor]]:
    """The network, and images of noise to calibrate it with."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return NETWORKS[name](), [torch.randn(1, *IMAGE) for _ in range(2)]


def to_int8(
    model: nn.Module, images: Sequence[Tensor], *, unsigned: bool = True
) -> roundel.Int8Model:
    """Calibrated by min-max. This fails if anything is left in float."""
    prepared = roundel.torch.prepare(model, images[0], unsigned=unsigned)
    roundel.torch.calibrate(prepared, images, method="minmax")
    return roundel.torch.convert(prepared).model


def operations(node: Node) -> int:
    """Two for each multiply-add, in one sample."""
    if node.weight_codes is None:
        return 0
    return 2 * math.prod(node.shape) * int(node.weight_codes[0].size)
