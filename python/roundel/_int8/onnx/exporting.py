"""A converted graph as an ONNX model of QuantizeLinear and DequantizeLinear pairs.

Every code is written as uint8, a signed one with 128 added to it and to its zero point. On x86
without VNNI, onnxruntime sums pairs of uint8 x int8 products in a saturating int16; its
uint8 x uint8 kernels are exact on every CPU.
"""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from roundel import _core
from roundel._int8.graph import Graph, Node
from roundel._int8.network import Network
from roundel._int8.onnx import formulas
from roundel._int8.onnx.runtime import serialized
from roundel._int8.onnx.values import Names
from roundel.io.output import atomic

_OPSET = 19  # The first with dilated average pools.
_IR_VERSION = 9


class _Codes(NamedTuple):
    """A uint8 tensor of the ONNX graph, with the names of its scale and zero point."""

    name: str
    scale: str
    zero_point: str


def export_onnx(model: Network, path: str | os.PathLike[str]) -> None:
    """Write a model to `path`, whole or not at all."""
    content = serialized(
        _Writer(model._graph, *map(model._names_of, (model._inputs, model._outputs))).model()
    )
    with atomic.new_file(Path(path), replace=True) as file:
        file.write(content)


def _shift(node: Node) -> int:
    assert node.grid is not None
    return 128 if node.grid.min < 0 else 0


def _scale(node: Node) -> float:
    assert node.grid is not None
    return node.grid.scale


def _span(node: Node) -> tuple[float, float]:
    """The least and the largest value that a node can give, widened to hold 0."""
    assert node.grid is not None
    low, high = (_scale(node) * (code - node.grid.zero_point) for code in (node.low, node.high))
    return min(low, 0.0), max(high, 0.0)


