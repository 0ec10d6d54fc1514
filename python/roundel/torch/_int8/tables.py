"""Functions of one value: which calls are such, and which of them cannot be negative."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from roundel.torch._int8.program import EVAL, Call, Mode, Values
from roundel.torch._int8.tracing.capture import operator_name

_NEVER_NEGATIVE = {"abs", "hardsigmoid", "relu", "relu6", "sigmoid", "square"}
# Each is finite at every code, which log, sqrt and their like are not.
_TOTAL = _NEVER_NEGATIVE | {
    *("add", "sub", "rsub", "mul", "neg", "clamp", "clip", "clamp_min", "clamp_max", "threshold"),
    *("celu", "elu", "selu", "gelu", "silu", "mish", "softplus", "log_sigmoid", "hardswish"),
    *("leaky_relu", "prelu", "hardtanh", "tanh", "hardshrink", "softshrink", "erf", "sin", "cos"),
}
# Not clone, which may be of a tensor that has been written in place.
_KEEP_SIGN = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose"),
    *("slice", "select", "contiguous", "dropout", "feature_dropout", "mean"),
    *("max_pool1d", "max_pool2d", "avg_pool1d", "avg_pool2d", "adaptive_avg_pool2d"),
}


@dataclass(frozen=True)
class Table:
    """Calls that compute a function of the value `source`, with `constants` of one element."""

    source: str
    calls: tuple[Call, ...]
    constants: tuple[str, ...]

    def __call__(self, x: Tensor, values: Values, mode: Mode = EVAL) -> Tensor:
        local = {key: values[key].to(x.dtype).reshape(()) for key in self.constants}
        local[self.source] = x
        for call in self.calls:
            local[call.key] = x = call(local, mode)
        return x

    def entries(self, x: Tensor, values: Values) -> Tensor:
        """Through float64: in float32, torch's last bit depends on a value's place in `x`."""
        return self(x.double(), values).float()


def is_elementwise(node: fx.Node) -> bool:
    name = operator_name(node)
    if name == "pow":
        return _is_number(node.args[1], lambda power: power >= 1 and power == int(power))
    if name == "div":
        return node.kwargs.get("rounding_mode") is None and _is_never_zero(node.args[1])
    return name in _TOTAL


def _is_number(value: Any, test: Callable[[float], bool]) -> bool:
    return isinstance(value, int | float) and test(value)


def _is_never_zero(value: Any) -> bool:
    if isinstance(value, fx.Node) and operator_name(value) == "add" and not value.kwargs:
        return is_non_negative(value.args[0]) and _is_number(value.args[1], lambda x: x > 0)
    return _is_number(value, lambda x: x != 0)


def is_non_negative(value: Any, depth: int = 8) -> bool:
    """Whether the last few calls prove it. The library infers the rest, inside its graphs."""
    if not isinstance(value, fx.Node):
        return _is_number(value, lambda x: x >= 0)
    name, args = operator_name(value), value.args
    if name in _NEVER_NEGATIVE or name in ("softmax", "exp", "sqrt"):
        return True
    if name == "softplus":
        return len(args) < 2 or _is_number(args[1], lambda beta: beta > 0)
    if name in ("hardtanh", "clamp", "clip", "clamp_min"):
        bounds = [bound for bound in args[2:] if bound is not None]
        return len(args) > 1 and all(_is_number(x, lambda x: x >= 0) for x in (args[1], *bounds))
    if name == "pow":
        return _is_number(args[1], lambda power: power % 2 == 0)
    if name in ("add", "mul", "div") and not value.kwargs:
        return depth > 0 and all(is_non_negative(arg, depth - 1) for arg in args)
    return name in _KEEP_SIGN and depth > 0 and is_non_negative(args[0], depth - 1)


def is_single(constant: object) -> bool:
    return isinstance(constant, torch.Tensor) and constant.numel() == 1
