"""Max, average and global pooling."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from roundel.torch._int8.ops.op import Op, padded
from roundel.torch._int8.ops.recognition import (
    ALONG_BATCH,
    Piece,
    Site,
    Translation,
    rule,
    shape_of,
)
from roundel.torch._int8.ops.simulation import Coded, Move, Simulation, constant
from roundel.torch._int8.tracing.capture import operator_name


@rule("max_pool1d", "max_pool2d", "avg_pool1d", "avg_pool2d")
def _pool(site: Site) -> Translation:
    if reason := site.lacks_batch():
        return reason
    window = site.spatial("kernel_size")
    stride, dilation = site.spatial("stride", window), site.spatial("dilation", [1])
    before = site.spatial("padding")
    # ceil_mode is more padding after the end.
    sizes = zip(shape_of(site.x)[2:], shape_of(site.node)[2:], strict=True)
    after = tuple(
        max(pad, (new - 1) * step + gap * (size - 1) + 1 - old - pad)
        for (old, new), size, step, gap, pad in zip(
            sizes, window, stride, dilation, before, strict=True
        )
    )
    is_max = "max" in operator_name(site.node)
    counts = not is_max and site["count_include_pad"] and any(before)
    if not is_max and (site["divisor_override"] or (counts and after != before)):
        return "its divisor is neither the window nor the part of it inside the input"
    if not counts:
        olds, news = shape_of(site.x)[2:], shape_of(site.node)[2:]
        axes = map(_trimmed, olds, news, window, stride, dilation, before, after)
        window, before, after = zip(*axes, strict=True)
    fields = {"window": window, "stride": stride, "pad_before": before, "pad_after": after}
    if is_max:
        return site.one("max_pool", dilation=dilation, **fields)
    return site.one("average_pool", count_padding=bool(counts), **fields)


def _trimmed(
    old: int, new: int, size: int, step: int, gap: int, before: int, after: int
) -> tuple[int, int, int]:
    """A window's size and padding, without the taps that fall outside the input at every place."""
    first = max(0, (before - (new - 1) * step) // gap)
    last = max(0, (gap * (size - 1) + 1 - before - old) // gap)
    return size - first - last, before - first * gap, after - last * gap


@rule("adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_max_pool1d", "adaptive_max_pool2d")
def _adaptive_pool(site: Site) -> Translation:
    if reason := site.lacks_batch():
        return reason
    old, new = shape_of(site.x)[2:], shape_of(site.node)[2:]
    is_max = "max" in operator_name(site.node)
    if not is_max and math.prod(new) == 1:
        return site.one("global_pool")
    if any(a % b for a, b in zip(old, new, strict=True)):
        return "its windows differ in size"
    window = tuple(a // b for a, b in zip(old, new, strict=True))
    zeros = (0,) * len(window)
    fields = {"window": window, "stride": window, "pad_before": zeros, "pad_after": zeros}
    if is_max:
        return site.one("max_pool", dilation=(1,) * len(window), **fields)
    return site.one("average_pool", count_padding=False, **fields)


@rule("mean")
def _mean(site: Site) -> Translation:
    rank = len(shape_of(site.x))
    axes = sorted(site.axis(axis) for axis in site["dim"] or [0])
    if 0 in axes:
        return ALONG_BATCH
    kept = [axis for axis in range(1, rank) if axis not in axes]
    if len(kept) != 1:
        return "it leaves more than one axis beside the batch, or none"
    pieces = [Piece(Op("global_pool"), (site.x,))]
    if kept != [1]:
        pieces = site.one("transpose", order=(0, *kept, *axes))
        pieces.append(Piece(Op("global_pool"), (None,)))
    return pieces if site["keepdim"] and kept == [1] else [*pieces, site.then_reshape()]


class _MaxPool(Move, kinds=["max_pool"]):
    def floats(self, xs: list[Tensor]) -> Tensor:
        x, fields = padded(self.op, xs[0], -torch.inf), self.fields
        pool = functional.max_pool1d if x.ndim == 3 else functional.max_pool2d
        x = pool(x, fields["window"], fields["stride"], 0, fields["dilation"])
        return x


class _AveragePool(Simulation, kinds=["average_pool", "global_pool"]):
    def floats(self, xs: list[Tensor]) -> Tensor:
        sums, divisors = _window_sums(self.op, xs[0])
        return sums / divisors

    def codes(self, xs: list[Coded], scale: float) -> Tensor:
        sums, divisors = _window_sums(self.op, xs[0].codes.double())
        # A number over a tensor would be multiplied by the tensor's reciprocal.
        return sums.float() * constant(torch.full_like(divisors, xs[0].scale) / (scale * divisors))


def _window_sums(op: Op, x: Tensor) -> tuple[Tensor, Tensor]:
    """The sums of an average or a global pool, and what each is divided by."""
    ones = x.new_ones(1, 1, *x.shape[2:])
    if op.kind == "global_pool":
        return x.sum(tuple(range(2, x.ndim)), keepdim=True), ones.sum()
    window, stride = ((1, *op.fields[key])[-2:] for key in ("window", "stride"))

    def sums(whole: Tensor) -> Tensor:
        planes = whole if x.ndim == 4 else whole.unsqueeze(2)
        planes = functional.avg_pool2d(planes, window, stride, divisor_override=1)
        return planes if x.ndim == 4 else planes.squeeze(2)

    return sums(padded(op, x)), sums(padded(op, ones, float(op.fields["count_padding"])))
