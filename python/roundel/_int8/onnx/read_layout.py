"""Nodes that move values without changing them. Each must leave the batch on axis 0."""

import math
from collections.abc import Callable
from itertools import accumulate

import numpy as np

from roundel._arrays import Array
from roundel._int8.onnx import read_pointwise
from roundel._int8.onnx.values import Constant, Flat, Reader, Site, Tensor, Value

_MOVES_BATCH = "it changes axis 0, which must stay the batch"


def _reshaped(site: Site, shapes: list[list[int]]) -> Value:
    """The input in a new shape, which is given for each trial batch size."""
    for batch, shape in zip(site.translation.batches, shapes, strict=True):
        if shape[:1] != [batch] or shape[1:] != shapes[0][1:]:
            raise ValueError(_MOVES_BATCH)
    if (1, *shapes[0][1:]) == site.shape():
        return site.value(0)
    return site.move("reshape", site.tensor(), shape=(1, *shapes[0][1:]))


def _by_rule(site: Site, rule: Callable[[list[int]], list[int]]) -> Value:
    return _reshaped(site, [rule([batch, *site.shape()[1:]]) for batch in site.translation.batches])


def _reshape(site: Site) -> Value:
    shapes = []
    for batch, given in site.by_batch(1):
        old, new = [batch, *site.shape()[1:]], given.tolist()
        if not site.attribute("allowzero"):
            new = [size or old[axis] for axis, size in enumerate(new)]
        if -1 in new and 0 not in new:
            new[new.index(-1)] = math.prod(old) // abs(math.prod(new))
        if new == [math.prod(old)]:
            return Flat(site.tensor(), site.name)
        shapes.append(new)
    return _reshaped(site, shapes)


def _flatten(site: Site) -> Value:
    axis = site.attribute("axis", 1)
    return _by_rule(site, lambda old: [math.prod(old[:axis]), math.prod(old[axis:])])


def _squeeze(site: Site) -> Value:
    if (axes := site.integers("axes", 1)) is None:
        return _by_rule(site, lambda old: [size for size in old if size != 1])
    dropped = set(map(site.axis, axes))
    return _by_rule(site, lambda old: [n for axis, n in enumerate(old) if axis not in dropped])


