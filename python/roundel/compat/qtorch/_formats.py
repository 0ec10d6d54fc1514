"""QPyTorch's formats as schemes, with the little that a scheme cannot say."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

import roundel
from roundel._bridge import cuda
from roundel._bridge.tensors import is_eager
from roundel._scheme import Grouping, Scheme, derive
from roundel.compat.qtorch._checks import ArgumentError, check_rounding, integer
from roundel.compat.qtorch.number import BlockFloatingPoint, FixedPoint, FloatingPoint
from roundel.torch._operators.rounding import Observer, round_with_mask

_WIDEST = 32
_FRACTION_LIMIT = 960


@dataclass(frozen=True)
class Format:
    """Call it on a tensor that needs no gradient."""

    scheme: Scheme
    bounds: tuple[float, float] | None = None
    """A fixed-point range that no scheme has. The scheme is then unbounded."""
    is_block: bool = False

    @property
    def is_scheme(self) -> bool:
        return self.bounds is None and not self.is_block

    def __call__(self, x: Tensor) -> Tensor:
        if self.is_block and not _is_known_finite(x):
            # The scheme would turn a whole block into NaN for one value that is not finite.
            finite = x.nan_to_num(0.0, 0.0, 0.0)
            return roundel.round(finite, self.scheme).add_(finite.neg_().add_(x))
        rounded = roundel.round(x, self.scheme)
        return rounded if self.bounds is None else self.clamp(rounded)

    def show_block(self, observer: Observer, x: Tensor) -> Tensor:
        """What a call gives for a block format, which `observer` is shown too."""
        x = x.detach()
        finite = x.nan_to_num(0.0, 0.0, 0.0)
        seed = cuda.draw_seed(finite) if self.scheme._stochastic else 0
        rounded, clipped = round_with_mask(finite, self.scheme, seed, 0, None)
        observer(x, rounded.add_(x - finite), clipped)
        return rounded

    def clamp(self, x: Tensor) -> Tensor:
        # As a tensor, a bound that the dtype cannot hold is rounded rather than refused.
        if cuda.is_gpu(x.device):  # A copy from the host would wait.
            ends = [x.new_full((), end, dtype=torch.float64) for end in self.bounds or ()]
            low, high = torch.stack(ends).to(x)
        else:
            low, high = torch.tensor(self.bounds, dtype=torch.float64).to(x)
        return x.clamp(low, high)


def _is_known_finite(x: Tensor) -> bool:
    """One reading pass. A graph cannot branch on it, and another device would have to wait."""
    return is_eager(x) and x.is_cpu and math.isfinite(x.sum().item())


def contiguous(x: object) -> Tensor:
    """Results are row-major whatever the input's layout, and scripts call `view` on them."""
    if not isinstance(x, Tensor):
        raise ArgumentError(f"x must be a torch.Tensor, not {type(x).__name__}")
    return x.contiguous()


@functools.lru_cache(maxsize=1024)
def floating_point(exp: int, man: int, rounding: str) -> Format:
    check_rounding("rounding", rounding)
    exp, man = integer("exp", exp, 1, 8), integer("man", man, 0, 23)
    finite = {"specials": "none", "overflow": "saturate_finite"} if exp < 8 else {}
    return Format(derive("float", exp=exp, man=man, rounding=rounding, **finite))


@functools.lru_cache(maxsize=1024)
def fixed_point(wl: int, fl: int, clamp: bool, symmetric: bool, rounding: str) -> Format:
    check_rounding("rounding", rounding)
    integer("fl", fl, -_FRACTION_LIMIT, _FRACTION_LIMIT)
    if wl == -1 and fl != -1:
        raise ArgumentError(f"fl is {fl}, but must be -1 when wl is -1")
    unbounded = derive("fixed", wl=_WIDEST, fl=fl, clamp=False, rounding=rounding)
    if not clamp:
        return Format(unbounded)
    if 1 + symmetric <= integer("wl", wl, 1) <= _WIDEST:
        return Format(derive("fixed", wl=wl, fl=fl, symmetric=symmetric, rounding=rounding))
    end = 2.0 ** (wl - fl - 1) if wl - fl - 1 < 1024 else math.inf
    high = end - 2.0**-fl
    return Format(unbounded, (0.0 - high if symmetric else -end, high))


@functools.lru_cache(maxsize=1024)
def block_floating_point(wl: int, dim: int, rounding: str) -> Format:
    check_rounding("rounding", rounding)
    group = "tensor" if integer("dim", dim, -64, 63) == -1 else Grouping("axis", axis=dim)
    scheme = derive("bfp", wl=integer("wl", wl, 2, _WIDEST), group=group, rounding=rounding)
    return Format(scheme, is_block=True)


def format_of(name: str, number: object, rounding: str) -> Format | None:
    if number is None:
        return None
    if isinstance(number, FloatingPoint):
        return floating_point(integer("exp", number.exp), integer("man", number.man), rounding)
    if isinstance(number, FixedPoint):
        wl, fl = integer("wl", number.wl), integer("fl", number.fl)
        return fixed_point(wl, fl, bool(number.clamp), bool(number.symmetric), rounding)
    if isinstance(number, BlockFloatingPoint):
        return block_floating_point(integer("wl", number.wl), integer("dim", number.dim), rounding)
    kinds = "a FixedPoint, a FloatingPoint, a BlockFloatingPoint or None"
    raise ArgumentError(f"{name} is {number!r:.60}, but must be {kinds}")
