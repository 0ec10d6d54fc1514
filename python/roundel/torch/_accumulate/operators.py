"""The operators that sum in a narrow accumulator. They take float32 tensors and then a `Sums`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, SupportsIndex

import torch
from torch import Tensor

from roundel import _core
from roundel._bridge import private
from roundel._bridge.tensors import to_host
from roundel._scheme import Scheme, resolve
from roundel.torch._operators.registry import (
    LIBRARY,
    below_autograd,
    describe,
    read_seed,
    register,
    seed_tensor,
)

# Saved programs hold the schemas that end in this.
SUMS_SCHEMA = "str accumulator, str? product, int? chunk, str? total, Tensor? seed, int stream"

# The streams that no derivative takes.
MATMUL_STREAM, BIAS_STREAM, HEIGHT_STREAM, WIDTH_STREAM, ROOT_STREAMS = range(5)


class Sums(NamedTuple):
    """How one matmul accumulates. The schemes are expansions."""

    accumulator: str
    product: str | None
    chunk: int | None
    total: str | None
    seed: Tensor | None
    stream: int

    def on_stream(self, stream: int) -> Sums:
        return Sums(self.accumulator, self.product, self.chunk, self.total, self.seed, stream)

    def for_gradient(self, operand: int) -> Sums:
        """Streams form binary trees, so no two derivatives of any order share one."""
        return self.on_stream(ROOT_STREAMS + 2 * self.stream + operand)


@private.constant_result
def _refuse_scaled(text: str, role: str) -> None:
    scheme = resolve(text, None)
    if scheme.scale is not None:
        raise ValueError(f"{role} is {scheme}, but must be an unscaled float or fixed-point format")


def _unscaled(scheme: str | Scheme, role: str) -> str:
    text = describe(scheme)[0]
    _refuse_scaled(text, role)
    return text


def _check_chunk(chunk: SupportsIndex) -> int:
    if isinstance(chunk, bool) or not isinstance(chunk, int | SupportsIndex):
        raise TypeError(f"chunk must be an integer or None, not {chunk!r:.60}")
    count = operator.index(chunk)
    if not 1 <= count < 2**63:
        raise ValueError(f"chunk must be in 1..{2**63 - 1}, not {count}")
    return count


Accumulation = tuple[str, str | None, int | None, str | None]


def check_accumulation(
    accumulator: str | Scheme,
    product: str | Scheme | None,
    chunk: SupportsIndex | None,
    total: str | Scheme | None,
) -> Accumulation:
    """A user's four arguments as the operators take them."""
    return (
        _unscaled(accumulator, "accumulator"),
        None if product is None else _unscaled(product, "product"),
        None if chunk is None else _check_chunk(chunk),
        None if total is None else _unscaled(total, "total"),
    )


def start_sums(accumulation: Accumulation, seed: SupportsIndex | None = None) -> Sums:
    """The sums of a forward pass, which draws a seed if it needs one and has none."""
    accumulator, product, chunk, total = accumulation
    schemes = [text for text in (accumulator, product, total) if text is not None]
    needed = seed is not None or any(describe(text)[1] for text in schemes)
    key = seed_tensor(seed) if needed else None
    return Sums(accumulator, product, chunk, total, key, MATMUL_STREAM)


def multiplier(sums: Sums) -> Callable[[Tensor, Tensor, Tensor, int], None]:
    """Inside a kernel, a function of `a`, `b`, `out` and the offset, for matrices on the host."""
    handles, seed = [], 0
    for text in (sums.accumulator, sums.product, sums.total):
        scheme = None if text is None else resolve(text, None)
        handles.append(None if scheme is None else scheme._handle)
        seed = seed if scheme is None else read_seed(sums.seed, scheme)
    accumulator, product, total = handles
    assert accumulator is not None
    return lambda a, b, out, offset: _core.rounded_matmul(
        a, b, out, accumulator, product, sums.chunk, total, seed, sums.stream, offset
    )


