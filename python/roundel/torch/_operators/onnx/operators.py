"""What each registered operator becomes. A translation takes the operator's own arguments."""

from typing import Any, NamedTuple, NoReturn

from roundel._scheme import Scheme
from roundel.torch._operators.onnx.graph import Type, Value
from roundel.torch._operators.onnx.schemes import round_to_scheme

_LEAST_OPSET = 14


class Input(NamedTuple):
    """An operator's first argument, with ONNX's number for its type if the exporter knows it."""

    value: Value
    dtype: int | None


def translate(name: str, x: Input, *arguments: Any) -> tuple[Value, ...]:
    """The outputs of `roundel::name`."""
    if name == "round":
        return (_round(x, Scheme(arguments[0])),)
    if name == "quantizer":
        return _quantizer(x, *arguments)
    if name.startswith("quantized_"):
        _refuse(name, "no ONNX operator reads its packed weights", "export the float model")
    schemes = dict.fromkeys(str(Scheme(text)) for text in arguments if isinstance(text, str))
    _refuse(
        f"{name} with {' and '.join(schemes)}",
        "no ONNX operator rounds its partial sums",
        "load the weights into plain layers, such as nn.Linear and nn.Conv2d, and export those",
    )


def _round(x: Input, scheme: Scheme) -> Value:
    if scheme.rounding == "stochastic":
        _refuse(
            scheme,
            "ONNX's random operators do not draw the bits of stochastic rounding",
            "export with a deterministic mode, such as rounding=nearest",
        )
    if scheme.scale == "mse":
        _refuse(
            scheme,
            "the graph would have to hold the search of scale=mse",
            "round the weights before the export, and give activations scale=absmax",
        )
    if (opset := x.value.graph.opset) < _LEAST_OPSET:
        _refuse(scheme, f"opset {opset} is too old", f"pass opset_version={_LEAST_OPSET} or more")
    if x.dtype not in (Type.FLOAT32, Type.FLOAT64, Type.FLOAT16, Type.BFLOAT16):
        _refuse(
            scheme,
            "the exporter does not know its input to be float32, float64, float16 or bfloat16",
            "export the module itself, not a scripted one, on inputs of those types",
        )
    return round_to_scheme(x.value, Type(x.dtype), scheme)


def _quantizer(
    x: Input, forward: str | None, backward: str | None, seed: Any, masked: bool
) -> tuple[Value, Value]:
    """Met only in a program traced earlier: while exporting, a Quantizer calls `round`."""
    if masked:
        _refuse(
            f"a traced Quantizer({forward and str(Scheme(forward))!r}, zero_clipped_gradient=True)",
            "the graph would have to hold its clip mask",
            "give torch.onnx.export the module itself",
        )
    no_mask = x.value.graph.integers()
    rounded = x.value.apply("Identity") if forward is None else _round(x, Scheme(forward))
    return rounded, no_mask.equals(no_mask)


def _refuse(what: object, reason: str, remedy: str) -> NoReturn:
    raise ValueError(f"cannot export {what} to ONNX, because {reason}: {remedy}")
