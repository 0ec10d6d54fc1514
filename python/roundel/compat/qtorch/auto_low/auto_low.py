"""Both functions choose layers by exact class, from the families in `LAYERS_TYPES`."""

import copy
import glob
from collections.abc import Iterable

from torch import Tensor, nn

import roundel.torch
from roundel.compat.qtorch._checks import ArgumentError
from roundel.compat.qtorch.number import Number
from roundel.compat.qtorch.quant import Quantizer
from roundel.torch._simulate.forward import lowering_of

__all__ = ["lower", "sequential_lower"]


def _classes(names: str, endings: str = "") -> list[type[nn.Module]]:
    return [getattr(nn, name + end) for name in names.split() for end in endings.split() or [""]]


LAYERS_TYPES = {
    "conv": _classes("Conv ConvTranspose", "1d 2d 3d") + _classes("Fold Unfold"),
    "linear": _classes("Bilinear Linear"),
    "pool": _classes("AdaptiveAvgPool AdaptiveMaxPool AvgPool MaxPool MaxUnpool", "1d 2d 3d")
    + _classes("FractionalMaxPool2d LPPool1d LPPool2d"),
    "pad": _classes("ConstantPad ReflectionPad ReplicationPad", "1d 2d")
    + _classes("ConstantPad3d ZeroPad2d"),
    "activation": _classes(
        "ELU Hardshrink Hardtanh LeakyReLU LogSigmoid LogSoftmax PReLU RReLU ReLU ReLU6 SELU "
        "Sigmoid Softmax Softmax2d Softmin Softplus Softshrink Softsign Tanh Tanhshrink Threshold"
    ),
    "normalization": _classes("BatchNorm InstanceNorm", "1d 2d 3d")
    + _classes("Group Layer LocalResponse", "Norm"),
    "dropout": _classes("AlphaDropout Dropout Dropout2d Dropout3d"),
    "loss": _classes(
        "BCE BCEWithLogits CrossEntropy HingeEmbedding KLDiv L1 MSE MarginRanking "
        "MultiLabelMargin MultiLabelSoftMargin MultiMargin NLL PoissonNLL SmoothL1 SoftMargin "
        "TripletMargin",
        "Loss",
    ),
}


def _chosen_classes(layer_types: Iterable[str]) -> set[type[nn.Module]]:
    if isinstance(layer_types, str):
        raise ArgumentError(f"layer_types is {layer_types!r:.60}, but must be a list of names")
    classes = set()
    for family in layer_types:
        if family not in LAYERS_TYPES:
            known = ", ".join(LAYERS_TYPES)
            raise ArgumentError(f"the layer type {family!r:.60} is not one of {known}")
        classes.update(LAYERS_TYPES[family])
    return classes


class _Both(roundel.torch.Quantizer):
    """A second `lower` adds to the first here, where Roundel's own would replace it."""

    def __init__(self, first: roundel.torch.Quantizer, second: Quantizer) -> None:
        super().__init__()
        self.stages = nn.Sequential(first, second)

    def forward(self, x: Tensor) -> Tensor:
        rounded: Tensor = self.stages(x)
        return rounded


def lower(
    model: nn.Module,
    layer_types: Iterable[str] = [],
    forward_number: Number | None = None,
    backward_number: Number | None = None,
    forward_rounding: str = "stochastic",
    backward_rounding: str = "stochastic",
) -> None:
    """Make the chosen layers round their outputs and errors, in place. Keys stay as they are."""
    quantizer = Quantizer(forward_number, backward_number, forward_rounding, backward_rounding)
    classes = _chosen_classes(layer_types)
    chosen = {name: module for name, module in model.named_modules() if type(module) in classes}
    if not chosen:
        return
    earlier = {
        module: lowering.roles.get("outputs")
        for module in chosen.values()
        if (lowering := lowering_of(module)) is not None
    }
    roundel.torch.lower(model, names=map(glob.escape, chosen), outputs=quantizer)
    for module, first in earlier.items():
        if first is not None:
            if not isinstance(first, roundel.torch.Quantizer):
                first = roundel.torch.Quantizer(first)
            roundel.torch.lower(module, names="", outputs=_Both(first, quantizer))


def sequential_lower(
    model: nn.Module,
    layer_types: Iterable[str] = [],
    forward_number: Number | None = None,
    backward_number: Number | None = None,
    forward_rounding: str = "stochastic",
    backward_rounding: str = "stochastic",
) -> nn.Module:
    """A deep copy of `model` in which each chosen layer is `Sequential(layer, quantizer)`."""
    quantizer = Quantizer(forward_number, backward_number, forward_rounding, backward_rounding)
    classes = _chosen_classes(layer_types)
    root = nn.Sequential(copy.deepcopy(model))
    for parent in list(root.modules()):
        # Not named_children, which skips the second use of a layer.
        for name, child in list(parent._modules.items()):
            if child is not None and type(child) in classes:
                parent.add_module(name, nn.Sequential(child, quantizer))
    return root[0]
