"""Makes the operators known to both of torch's ONNX exporters, with no argument from the user."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.onnx import register_custom_op_symbolic  # type: ignore[attr-defined]

from roundel._bridge import onnx_exporter, private
from roundel.torch._operators.onnx.graph import Graph, Type, Value
from roundel.torch._operators.onnx.operators import Input, translate

_TYPES = {
    "Float": Type.FLOAT32,
    "Double": Type.FLOAT64,
    "Half": Type.FLOAT16,
    "BFloat16": Type.BFLOAT16,
}


def make_exportable(name: str, fake: Callable[..., Any]) -> Callable[..., Any]:
    """Have `roundel::name` translated or refused. Register the result as its fake kernel."""
    register_custom_op_symbolic(f"roundel::{name}", functools.partial(_for_torchscript, name), 1)
    onnx_exporter.when_loaded(functools.partial(_join_default_exporter, name))

    @functools.wraps(fake)
    def checked_fake(*arguments: Any, **keywords: Any) -> Any:
        if torch.onnx.is_in_onnx_export():
            _ = private.onnx_impl  # If torch lacks it, this export is the call that must say so.
        return fake(*arguments, **keywords)

    return checked_fake


def _join_default_exporter(name: str) -> None:
    if private.has("onnx_impl"):  # Exports that round nothing must go on without it.
        operator = getattr(torch.ops.roundel, name).default
        private.onnx_impl(operator, no_compile=True)(_for_onnxscript(name))


def _for_onnxscript(name: str) -> Callable[..., Any]:
    from onnxscript import ir, opset18

    def emit(operator: str, *inputs: Any, **attributes: Any) -> Any:
        if operator == "Constant":
            attributes["value"] = ir.tensor(attributes["value"])
        return getattr(opset18, operator)(*inputs, **attributes)

    def translation(x: Any, *arguments: Any) -> Any:
        return _handles(translate(name, Input(Value(Graph(emit, 18), x), x.dtype), *arguments))

    return translation


def _for_torchscript(name: str, context: Any, x: Any, *_: Any) -> Any:
    def emit(operator: str, *inputs: Any, **attributes: Any) -> Any:
        if operator == "Constant":
            return context.op(operator, value_t=torch.from_numpy(attributes["value"]))
        return context.op(operator, *inputs, **{f"{key}_i": n for key, n in attributes.items()})

    # Schemes and flags are constants of the traced graph, and no other argument matters.
    traced, *others = context.original_node.inputs()
    dtype = _TYPES.get(x.type().scalarType() or traced.type().scalarType())
    first = Input(Value(Graph(emit, context.opset), x), dtype)
    rounded, *rest = translate(name, first, *(other.toIValue() for other in others))
    if traced.type().dim() == 0:  # This exporter infers the wrong rank for a Reshape to 0-d.
        rounded = rounded.apply("Squeeze")
    return _handles((rounded, *rest))


def _handles(outputs: tuple[Value, ...]) -> Any:
    return outputs[0].handle if len(outputs) == 1 else tuple(value.handle for value in outputs)
