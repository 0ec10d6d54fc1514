"""Arithmetic and activations. Any expression in one tensor and single numbers is one table."""

from dataclasses import replace
from typing import Any

import numpy as np

from roundel._arrays import Array
from roundel._int8.graph import Grid
from roundel._int8.onnx import formulas
from roundel._int8.onnx.formulas import ARGUMENT, Term
from roundel._int8.onnx.values import Constant, Deferred, Reader, Site, Tensor, Value

_NEVER_NEGATIVE = {"Relu", "Sigmoid", "HardSigmoid", "Softplus", "Exp", "Abs", "Sqrt"}
_KEEPING_SIGN = {"Add", "Sum", "Mul", "Div", "Min", "Max", "Pow", "Tanh"}
_LONG = 512  # Primitives in a row.


def _is_cut(site: Site, name: str, function: Term) -> bool:
    """Whether a long expression ends here, so that no formula grows with the whole model."""
    computed = {
        each
        for each in site.node.input
        if each and not isinstance(site.translation.value(each), Constant)
    }
    return function.depth > _LONG and (name in site.translation.built or len(computed) == 1)


def _operands(site: Site) -> dict[str, Array | Deferred] | None:
    """The inputs by name, if each is a single number or a function of the same tensor."""
    operands: dict[str, Array | Deferred] = {}
    for at, name in enumerate(site.node.input):
        if not name:
            continue
        value = site.value(at)
        if isinstance(value, Constant):
            operands[name] = site.constant(at)
        elif (
            isinstance(value, Deferred)
            and value.function
            and not _is_cut(site, name, value.function)
        ):
            operands[name] = value
        else:
            operands[name] = Deferred(site.floats(at), site.shape(at), "", {}, name, ARGUMENT)
    computed = [value for value in operands.values() if isinstance(value, Deferred)]
    numbers = [value for value in operands.values() if not isinstance(value, Deferred)]
    if len({value.source for value in computed}) > 1:
        return None
    if any(value.size != 1 or value.ndim > len(computed[0].shape) for value in numbers):
        return None
    return operands


def _is_non_negative(site: Site, operands: dict[str, Array | Deferred]) -> bool:
    signs = {
        name: value.non_negative if isinstance(value, Deferred) else bool(value.item() >= 0)
        for name, value in operands.items()
    }
    if site.op == "Clip":
        return _limits(site)[0] >= 0
    if site.op == "Max":
        return any(signs.values())
    is_square = site.op == "Mul" and len(operands) == 1
    keeps = site.op in _KEEPING_SIGN and all(signs.values())
    return site.op in _NEVER_NEGATIVE or is_square or keeps


def _function(site: Site) -> Deferred:
    operands = _operands(site)
    if operands is None:
        raise ValueError("its inputs must be functions of one tensor, or single numbers")
    terms = [
        value.function or ARGUMENT if isinstance(value, Deferred) else formulas.number(value.item())
        for value in (operands[name] for name in site.node.input if name)
    ]
    if site.op in ("Relu", "Clip"):
        function = formulas.clipped(terms[0], *_limits(site))
    else:
        function = formulas.apply(site.op, terms, site.attribute)
    x = next(value for value in operands.values() if isinstance(value, Deferred))
    return Deferred(
        x.source, x.shape, "table", {}, site.name, function, _is_non_negative(site, operands)
    )


def look_up(site: Site) -> Value:
    """A Gather from a constant, by the codes of a tensor."""
    table, codes = site.constant(0), site.tensor(1)
    grid = codes.grid
    if grid is None or table.shape != (256,) or table.dtype != np.float32:
        raise ValueError("it must look up 256 float32 values by the codes of a QuantizeLinear")

    def evaluate(x: Array) -> Array:
        at = np.clip(np.rint(x / np.float32(grid.scale)) + grid.zero_point, grid.min, grid.max)
        return np.asarray(table[at.astype(np.int64)])

    source = site.translation.rounded(codes, site.name)
    return site.add("table", [source], evaluate=evaluate, non_negative=bool(table.min() >= 0))


def _is_function(value: Value) -> bool:
    return isinstance(value, Deferred) and value.function is not None