class _Writer:
    def __init__(self, graph: Graph, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.nodes = list(graph)
        self.written: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.codes: dict[int, _Codes] = {}
        self.floats: dict[int, str] = {}
        self.names = Names()
        self.stem = ""
        self.ports = {"input": self._ports("input", inputs)}
        self.ports["output"] = self._ports("output", outputs)

    def _ports(self, op: str, names: Sequence[str]) -> dict[int, str]:
        indices = [index for index, node in enumerate(self.nodes) if node.op == op]
        return {index: self.names.unique(name) for index, name in zip(indices, names, strict=True)}

    def model(self) -> onnx.ModelProto:
        for index, node in enumerate(self.nodes):
            self.stem = node.name or f"{node.op}_{index}"
            if node.op == "output":
                name, (source,) = self.ports["output"][index], node.inputs
                read = self.codes.get(source) or [self.floats[source]]
                op = "DequantizeLinear" if source in self.codes else "Identity"
                self.written.append(helper.make_node(op, read, [name], name))
            elif node.op == "input":
                self.floats[index] = self.ports["input"][index]
            elif node.op == "dequantize":
                self.codes[index] = self.codes[node.inputs[0]]
            elif node.grid:
                self.codes[index] = self._finish(node, _OPERATORS[node.op](self, node))
            else:
                values = _FLOAT_OPERATORS[node.op](self, node)
                self.floats[index] = _with_function(self, node.function, values)
        inputs, outputs = (
            [
                helper.make_tensor_value_info(
                    name, TensorProto.FLOAT, ["batch", *self.nodes[index].shape[1:]]
                )
                for index, name in ports.items()
            ]
            for ports in self.ports.values()
        )
        return helper.make_model(
            helper.make_graph(self.written, "int8", inputs, outputs, self.constants),
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
            producer_name="roundel",
            producer_version=_core.version(),
        )

    def emit(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = self.names.unique(f"{self.stem}/{op}")
        self.written.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def constant(self, role: str, values: Any, dtype: Any = np.int64) -> str:
        name = self.names.unique(f"{self.stem}/{role}")
        self.constants.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def grid(self, scale: Any, zero_point: Any) -> tuple[str, str]:
        return (
            self.constant("scale", scale, np.float32),
            self.constant("zero_point", zero_point, np.uint8),
        )

    def grid_of(self, node: Node) -> tuple[str, str]:
        assert node.grid is not None
        return self.grid(node.grid.scale, node.grid.zero_point + _shift(node))

    def read(self, index: int) -> str:
        """A node's values. Each reader gets its own DequantizeLinear, to fuse with."""
        return self.floats.get(index) or self.emit("DequantizeLinear", *self.codes[index])

    def rounded(self, values: str, grid: Sequence[str]) -> str:
        return self.emit("DequantizeLinear", self.emit("QuantizeLinear", values, *grid), *grid)

    def _finish(self, node: Node, values: str) -> _Codes:
        grid = self.grid_of(node)
        codes = self.emit("QuantizeLinear", values, *grid)
        low, high = node.low + _shift(node), node.high + _shift(node)
        # A float Relu or Clip before the QuantizeLinear would keep the whole layer in float.
        if (low, high) != (0, 255) and node.op not in _WITHIN_RANGE:
            limits = self.constant("low", low, np.uint8), self.constant("high", high, np.uint8)
            codes = self.emit("Clip", codes, *limits)
        return _Codes(codes, *grid)


def _is_negated(writer: _Writer, node: Node) -> bool:
    """onnxruntime would quantize the float weights of a layer that reads a DequantizeLinear."""
    return node.weights is not None and node.inputs[0] in writer.codes


def _filter_input(writer: _Writer, node: Node) -> str:
    x = writer.read(node.inputs[0])
    return writer.emit("Neg", x) if _is_negated(writer, node) else x


def _parameters(writer: _Writer, node: Node, window: tuple[int, ...] = ()) -> list[str]:
    if node.weights is not None:
        weights = -node.weights if _is_negated(writer, node) else node.weights
        return [
            writer.constant("weight", weights, np.float32),
            writer.constant("bias", node.bias, np.float32),
        ]
    assert node.weight_codes is not None
    assert node.weight_scales is not None
    scales = node.weight_scales
    weights = node.weight_codes.reshape(node.weight_codes.shape + window)
    codes = writer.constant("weight", weights.view(np.uint8) ^ 0x80, np.uint8)
    grid = writer.grid(scales, np.full(len(scales), 128))
    names = [writer.emit("DequantizeLinear", codes, *grid, axis=0)]
    if node.bias_codes is not None:
        steps = scales * np.float32(_scale(writer.nodes[node.inputs[0]]))
        bias = writer.constant("bias", node.bias_codes, np.int32)
        step = writer.constant("bias_scale", steps, np.float32)
        names.append(writer.emit("DequantizeLinear", bias, step, axis=0))
    return names


def _product_grid(writer: _Writer, node: Node) -> tuple[str, str]:
    """The grid of a layer's output, before any residual is added.

    onnxruntime fuses a layer only if its output is quantized at once. Past the ends of this grid,
    the sum is clamped whatever the residual holds, so nothing is lost there.
    """
    if len(node.inputs) == 1:
        return writer.grid_of(node)
    (low, high), (least, most) = _span(node), _span(writer.nodes[node.inputs[1]])
    # One code is spare, so that both ends are in range once the zero point is whole.
    scale = ((high - low) + (most - least)) / 254 or _scale(node)
    return writer.grid(scale, math.ceil((most - low) / scale))


def _with_residual(writer: _Writer, node: Node, output: str) -> str:
    if len(node.inputs) == 1:
        return output
    if node.grid:
        output = writer.rounded(output, _product_grid(writer, node))
    return writer.emit("Add", output, writer.read(node.inputs[1]))


def _window(node: Node) -> dict[str, Any]:
    axes = len(node.shape) - 2
    attributes = {
        "kernel_shape": node.window[:axes],
        "strides": node.stride[:axes],
        "pads": (*node.pad_before[:axes], *node.pad_after[:axes]),
    }
    if max(node.dilation[:axes]) > 1:
        attributes["dilations"] = node.dilation[:axes]
    return attributes


def _convolution(writer: _Writer, node: Node) -> str:
    inputs = _filter_input(writer, node), *_parameters(writer, node)
    output = writer.emit("Conv", *inputs, group=node.groups, **_window(node))
    return _with_residual(writer, node, output)


def _linear(writer: _Writer, node: Node) -> str:
    x = _filter_input(writer, node)
    if len(node.shape) == 2:
        output = writer.emit("Gemm", x, *_parameters(writer, node), transB=1)
        return _with_residual(writer, node, output)
    if node.grid is None:
        weights, bias = _parameters(writer, node)
        output = writer.emit("MatMul", x, writer.emit("Transpose", weights))
        return _with_residual(writer, node, writer.emit("Add", output, bias))
    # MatMul has no bias, and an Add after it would round once more; so this is a 1-D convolution.
    before, after = writer.codes[node.inputs[0]][1:], _product_grid(writer, node)
    rows = writer.constant("shape", [0, -1, writer.nodes[node.inputs[0]].shape[-1]])
    x = writer.rounded(writer.emit("Reshape", x, rows), before)
    x = writer.rounded(writer.emit("Transpose", x, perm=[0, 2, 1]), before)
    x = writer.rounded(writer.emit("Conv", x, *_parameters(writer, node, (1,))), after)
    x = writer.rounded(writer.emit("Transpose", x, perm=[0, 2, 1]), after)
    x = writer.emit("Reshape", x, writer.constant("shape", [0, *node.shape[1:]]))
    return _with_residual(writer, node, x)


def _pool(writer: _Writer, node: Node) -> str:
    x, window = writer.read(node.inputs[0]), _window(node)
    pads, axes = window["pads"], len(node.shape) - 2
    is_max = node.op == "max_pool"
    if any(pad >= size for pad, size in zip(pads, 2 * window["kernel_shape"], strict=True)):
        # onnxruntime refuses so much padding as an attribute.
        if not (is_max or node.count_padding):
            raise ValueError(
                f"node {writer.stem!r}: onnxruntime cannot average with padding {pads} that is "
                f"not counted and is as wide as the window {window['kernel_shape']}"
            )
        widths = writer.constant("pads", [0, 0, *pads[:axes], 0, 0, *pads[axes:]])
        # Not -inf, which no code stands for.
        least = _span(writer.nodes[node.inputs[0]])[0] - _scale(node) if node.grid else -np.inf
        fill = least if is_max else 0
        x = writer.emit("Pad", x, widths, writer.constant("fill", fill, np.float32))
        del window["pads"]
    if is_max:
        return writer.emit("MaxPool", x, **window)
    window["count_include_pad"] = int(node.count_padding)
    if "dilations" not in window:
        return writer.emit("AveragePool", x, **window)
    # onnxruntime would fuse this into a QLinearAveragePool, and then refuse its dilations.
    return writer.emit("Neg", writer.emit("AveragePool", writer.emit("Neg", x), **window))


def _resize(writer: _Writer, node: Node) -> str:
    x, before = writer.read(node.inputs[0]), writer.nodes[node.inputs[0]].shape
    sizes = list(zip(before, node.shape, strict=True))
    if all(new % old == 0 for old, new in sizes):
        scales = writer.constant("scales", [new // old for old, new in sizes], np.float32)
        rule = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return writer.emit("Resize", x, "", scales, mode="nearest", **rule)
    # Resize divides by a float32 ratio, which can land one index short.
    changed = [axis for axis, (old, new) in enumerate(sizes) if old != new]
    for axis in changed:
        old, new = sizes[axis]
        x = writer.emit("Gather", x, writer.constant("at", np.arange(new) * old // new), axis=axis)
        if node.grid and axis != changed[-1]:
            x = writer.rounded(x, writer.grid_of(node))
    return x


def _slice(writer: _Writer, node: Node) -> str:
    fields = ("start", "stop", "axis", "step")
    bounds = [writer.constant(field, [getattr(node, field)]) for field in fields]
    return writer.emit("Slice", writer.read(node.inputs[0]), *bounds)


def _rescale(writer: _Writer, node: Node) -> str:
    """A product with a constant, even with 1.

    onnxruntime would merge two bare pairs in a row into one on a grid of its own making.
    """
    factor = node.factor if node.op == "scale" else 1.0
    code = writer.constant("factor", 1 + np.sign(factor), np.uint8)
    constant = writer.emit("DequantizeLinear", code, *writer.grid(abs(factor) or 1.0, 1))
    return writer.emit("Mul", writer.read(node.inputs[0]), constant)


def _table(writer: _Writer, node: Node) -> str:
    assert node.table is not None
    by_code = np.roll(node.table.view(np.uint8), _shift(writer.nodes[node.inputs[0]]))
    table = writer.constant("table", by_code ^ _shift(node), np.uint8)
    values = writer.emit("DequantizeLinear", table, *writer.grid_of(node))
    at = writer.emit("Cast", writer.codes[node.inputs[0]].name, to=TensorProto.INT32)
    return writer.emit("Gather", values, at)


def _with_function(writer: _Writer, function: str | None, x: str) -> str:
    if function == "relu6":
        limits = writer.constant("low", 0, np.float32), writer.constant("high", 6, np.float32)
        return writer.emit("Clip", x, *limits)
    return writer.emit("Relu", x) if function else x


def _formula(writer: _Writer, node: Node) -> str:
    values: list[str] = []
    for primitive, a, b, constant in node.formula:
        if primitive == "argument":
            value = writer.read(node.inputs[0])
        elif primitive == "constant":
            value = writer.constant("number", constant, np.float32)
        elif primitive == "greater":
            is_greater = writer.emit("Greater", values[a], values[b])
            value = writer.emit("Cast", is_greater, to=TensorProto.FLOAT)
        else:
            op = _PRIMITIVES[primitive]
            value = writer.emit(op, values[a], *([values[b]] if op in formulas.BINARY else []))
        values.append(value)
    return values[-1]


_PRIMITIVES = {primitive: op for op, primitive in (formulas.UNARY | formulas.BINARY).items()}

_Operator = Callable[[_Writer, Node], str]


def _plain(op: str, **fields: str) -> _Operator:
    """An ONNX operator on all the inputs, whose attributes are fields of the node."""

    def write(writer: _Writer, node: Node) -> str:
        attributes = {name: getattr(node, field) for name, field in fields.items()}
        return writer.emit(op, *map(writer.read, node.inputs), **attributes)

    return write


_OPERATORS: dict[str, _Operator] = {
    "quantize": lambda writer, node: writer.read(node.inputs[0]),
    "convolution": _convolution,
    "linear": _linear,
    "add": _plain("Add"),
    "multiply": _plain("Mul"),
    "concat": _plain("Concat", axis="axis"),
    "max_pool": _pool,
    "average_pool": _pool,
    "global_pool": _plain("GlobalAveragePool"),
    "reshape": lambda writer, node: writer.emit(
        "Reshape", writer.read(node.inputs[0]), writer.constant("shape", [0, *node.shape[1:]])
    ),
    "transpose": lambda writer, node: writer.emit(
        "Transpose", writer.read(node.inputs[0]), perm=node.order[: len(node.shape)]
    ),
    "slice": _slice,
    "resize": _resize,
    "scale": _rescale,
    "relu": _rescale,
    "relu6": _rescale,
    "requantize": _rescale,
    "table": _table,
}

_FLOAT_OPERATORS: dict[str, _Operator] = {
    **_OPERATORS,
    "scale": lambda writer, node: writer.emit(
        "Mul", writer.read(node.inputs[0]), writer.constant("factor", node.factor, np.float32)
    ),
    "relu": _plain("Relu"),
    "relu6": lambda writer, node: _with_function(writer, "relu6", writer.read(node.inputs[0])),
    "requantize": _plain("Identity"),
    "table": _formula,
}

# These only give codes that were already clamped.
_WITHIN_RANGE = {"concat", "max_pool", "reshape", "transpose", "slice", "resize", "table"}
