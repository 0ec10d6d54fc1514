"""Operators that only pick and place values."""

import math

import torch
from torch import Tensor, fx

from roundel.torch._int8.ops.op import Op
from roundel.torch._int8.ops.recognition import (
    ALONG_BATCH,
    Piece,
    Site,
    Translation,
    rule,
    shape_of,
)
from roundel.torch._int8.ops.simulation import Move
from roundel.torch._int8.tracing.capture import operator_name


@rule("cat", "concat", "concatenate")
def _concat(site: Site) -> Translation:
    axis = site["dim"] % len(shape_of(site.node))
    return [Piece(Op("concat", {"axis": axis}), tuple(site.x))] if axis else ALONG_BATCH


class _Concat(Move, kinds=["concat"]):
    def floats(self, xs: list[Tensor]) -> Tensor:
        return torch.cat(xs, self.fields["axis"])


@rule("view", "reshape", "_unsafe_view", "unflatten", free=("size", "shape", "sizes"))
@rule("view_as", "reshape_as", free=("other",))
@rule("flatten", "squeeze", "unsqueeze")
def _reshape(site: Site) -> Translation:
    return site.one("reshape", shape=shape_of(site.node))


class _Reshape(Move, kinds=["reshape"]):
    def floats(self, xs: list[Tensor]) -> Tensor:
        return xs[0].reshape(len(xs[0]), *self.fields["shape"][1:])


@rule("permute", "transpose", "swapaxes", "swapdims", "movedim", "mT")
def _transpose(site: Site) -> Translation:
    rank = len(shape_of(site.x))
    # The result's strides show the order, however the call spells it.
    probe = torch.empty((2,) * rank)
    moved = site.call.target(probe, *site.call.args[1:], **site.call.kwargs)
    order = tuple(probe.stride().index(stride) for stride in moved.stride())
    return site.one("transpose", order=order) if order[0] == 0 else "it moves the batch"


class _Transpose(Move, kinds=["transpose"]):
    def floats(self, xs: list[Tensor]) -> Tensor:
        return xs[0].permute(self.fields["order"])


@rule("slice", free=("end",))
def _slice(site: Site) -> Translation:
    if site["dim"] == 0 and not site["start"] and site["step"] == 1:
        return site.one("identity")  # The result is known to hold the whole batch.
    if not (axis := site.axis(site["dim"])):
        return ALONG_BATCH
    if isinstance(site["end"], fx.Node):
        return "its end is computed from the input"
    bounds = slice(site["start"], site["end"], site["step"])
    start, stop, step = bounds.indices(shape_of(site.x)[axis])
    return site.one("slice", axis=axis, start=start, stop=stop, step=step)


@rule("narrow", "select", "unbind", "chunk", "split", "split_with_sizes", splits=True)
def _part(site: Site) -> Translation:
    """A narrow or a select, or one part of a split or an unbind."""
    name, axis = operator_name(site.node), site.axis(site["dim"])
    if not axis:
        return ALONG_BATCH
    drops_axis = name in ("select", "unbind")
    if name in ("select", "narrow"):
        start = site["index" if name == "select" else "start"] % shape_of(site.x)[axis]
    else:
        parts = site.call.meta["val"][: site.item]
        start = sum(1 if drops_axis else int(part.shape[axis]) for part in parts)
    stop = start + (1 if drops_axis else shape_of(site.node)[axis])
    pieces = site.one("slice", axis=axis, start=start, stop=stop, step=1)
    return [*pieces, site.then_reshape()] if drops_axis else pieces


class _Slice(Move, kinds=["slice"]):
    def floats(self, xs: list[Tensor]) -> Tensor:
        bounds = slice(self.fields["start"], self.fields["stop"], self.fields["step"])
        return xs[0][(*[slice(None)] * self.fields["axis"], bounds)]


@rule("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d")
@rule("_upsample_nearest_exact1d", "_upsample_nearest_exact2d")
def _resize(site: Site) -> Translation:
    old, new = shape_of(site.x), shape_of(site.node)
    # torch finds its pixels in floats, from the factor as given, so ask it which it takes.
    places = torch.arange(math.prod(old[2:]), dtype=torch.float32).reshape(1, 1, *old[2:])
    taken = site.call.target(places, *(site[name] for name in list(site.arguments)[1:]))
    for axis in range(2, len(old)):
        places = places.index_select(axis, torch.arange(new[axis]) * old[axis] // new[axis])
    if not torch.equal(taken, places):
        return "it does not take pixel floor(i * old / new)"
    return site.one("resize", shape=new)


class _Resize(Move, kinds=["resize"]):
    def floats(self, xs: list[Tensor]) -> Tensor:
        x = xs[0]
        for axis, new in enumerate(self.fields["shape"][2:], 2):
            x = x.index_select(axis, torch.arange(new, device=x.device) * x.shape[axis] // new)
        return x
