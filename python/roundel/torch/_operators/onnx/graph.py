"""ONNX values with Python's operators, so that a formula reads as one.

Real numbers are float64, which holds every element's values exactly. The graph has to survive
optimisers and runtimes that take liberties with floating point:

- Constants have shape [1], since the exporters approximate and retype scalar ones.
- Nothing relies on `x + 0`, nor on what Min, Max or a reduction makes of NaN or of -0.
- onnxruntime's Where turns -0 into +0 unless it comes from the last operand, and swaps its
  operands when the condition is a Not.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Operand: TypeAlias = "Value | float"


class Type(enum.IntEnum):
    """ONNX's numbers for types."""

    FLOAT32 = 1
    INT64 = 7
    FLOAT16 = 10
    FLOAT64 = 11
    BFLOAT16 = 16


class Graph:
    """Adds nodes through `emit(operator, *inputs, **attributes)`, which an exporter supplies."""

    def __init__(self, emit: Callable[..., Any], opset: int) -> None:
        self.opset = opset
        self._emit = emit
        self._constants: dict[tuple[str, bytes], Value] = {}

    def node(self, operator: str, *inputs: Operand, **attributes: Any) -> Value:
        values = (self.real(x) if not isinstance(x, Value) else x for x in inputs)
        return Value(self, self._emit(operator, *(x.handle for x in values), **attributes))

    def real(self, number: float) -> Value:
        return self._constant(np.array([number], np.float64))

    def reals(self, numbers: np.ndarray[Any, Any]) -> Value:
        return self._constant(np.array(numbers, np.float64))

    def integers(self, *numbers: int) -> Value:
        return self._constant(np.array(numbers, np.int64))

    def _constant(self, array: np.ndarray[Any, Any]) -> Value:
        key = array.dtype.name, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self.node("Constant", value=array)
        return self._constants[key]


@dataclass(frozen=True, eq=False)
class Value:
    """The output of a node. `handle` is the exporter's own object for it."""

    graph: Graph
    handle: Any

    def apply(self, operator: str, *others: Operand, **attributes: Any) -> Value:
        return self.graph.node(operator, self, *others, **attributes)

    def cast(self, to: Type) -> Value:
        return self.apply("Cast", to=int(to))

    def equals(self, other: Operand) -> Value:
        return self.apply("Equal", other)

    def at_least(self, bound: Operand) -> Value:
        return self.apply("Max", bound)

    def at_most(self, bound: Operand) -> Value:
        return self.apply("Min", bound)

    def floor(self) -> Value:
        return self.apply("Floor")

    def __abs__(self) -> Value:
        return self.apply("Abs")

    def __neg__(self) -> Value:
        return self.apply("Neg")

    def __add__(self, other: Operand) -> Value:
        return self.apply("Add", other)

    def __sub__(self, other: Operand) -> Value:
        return self.apply("Sub", other)

    def __mul__(self, other: Operand) -> Value:
        return self.apply("Mul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self.apply("Div", other)

    def __rtruediv__(self, other: float) -> Value:
        return self.graph.node("Div", other, self)

    def __lt__(self, other: Operand) -> Value:
        return self.apply("Less", other)

    def __gt__(self, other: Operand) -> Value:
        return self.apply("Greater", other)

    def __ge__(self, other: Operand) -> Value:
        return self.apply("GreaterOrEqual", other)

    def __and__(self, other: Value) -> Value:
        return self.apply("And", other)

    def __or__(self, other: Value) -> Value:
        return self.apply("Or", other)


def where(condition: Value, chosen: Operand, otherwise: Operand) -> Value:
    return condition.apply("Where", chosen, otherwise)


def saturate(x: Value, limit: Operand) -> Value:
    """`x` held within plus and minus `limit`, keeping NaN and the sign of zero."""
    return where(x > limit, limit, where(x < -limit, -limit, x))


def is_infinite(x: Value) -> Value:
    return abs(x).equals(math.inf)


def is_even(whole: Value) -> Value:
    half = whole * 0.5
    return half.floor().equals(half)


def binade(size: Value) -> Value:
    """`2^floor(log2 size)` for sizes within 2^-900..2^900: Rump's unit in the first place."""
    lifted = size * (2.0**52 + 1)
    return lifted - (lifted - lifted * 2.0**-53)


def fl32(x: Value) -> Value:
    """The nearest float32. The negations keep an optimiser from cancelling the two casts.

    A float64 sum, product or quotient of two float32 numbers rounds to their float32 one.
    """
    return (-(-x).cast(Type.FLOAT32)).cast(Type.FLOAT64)


def fl32_product(x: Value, single: Operand) -> Value:
    """`fl32(x * single)` for a float32 `single`, when float64 may not hold the product."""
    product = x * single
    lifted = x * (2.0**27 + 1)
    high = lifted - (lifted - x)  # Veltkamp's split: each half times a float32 is exact.
    error = (high * single - product) + (x - high) * single
    unit = binade(abs(product)) * 2.0**-52
    # Rounded to odd, the product cannot be mistaken for a tie.
    inexact = is_even(product / unit) & (abs(error) > 0)
    return fl32(product - where(inexact, where(error > 0, -unit, unit), 0))