class Call(NamedTuple):
    """What a backward pass knows. An operand is None if no gradient needs its values."""

    operands: tuple[Tensor, ...]
    shapes: list[torch.Size]
    wanted: tuple[bool, ...]
    settings: tuple[Any, ...]
    sums: Sums


def define(
    name: str,
    arguments: str,
    count: int,
    kernel: Callable[..., Tensor],
    fake: Callable[..., Tensor],
    gradients: Callable[[Call, Tensor], tuple[Tensor | None, ...]],
) -> Callable[..., Tensor]:
    """Register an operator that is linear in each of its first `count` (1 or 2) arguments."""
    library: Any = LIBRARY
    library.define(
        f"{name}({arguments}, {SUMS_SCHEMA}) -> Tensor", tags=torch.Tag.pt2_compliant_tag
    )
    operation: Callable[..., Tensor] = getattr(torch.ops.roundel, name).default
    fields = len(Sums._fields)

    class Derivative(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, modes: tuple[bool, bool], *inputs: Any) -> Any:
            operands, ctx.settings = inputs[:count], inputs[count:-fields]
            ctx.shapes = [operand.shape for operand in operands]
            ctx.sums = Sums(*inputs[-fields:])
            # An operand serves only the gradient of the other one.
            serves = ctx.needs_input_grad[2:0:-1] if count == 2 else (False,)
            kept = [x if used else None for x, used in zip(operands, serves, strict=True)]
            ctx.save_for_backward(*kept, ctx.sums.seed)
            return below_autograd(operation, modes, *inputs)

        @staticmethod
        def backward(ctx: Any, *errors: Tensor) -> Any:
            *operands, seed = ctx.saved_tensors
            wanted, sums = ctx.needs_input_grad[1:], ctx.sums._replace(seed=seed)
            call = Call(tuple(operands), ctx.shapes, wanted, ctx.settings, sums)
            return None, *gradients(call, errors[0]), *[None] * (len(wanted) - count)

        @staticmethod
        def jvp(ctx: Any, *tangents: Tensor) -> NoReturn:
            raise NotImplementedError("a rounded matmul has no forward-mode derivative")

    Derivative.__name__ = name
    register(name, kernel, fake, Derivative)
    return operation


def _empty_output(a: Tensor, b: Tensor, *_: object) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[1]))


def _multiply(a: Tensor, b: Tensor, *sums: Any) -> Tensor:
    operands = to_host(a), to_host(b)
    out = _empty_output(*operands)
    multiplier(Sums(*sums))(*operands, out, 0)
    return out.to(a.device)


def _matmul_gradients(call: Call, error: Tensor) -> tuple[Tensor | None, Tensor | None]:
    a, b = call.operands
    return (
        multiply(error, b.T, *call.sums.for_gradient(0)) if call.wanted[0] else None,
        multiply(a.T, error, *call.sums.for_gradient(1)) if call.wanted[1] else None,
    )


multiply = define(
    "rounded_matmul", "Tensor a, Tensor b", 2, _multiply, _empty_output, _matmul_gradients
)


def _copy_out(x: Tensor, like: Tensor, *_: object) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format).expand(like.shape[0], *x.shape)


def _sum_over_copies(call: Call, error: Tensor) -> tuple[Tensor]:
    shape, count = call.shapes[0], error.shape[0]
    terms = error.reshape(count, math.prod(shape))
    sums = call.sums._replace(product=None)
    return (multiply(error.new_ones((1, count)), terms, *sums).view(shape),)


_fan_out = define("fan_out", "Tensor x, Tensor like", 1, _copy_out, _copy_out, _sum_over_copies)


def fan_out(x: Tensor, count: int, sums: Sums) -> Tensor:
    """Broadcast `x` along a new first axis. Left to torch, the gradient's sum would not round."""
    # The count travels as a size, since jit.trace would freeze an integer.
    return _fan_out(x, x.new_empty((count, 0)), *sums)