def _limits(site: Site) -> tuple[float, float]:
    if site.op == "Relu":
        return 0, np.inf
    low = site.constant(1).item() if site.has(1) else -np.inf
    return low, site.constant(2).item() if site.has(2) else np.inf


def _clip(site: Site) -> Value:
    value, (low, high) = site.value(0), _limits(site)
    if isinstance(value, Tensor) and (grid := value.grid) is not None:
        low, high = int(max(low, grid.min)), int(min(high, grid.max))
        return Tensor(value.node, Grid(grid.scale, grid.zero_point, low, high))
    unbounded = high >= float(np.finfo(np.float32).max)
    if low == 0 and (unbounded or high == 6) and not _is_function(value):
        return site.add("relu" if unbounded else "relu6", [site.floats()])
    return _function(site)


def _affine(site: Site, position: int, values: Array, axis: int) -> tuple[str, dict[str, Any]]:
    """The operator that combines the input at `position` with `values`, which lie along `axis`."""
    if site.op in ("Add", "Sum") or (site.op, position) == ("Sub", 0):
        return "bias", {"bias": -values if site.op == "Sub" else values, "axis": axis}
    if (site.op, position) == ("Div", 1) or (site.op == "Div" and not values.all()):
        raise ValueError("it divides by a computed tensor, or by 0")
    if axis != 1:
        raise ValueError(f"its constant lies along axis {axis}, but must lie along the channels")
    zeros, ones = np.zeros_like(values), np.ones_like(values)
    weights = -ones if site.op == "Sub" else values if site.op == "Mul" else 1 / values
    bias = values if site.op == "Sub" else zeros
    return "batch_norm", {"weights": weights, "bias": bias, "mean": zeros, "variance": ones}


def _with_number(site: Site, position: int, number: Array) -> Value:
    """Part of a table if more follows; otherwise a bias or a scale, which cost less."""
    table = _function(site)
    if _is_function(site.value(position)) or (site.op, position) in (("Div", 1), ("Sub", 1)):
        return table
    if site.op in ("Mul", "Div"):
        if site.op == "Div" and not number.all():
            raise ValueError("it divides by 0")
        factor = number.item() if site.op == "Mul" else 1 / number.item()
        return replace(table, op="scale", fields={"factor": factor})
    maker, shape = site.translation.graph.outline(table.source).op, table.shape
    axis = len(shape) - 1 if maker == "linear" else 1
    op, fields = _affine(site, position, np.full(shape[axis], number.item(), np.float32), axis)
    if maker in ("convolution", "linear") and shape[axis] == 1:  # That layer's own bias.
        return site.add(op, [table.source], **fields)
    return replace(table, op=op, fields=fields)


def _with_constant(site: Site, position: int) -> Value:
    constant, shape = site.constant(1 - position).astype(np.float32), site.shape(position)
    if constant.ndim <= len(shape):
        if constant.size == 1:
            return _with_number(site, position, constant)
        sizes = (1,) * (len(shape) - constant.ndim) + constant.shape
        axis = int(np.argmax(sizes))
        if axis > 0 and constant.size == sizes[axis] == shape[axis]:
            op, fields = _affine(site, position, constant.ravel(), axis)
            return site.add(op, [site.floats(position)], **fields)
    raise ValueError(f"its constant has shape {constant.shape}, but must lie along one axis")


def _inverse(site: Site) -> int:
    """A node for the negative or the reciprocal of input 1."""
    if site.op == "Sub":
        return site.derive("scale", "Neg", factor=-1)
    return site.derive("table", "Reciprocal", formula=(formulas.number(1) / ARGUMENT).formula())


def _arithmetic(site: Site) -> Value:
    if len(site.node.input) != 2:
        return _function(site)
    for position in (0, 1):
        if isinstance(site.value(1 - position), Constant):
            return _with_constant(site, position)
    if _operands(site) is not None:
        return _function(site)
    terms = [site.floats(0), _inverse(site) if site.op in ("Sub", "Div") else site.floats(1)]
    return site.add("multiply" if site.op in ("Mul", "Div") else "add", terms)


READERS: dict[str, Reader] = {
    **dict.fromkeys(formulas.OPERATORS, _function),
    **dict.fromkeys(("Relu", "Clip"), _clip),
    **dict.fromkeys(("Add", "Sum", "Sub", "Mul", "Div"), _arithmetic),
}