def _unsqueeze(site: Site) -> Value:
    axes, shape = site.integers("axes", 1) or [], list(site.shape())
    for axis in sorted(site.axis(axis, len(shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return _by_rule(site, lambda old: [old[0], *shape[1:]])


def _transpose(site: Site) -> Value:
    order = site.attribute("perm")
    if not order or order[0] != 0:
        raise ValueError(_MOVES_BATCH)
    return site.move("transpose", site.tensor(), order=order)


def _concat(site: Site) -> Value:
    parts = [site.tensor(position) for position in range(len(site.node.input))]
    return site.move("concat", *parts, axis=site.axis(site.attribute("axis", 1)))


def _part(site: Site, x: Tensor, axis: int, kept: range, output: int = 0) -> Tensor:
    if kept.step < 1 or not kept:
        raise ValueError("it runs backward or is empty")
    bounds = {"start": kept[0], "stop": kept[-1] + 1, "step": min(kept.step, kept[-1] + 1)}
    return site.move("slice", x, output=output, axis=axis, **bounds)


def _slice(site: Site) -> Value:
    x, shape = site.tensor(), site.shape()
    starts = site.integers("starts", 1) or []
    axes = site.integers("axes", 3) or range(len(starts))
    steps = site.integers("steps", 4) or [1] * len(starts)
    for at, (start, axis, step) in enumerate(zip(starts, axes, steps, strict=True)):
        stops = [(batch, int(ends[at])) for batch, ends in site.by_batch(2)]
        if axis in (0, -len(shape)):
            if (start, step) != (0, 1) or any(stop < batch for batch, stop in stops):
                raise ValueError(_MOVES_BATCH)
            continue
        if len({stop for _, stop in stops}) > 1:
            raise ValueError("its end depends on the batch size")
        whole = range(shape[site.axis(axis)])
        if (kept := whole[start : stops[0][1] : step]) != whole:
            x = _part(site, x, site.axis(axis), kept)
    return x


def _split(site: Site) -> list[Value]:
    axis, count = site.axis(site.attribute("axis", 0)), len(site.node.output)
    whole = range(site.shape()[axis])
    sizes = site.integers("split", 1) or [-(-len(whole) // count)] * count
    ends = [0, *accumulate(sizes)]
    return [
        _part(site, site.tensor(), axis, whole[ends[at] : ends[at + 1]], at) for at in range(count)
    ]


def _is_nearest(indices: Array, old: int) -> bool:
    return np.array_equal(indices, np.arange(indices.size) * old // max(indices.size, 1))


def _unflatten(site: Site, x: Tensor) -> Value:
    trials, size = site.by_batch(1), math.prod(site.translation.shapes[x.node])
    for batch, indices in trials:
        in_order = np.array_equal(indices.ravel(), np.arange(batch * size))
        if not in_order or indices.shape != (batch, *trials[0][1].shape[1:]):
            raise ValueError("it must take all of a flattened batch, in order")
    return site.move("reshape", x, shape=(1, *trials[0][1].shape[1:]))


def _gather(site: Site) -> Value:
    if isinstance(flat := site.value(0), Flat):
        return _unflatten(site, flat.tensor)
    if isinstance(site.value(0), Constant):
        return read_pointwise.look_up(site)
    axis, indices, shape = site.axis(site.attribute("axis", 0)), site.constant(1), site.shape()
    if indices.size == 1 and indices.ndim <= 1:
        at = range(shape[axis])[indices.item()]
        part = _part(site, site.tensor(), axis, range(at, at + 1))
        rest = (*shape[:axis], *shape[axis + 1 :])
        return part if indices.ndim else site.move("reshape", part, shape=rest)
    if axis < 2 or not _is_nearest(indices, shape[axis]):
        raise ValueError("its indices must be one number, or those of a nearest resize")
    resized = (*shape[:axis], indices.size, *shape[axis + 1 :])
    return site.move("resize", site.tensor(), shape=resized)


def _resize_indices(site: Site, old: int, new: int, scale: float) -> Array:
    at, ratio = np.arange(new, dtype=np.float32), np.float32(scale)
    centred = (at + 0.5) / ratio - 0.5
    places = {
        "asymmetric": at / ratio,
        "half_pixel": centred,
        "half_pixel_symmetric": centred + old / 2 * (1 - new / (old * scale)),
        "pytorch_half_pixel": centred * (new > 1),
        "tf_half_pixel_for_nn": (at + 0.5) / ratio,
        "align_corners": at * (old - 1) / max(new - 1, 1),
    }
    rounders: dict[str, Callable[[Array], Array]] = {
        "floor": np.floor,
        "ceil": np.ceil,
        "round_prefer_floor": lambda x: np.ceil(x - 0.5),
        "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    }
    place = site.attribute("coordinate_transformation_mode", "half_pixel")
    rounder = site.attribute("nearest_mode", "round_prefer_floor")
    if place not in places or rounder not in rounders:
        raise ValueError(f"{place!r} with {rounder!r} is not supported")
    return np.clip(rounders[rounder](places[place]), 0, old - 1)


def _resize(site: Site) -> Value:
    site.require("mode", "nearest")
    site.require("keep_aspect_ratio_policy", "stretch")
    for batch, given in site.by_batch(3 if site.has(3) else 2):
        old = np.array([batch, *site.shape()[1:]])
        new, scales, axes = old.copy(), np.ones(len(old)), site.attribute("axes", slice(None))
        if site.has(3):
            new[axes] = given
            scales = new / old
        else:
            scales[axes] = given
            new = (old * scales).astype(np.float32).astype(np.int64)
        if (new[:2] != old[:2]).any():
            raise ValueError("it resizes the batch or the channels")
    resized = site.move("resize", site.tensor(), shape=(1, *new[1:].tolist()))
    for before, after, scale in zip(old[2:].tolist(), new[2:].tolist(), scales[2:], strict=True):
        if not _is_nearest(_resize_indices(site, before, after, scale), before):
            raise ValueError(
                f"from {before} to {after}, its rounding does not take index floor(i * old / new)"
            )
    return resized


READERS: dict[str, Reader] = {
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Transpose": _transpose,
    "Concat": _concat,
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
    "Resize": _resize,
}
