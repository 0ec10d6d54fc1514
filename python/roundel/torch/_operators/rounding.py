"""Rounding a tensor: by the operator when anything is watching, and else by a direct call.

The dispatcher costs several times what rounding a small tensor does. Both ways give the same bits
and take the same numbers from torch's generator.
"""

from collections.abc import Callable
from typing import Any, SupportsIndex, TypeAlias

import torch
from torch import Tensor, empty_like, is_grad_enabled

from roundel import _core
from roundel._bridge import cuda, private
from roundel._bridge.cuda import Seed, draw_seed
from roundel._bridge.tensors import (
    PLAIN_TYPES,
    check_floats,
    check_output,
    is_eager,
    is_frozen,
    may_fill,
    with_memory,
)
from roundel._scheme import Scheme, resolve
from roundel.torch._operators.registry import (
    bare_apply,
    describe,
    new_mask,
    round_anywhere,
    round_operator,
    seed_tensor,
    signed_key,
)

Observer: TypeAlias = Callable[[Tensor, Tensor, Tensor], None]
"""Is shown the values, their rounding and the clip mask. It must not keep or change them."""


def round_by_operator(
    x: Tensor, scheme: str | Scheme, rounding: str | None, seed: Any, stream: Any, offset: Any
) -> Tensor:
    """Round in a way that every transform and tracer understands."""
    check_floats(x, "x")
    text, stochastic = describe(scheme, rounding)
    keys = signed_key(stream, "stream"), signed_key(offset, "offset")
    needed = stochastic or seed is not None
    return round_operator(x, text, seed_tensor(seed, x) if needed else None, *keys)


def draw_eager_seed(x: Tensor) -> Seed:
    """`draw_seed` for an eager tensor, in half the time."""
    seed = _core.try_draw() if x.is_cpu else None
    return draw_seed(x) if seed is None else seed


def round_directly(x: Tensor, scheme: Scheme, seed: Any, stream: Any, offset: Any) -> Tensor:
    """Round an eager tensor whose gradient is not being recorded. A seed of None is drawn."""
    out = _core.try_round(scheme._handle, x, None, seed, stream, offset)
    return _round_declined(x, scheme, seed, stream, offset) if out is None else out


def _round_declined(x: Tensor, scheme: Scheme, seed: Any, stream: Any, offset: Any) -> Tensor:
    if seed is None:
        seed = draw_seed(x)
    if cuda.takes(x, scheme):
        return cuda.round_into(x, empty_like(x), scheme, seed, stream, offset)
    return round_by_operator(x, scheme, None, seed, stream, offset)


def round_with_mask(
    x: Tensor, scheme: Scheme, seed: Seed, stream: int, observer: Observer | None, offset: int = 0
) -> tuple[Tensor, Tensor]:
    """Like `round_directly`, but also give the clip mask, and show both to `observer`."""
    check_floats(x, "x")
    if x.is_meta:
        return torch.empty_like(x), new_mask(x)
    x = x.detach()
    x = x.clone() if private.is_zero_tensor(x) else x.resolve_neg()
    rounded, clipped = round_anywhere(x, scheme, seed, stream, offset, True)
    if observer is not None:
        observer(x, rounded.detach(), clipped)
    return rounded, clipped


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, arguments: tuple[Scheme, Any, Any, Any]) -> Tensor:
        return round_directly(x, *arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


_straight_through: Callable[..., Tensor] = bare_apply(_StraightThrough)


def round_tensor(
    x: Tensor,
    scheme: str | Scheme,
    rounding: str | None,
    seed: SupportsIndex | None,
    stream: SupportsIndex,
    offset: SupportsIndex,
    out: Any,
) -> Tensor:
    """`roundel.round` for a tensor."""
    if out is None and is_eager(x):
        scheme = resolve(scheme, rounding)
        if seed is None and not scheme._stochastic:
            seed = 0
        if x.requires_grad and is_grad_enabled():
            return _straight_through(x, (scheme, seed, stream, offset))
        new = _core.try_round(scheme._handle, x, None, seed, stream, offset)
        return _round_declined(x, scheme, seed, stream, offset) if new is None else new
    if out is None:
        return round_by_operator(x, scheme, rounding, seed, stream, offset)
    return _round_into(x, scheme, rounding, seed, stream, offset, out)


def _round_into(
    x: Tensor,
    scheme: str | Scheme,
    rounding: str | None,
    seed: SupportsIndex | None,
    stream: SupportsIndex,
    offset: SupportsIndex,
    out: Tensor,
) -> Tensor:
    parsed = resolve(scheme, rounding) if may_fill(out) else None
    if (
        parsed is not None
        and (seed is not None or not parsed._stochastic)  # A call that is refused draws no seed.
        and type(x) in PLAIN_TYPES
        and not (x.requires_grad and is_grad_enabled())
    ):
        key = 0 if seed is None else seed
        if _core.try_round(parsed._handle, x, out, key, stream, offset) is not None:
            private.increment_version((out,))
            return out
    check_floats(x, "x")
    check_output(out, x.shape, x.dtype)
    if out.device != x.device:
        raise ValueError(f"out is on {out.device}, but must be on {x.device}")
    if x.requires_grad and torch.is_grad_enabled():
        raise ValueError("x requires a gradient, which out= cannot record: use torch.no_grad()")
    if is_eager(x) and is_eager(out):
        parsed = resolve(scheme, rounding)
        if seed is None:
            seed = draw_eager_seed(x) if parsed._stochastic else 0
        if _fill(x, parsed, seed, stream, offset, out):
            return out
    return out.copy_(round_by_operator(x, scheme, rounding, seed, stream, offset))


def _fill(x: Tensor, scheme: Scheme, seed: Any, stream: Any, offset: Any, out: Tensor) -> bool:
    """Round straight into `out`, or say that the extension cannot reach one of the two."""
    if _core.try_round(scheme._handle, x, out, seed, stream, offset) is None:
        if out.is_cpu or out.is_cuda:
            with_memory(out)
        if not cuda.takes(x, scheme):
            return False
        cuda.round_into(x, out, scheme, seed, stream, offset)
    private.increment_version((out,))
    return True


def round_in_place(
    tensor: Tensor,
    scheme: Scheme,
    seed: int,
    stream: int,
    observer: Observer | None = None,
    offset: int = 0,
) -> None:
    """Round `tensor` where it is, recording no gradient. Only eager tensors are observed."""
    eager = is_eager(tensor) and not is_frozen(tensor)
    if eager and observer is None and _fill(tensor, scheme, seed, stream, offset, tensor):
        return
    with torch.no_grad():
        if eager and observer is not None:
            tensor.copy_(round_with_mask(tensor, scheme, seed, stream, observer, offset)[0])
        else:
            tensor.copy_(round_by_operator(tensor, scheme, None, seed, stream, offset))
