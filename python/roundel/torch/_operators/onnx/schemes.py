"""Whole schemes as graphs of standard ONNX nodes, by the formulas of docs/reference/schemes.md."""

import math
from collections.abc import Callable
from typing import NamedTuple

from roundel._scheme import Scheme
from roundel.torch._operators.onnx.codebooks import nearest_to_zero
from roundel.torch._operators.onnx.elements import round_element, round_float
from roundel.torch._operators.onnx.graph import (
    Operand,
    Type,
    Value,
    fl32,
    fl32_product,
    is_infinite,
    saturate,
    where,
)
from roundel.torch._operators.onnx.groups import reshape, split
from roundel.torch._operators.onnx.scales import compute_offsets, compute_scales, zero_points

_FORMATS = {
    Type.FLOAT32: Scheme("fp32"),
    Type.FLOAT16: Scheme("fp16"),
    Type.BFLOAT16: Scheme("bf16"),
}


class _Precision(NamedTuple):
    """The working precision, and the largest finite numbers in it and in the output type."""

    fl: Callable[[Value], Value]
    largest: float
    largest_output: float


def round_to_scheme(x: Value, dtype: Type, scheme: Scheme) -> Value:
    """What `roundel.round` gives for a deterministic scheme."""
    if dtype == Type.FLOAT64:
        largest = math.nextafter(math.inf, 0)
        precision = _Precision(lambda exact: exact, largest, largest)
    else:
        precision = _Precision(fl32, _FORMATS[Type.FLOAT32].max, _FORMATS[dtype].max)
    shape, x = x.apply("Shape"), x.cast(Type.FLOAT64)
    if scheme.scale is None:
        y = round_element(scheme, x, precision.fl, x)
    elif scheme.scale_format is None:
        y = _under_fixed_scale(scheme, x, precision)
    else:
        y = _under_computed_scale(scheme, x, shape, precision)
    if dtype in (Type.FLOAT16, Type.BFLOAT16):
        # A runtime may round twice in a cast to 16 bits, or leave the cast out.
        y = round_float(_FORMATS[dtype], y, None)
    return reshape(y, shape).cast(dtype)


def _under_fixed_scale(scheme: Scheme, x: Value, precision: _Precision) -> Value:
    scale = x.graph.real(scheme._fields.fixed_scale)
    t = _quotient(scheme, x, scale, precision.fl(1 / scale), precision)
    element = round_element(scheme, t, precision.fl, x, scheme._fields.fixed_zero_point)
    return _product(scheme, element, scale, precision)


def _under_computed_scale(scheme: Scheme, x: Value, shape: Value, precision: _Precision) -> Value:
    groups = split(x, shape, scheme._fields.grouping)
    rows, measured, offsets = groups.rows, groups, None
    if scheme.offset_format is not None:
        ones = x.graph.real(1).apply("Expand", shape)
        inside = split(ones, shape, scheme._fields.grouping).rows > 0
        offsets = compute_offsets(scheme, groups, inside, precision.fl, precision.largest)
        rows, measured = precision.fl(rows + offsets.addend), groups._replace(rows=offsets.highest)
    scales = compute_scales(scheme, measured, precision.fl)
    t = _quotient(scheme, rows, scales.divisor, scales.reciprocal, precision)
    zero_point: Operand = 0
    if scheme._fields.has_zero_point:
        zero_point = zero_points(scheme, groups.rows, scales.divisor, precision.fl)
    element = round_element(scheme, t, precision.fl, None, zero_point)
    if scheme.kind == "codebook":
        element = where(scales.zero, nearest_to_zero(scheme), element)
    product = _product(scheme, element, scales.stored, precision)
    if offsets is not None:
        product = precision.fl(product - offsets.stored)
    y = saturate(product, precision.largest_output)
    if scheme.overflow == "inf":
        y = where(is_infinite(element), product, y)
    return groups.restore(where(scales.spoiled, math.nan, y))


def _quotient(
    scheme: Scheme, x: Value, divisor: Value, reciprocal: Value, precision: _Precision
) -> Value:
    if scheme._fields.reciprocal:
        return precision.fl(x * saturate(reciprocal, precision.largest))
    return precision.fl(x / divisor)


def _product(scheme: Scheme, element: Value, scale: Value, precision: _Precision) -> Value:
    float64_holds_it = scheme.kind == "float" or scheme.bits + 24 <= 53
    if precision.fl is fl32 and not float64_holds_it:
        return fl32_product(element, scale)
    return precision.fl(element * scale)
