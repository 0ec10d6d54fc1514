"""Convolutions, matmuls, batch norm, pools and padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from roundel._arrays import Array
from roundel._int8.graph import LEAST_SCALE, WEIGHT_SCHEME
from roundel._int8.onnx.values import Deferred, Reader, Site, Value
from roundel._round import quantize


def _weights(site: Site, *, transposed: bool = False, factor: float = 1.0) -> dict[str, Any]:
    """The fields for input 1, with its trained scales where int8 codes can keep them."""
    weights, steps = site.constant(1).astype(np.float32), site.known(1).steps
    if site.op != "Conv" and weights.ndim != 2:
        raise ValueError(f"its weights have rank {weights.ndim}, but must have 2")
    weights = np.ascontiguousarray(weights.T if transposed else weights) * np.float32(factor)
    fields = {"weights": weights, "channels": len(weights)}
    if steps is None or not weights.size:
        return fields
    rows = weights.reshape(len(weights), -1)
    steps = (steps.T if transposed else steps).reshape(rows.shape)
    scales = np.maximum(np.abs(steps[:, 0] * np.float32(factor)), LEAST_SCALE)
    fits = (np.rint(rows.min(1) / scales) >= -128) & (np.rint(rows.max(1) / scales) <= 127)
    fits &= (steps == steps[:, :1]).all(1)
    fresh = quantize(rows, WEIGHT_SCHEME).scales.reshape(-1)
    return {**fields, "weight_scales": np.where(fits, scales, fresh)}


def _window(site: Site, window: Sequence[int], shape: Sequence[int]) -> dict[str, Any]:
    axes = len(shape) - 2
    if axes not in (1, 2):
        raise ValueError(f"it is {axes}-D, but must be 1-D or 2-D")
    stride, dilation = (site.attribute(name, [1] * axes) for name in ("strides", "dilations"))
    pads = site.attribute("pads", [0] * 2 * axes)
    if {len(window), len(stride), len(dilation), len(pads) / 2} != {axes} or min(stride) < 1:
        raise ValueError(f"its window, strides, dilations or pads do not suit a {axes}-D input")
    before, after = list(pads[:axes]), list(pads[axes:])
    mode = site.attribute("auto_pad", "NOTSET")
    if mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"auto_pad is {mode!r}, which ONNX does not define")
    for axis, size in enumerate(shape[2:] if mode != "NOTSET" else ()):
        reach = (size - 1) // stride[axis] * stride[axis] + (window[axis] - 1) * dilation[axis] + 1
        total = 0 if mode == "VALID" else max(reach - size, 0)
        before[axis] = (total + (mode == "SAME_LOWER")) // 2
        after[axis] = total - before[axis]
    return {
        "window": list(window),
        "stride": stride,
        "dilation": dilation,
        "pad_before": before,
        "pad_after": after,
    }


def _absorb_padding(site: Site, window: dict[str, list[int]]) -> int:
    """The input node, less a Pad whose widths go into `window`."""
    value = site.value(0)
    if not isinstance(value, Deferred) or value.function is not None:
        return site.floats()
    for side in ("pad_before", "pad_after"):
        window[side] = [a + b for a, b in zip(window[side], value.fields[side], strict=True)]
    return value.source


def _pad(site: Site) -> Value:
    site.require("mode", "constant")
    fill = site.constant(2) if site.has(2) else np.asarray(site.attribute("value", 0))
    if fill.any():
        raise ValueError(f"it pads with {fill.flat[0]}, but must pad with 0")
    shape, given = site.shape(), site.integers("pads", 1) or []
    pads = np.zeros((2, len(shape)), np.int64)
    pads[:, site.integers("axes", 3) or slice(None)] = np.reshape(given, (2, -1))
    if not pads.any():
        return site.value(0)
    if len(shape) not in (3, 4) or pads[:, :2].any() or pads.min() < 0:
        raise ValueError(f"its pads are {given}, but may only widen one or two spatial axes")
    ones = [1] * (len(shape) - 2)
    # Unless the reader absorbs the padding, a depthwise convolution by 1 does it.
    fields = {
        "weights": np.ones((shape[1], 1, *ones), np.float32),
        "channels": shape[1],
        "groups": shape[1],
        "window": ones,
        "pad_before": pads[0, 2:].tolist(),
        "pad_after": pads[1, 2:].tolist(),
    }
    padded = tuple((shape + pads.sum(0)).tolist())
    return Deferred(site.floats(), padded, "convolution", fields, site.name)


def _convolution(site: Site) -> Value:
    fields = _weights(site)
    window = _window(site, fields["weights"].shape[2:], site.shape())
    source = _absorb_padding(site, window)
    bias = site.constant(2).astype(np.float32) if site.has(2) else None
    groups = site.attribute("group", 1)
    return site.add("convolution", [source], bias=bias, groups=groups, **fields, **window)


def _gemm(site: Site) -> Value:
    site.require("transA", 0)
    transposed = not site.attribute("transB", 0)
    fields = _weights(site, transposed=transposed, factor=site.attribute("alpha", 1.0))
    if site.has(2):
        bias: Array = site.constant(2).astype(np.float32) * np.float32(site.attribute("beta", 1))
        if bias.ndim == 2 and len(bias) > 1:
            raise ValueError("its bias differs between the samples of a batch")
        fields["bias"] = np.broadcast_to(bias.ravel(), fields["channels"]).copy()
    return site.add("linear", [site.floats()], **fields)


def _batch_norm(site: Site) -> Value:
    site.require("training_mode", 0)
    names = ("weights", "bias", "mean", "variance")
    fields = {name: site.constant(at).astype(np.float32) for at, name in enumerate(names, 1)}
    epsilon = site.attribute("epsilon", 1e-5)
    return site.add("batch_norm", [site.floats()], epsilon=epsilon, **fields)


def _round_size_up(window: dict[str, list[int]], shape: Sequence[int]) -> bool:
    """Pad the ends for the last windows that `ceil_mode` adds. Returns whether there are any."""
    widened = False
    for axis, size in enumerate(shape[2:]):
        stride, start = window["stride"][axis], window["pad_before"][axis]
        extent = (window["window"][axis] - 1) * window["dilation"][axis] + 1
        slack = start + size + window["pad_after"][axis] - extent
        extra = -slack % stride
        if extra and slack + extra < start + size:  # No window may begin in the padding.
            window["pad_after"][axis] += extra
            widened = True
    return widened


def _max_pool(site: Site) -> Value:
    window = _window(site, site.attribute("kernel_shape", ()), site.shape())
    if site.attribute("ceil_mode"):
        _round_size_up(window, site.shape())
    return site.move("max_pool", site.tensor(), **window)


def _average_pool(site: Site) -> Value:
    window = _window(site, site.attribute("kernel_shape", ()), site.shape())
    padded = any(window["pad_before"] + window["pad_after"])
    counted = padded and bool(site.attribute("count_include_pad"))
    widened = bool(site.attribute("ceil_mode")) and _round_size_up(window, site.shape())
    if counted and widened:
        raise ValueError("ceil_mode adds a short window, which cannot go with count_include_pad")
    if widened or (padded and not counted):
        return site.add("average_pool", [site.floats()], **window)
    source = _absorb_padding(site, window)
    return site.add("average_pool", [source], count_padding=True, **window)


def _mean(site: Site) -> Value:
    shape, axes = site.shape(), site.integers("axes", 1) or []
    if not axes or sorted(map(site.axis, axes)) != list(range(2, len(shape))):
        raise ValueError(f"its axes are {axes or 'all'}, but must be those after the channels")
    pooled = site.add("global_pool", [site.floats()])
    return (
        pooled if site.attribute("keepdims", 1) else site.move("reshape", pooled, shape=shape[:2])
    )


READERS: dict[str, Reader] = {
    "Conv": _convolution,
    "Gemm": _gemm,
    "MatMul": lambda site: site.add("linear", [site.floats()], **_weights(site, transposed=True)),
    "BatchNormalization": _batch_norm,
    "Pad": _pad,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda site: site.add("global_pool", [site.floats()]),
    "GlobalMaxPool": lambda site: site.move("max_pool", site.tensor(), window=site.shape()[2:]),
    "ReduceMean": _mean,
}
