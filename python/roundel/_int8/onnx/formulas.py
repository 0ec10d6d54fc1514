"""ONNX's functions of single values, in the primitives of the library's formulas."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from roundel._int8.graph import Instruction


class Term:
    """An expression in one argument. Terms may share operands."""

    __slots__ = ("constant", "depth", "operands", "primitive")

    def __init__(self, primitive: str, *operands: "Term | float", constant: float = 0.0) -> None:
        self.primitive, self.constant = primitive, constant
        self.operands = tuple(x if isinstance(x, Term) else number(x) for x in operands)
        self.depth: int = 1 + max((x.depth for x in self.operands), default=0)

    def __add__(self, other: "Term | float") -> "Term":
        return Term("add", self, other)

    def __sub__(self, other: "Term | float") -> "Term":
        return Term("subtract", self, other)

    def __mul__(self, other: "Term | float") -> "Term":
        return Term("multiply", self, other)

    def __truediv__(self, other: "Term | float") -> "Term":
        return Term("divide", self, other)

    def __neg__(self) -> "Term":
        return self * -1

    def __abs__(self) -> "Term":
        return Term("max", self, -self) + 0  # The sum makes a zero positive.

    def formula(self) -> tuple[Instruction, ...]:
        """The instructions that compute it, each term once."""
        places: dict[Term, int] = {}
        instructions: list[Instruction] = []
        waiting = [self]
        while waiting:
            term = waiting.pop()
            if missing := [x for x in term.operands if x not in places]:
                waiting += [term, *missing]
            elif term not in places:
                places[term] = len(instructions)
                a, b, *_ = *(places[x] for x in term.operands), 0, 0
                instructions.append(Instruction(term.primitive, a, b, term.constant))
        return tuple(instructions)


ARGUMENT = Term("argument")


def number(value: float) -> Term:
    """A constant."""
    return Term("constant", constant=float(value))


def clipped(x: Term, low: float, high: float) -> Term:
    """`x` within the limits, which may be infinite."""
    x = x if low == -math.inf else Term("max", x, low)
    return x if high == math.inf else Term("min", x, high)


def _sigmoid(x: Term) -> Term:
    return number(1) / (Term("exp", -x) + 1)


def _sign(x: Term) -> Term:
    return Term("greater", x, 0) - Term("greater", 0, x)


def _leaky(x: Term, slope: Term | float) -> Term:
    return Term("max", x, 0) + Term("min", x, 0) * slope


def _elu(x: Term, alpha: float, width: float = 1.0) -> Term:
    return Term("max", x, 0) + (Term("exp", Term("min", x, 0) / width) - 1) * alpha


def _gelu(x: Term, approximate: str) -> Term:
    if approximate == "tanh":
        return x * 0.5 * (Term("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (Term("erf", x * math.sqrt(0.5)) + 1)


def _shrink(x: Term, limit: float, bias: float) -> Term:
    return Term("greater", x, limit) * (x - bias) + Term("greater", -limit, x) * (x + bias)


def _cosh(x: Term) -> Term:
    return (Term("exp", x) + Term("exp", -x)) * 0.5


def _asinh(x: Term) -> Term:
    size = abs(x)
    # log(1 + t) as a softplus, which keeps small values.
    rest = size + size * (size / (Term("sqrt", x * x + 1) + 1))
    return _sign(x) * Term("softplus", Term("log", rest))


Attributes = Callable[[str, Any], Any]

_OF_ONE: dict[str, Callable[[Term, Attributes], Term]] = {
    "Abs": lambda x, _: abs(x),
    "Asinh": lambda x, _: _asinh(x),
    "Ceil": lambda x, _: -Term("floor", -x),
    "Celu": lambda x, given: _elu(x, given("alpha", 1.0), given("alpha", 1.0)),
    "Cosh": lambda x, _: _cosh(x),
    "Elu": lambda x, given: _elu(x, given("alpha", 1.0)),
    "Gelu": lambda x, given: _gelu(x, given("approximate", "none")),
    "HardSigmoid": lambda x, given: clipped(x * given("alpha", 0.2) + given("beta", 0.5), 0, 1),
    "HardSwish": lambda x, _: x * clipped(x * (1 / 6) + 0.5, 0, 1),
    "LeakyRelu": lambda x, given: _leaky(x, given("alpha", 0.01)),
    "Mish": lambda x, _: x * Term("tanh", Term("softplus", x)),
    "Neg": lambda x, _: -x,
    "Reciprocal": lambda x, _: number(1) / x,
    "Selu": lambda x, given: _elu(x, given("alpha", 1.6732632)) * given("gamma", 1.050701),
    "Shrink": lambda x, given: _shrink(x, given("lambd", 0.5), given("bias", 0.0)),
    "Sigmoid": lambda x, _: _sigmoid(x),
    "Sign": lambda x, _: _sign(x),
    "Sinh": lambda x, _: Term("tanh", x) * _cosh(x),
    "Softsign": lambda x, _: x / (abs(x) + 1),
    "Swish": lambda x, given: x * _sigmoid(x * given("alpha", 1.0)),
    "Tan": lambda x, _: Term("sin", x) / Term("cos", x),
    "ThresholdedRelu": lambda x, given: x * Term("greater", x, given("alpha", 1.0)),
}

# The primitives by their ONNX operators, but for Greater, whose result is not a float.
BINARY = {"Add": "add", "Sub": "subtract", "Mul": "multiply", "Div": "divide", "Pow": "power"}
BINARY |= {"Min": "min", "Max": "max"}
UNARY = {
    op: op.lower()
    for op in ("Floor", "Round", "Sqrt", "Exp", "Log", "Tanh", "Erf", "Softplus", "Sin", "Cos")
} | {"Atan": "atan"}

OPERATORS = {*_OF_ONE, *UNARY, *BINARY, "Sum", "PRelu"}


def apply(op: str, operands: Sequence[Term], given: Attributes) -> Term:
    """One of `OPERATORS`. `given` gives an attribute, or its default."""
    if op in ("Sum", "Min", "Max"):
        return reduce(lambda a, b: Term(BINARY.get(op, "add"), a, b), operands)
    if len(operands) != (count := 2 if op in BINARY or op == "PRelu" else 1):
        raise ValueError(f"it has {len(operands)} inputs, but must have {count}")
    if op in _OF_ONE:
        return _OF_ONE[op](operands[0], given)
    return _leaky(*operands) if op == "PRelu" else Term((UNARY | BINARY)[op], *operands)
