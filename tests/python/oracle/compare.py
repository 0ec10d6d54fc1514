"""Bit-for-bit comparison of the library with the oracle."""

import numpy as np
import pytest

import roundel

from .bits import assert_same
from .schemes import quantize


def check_parts(quantized, expected, x, label):
    """Codes, scales, zero points, offsets and bytes."""
    recipe, codes = expected.recipe, expected.codes
    if recipe.computed:
        if recipe.storage.computed:
            assert_same(quantized.outer_scales, expected.outer_scales, f"outer scales of {label}")
        assert_same(quantized.scales, expected.scales, f"scales of {label}")
    if recipe.scale == "minmax":
        assert_same(quantized.zero_points, expected.zero_points, f"zero points of {label}")
    if recipe.scale == "range":
        if recipe.offset_storage.computed:
            assert_same(
                quantized.outer_offsets, expected.outer_offsets, f"outer offsets of {label}"
            )
        assert_same(quantized.offsets, expected.offsets, f"offsets of {label}")
    assert_same(quantized.codes, codes, f"codes of {label}", x)
    buffers = expected.buffers()
    assert quantized.nbytes == sum(data.size for data in buffers.values()), label
    for name, data in buffers.items():
        assert_same(quantized._buffers[name].ravel(), data, f"bytes of the {name} of {label}")


def check(recipe, x, text=None, **stream):
    """round, quantize and dequantize of `x` under `text`, which should mean `recipe`."""
    text = text or str(recipe)
    stream = {"seed": 0} | stream
    label = f"{text} on {x.dtype}{list(x.shape)} with {stream}"
    expected = quantize(recipe, x, **stream)
    values = expected.values(x.dtype)
    assert_same(roundel.round(x, text, **stream), values, f"round of {label}", x)

    if recipe.unbounded or expected.unstorable.any():
        with pytest.raises(ValueError, match="clamp" if recipe.unbounded else "index"):
            roundel.quantize(x, text, **stream)
        if recipe.unbounded:
            return
        x = np.where(expected.unstorable.reshape(x.shape), x.dtype.type(0), x)
        expected = quantize(recipe, x, **stream)
        values = expected.values(x.dtype)
    quantized = roundel.quantize(x, text, **stream)
    check_parts(quantized, expected, x, label)
    assert_same(quantized.dequantize(), values, f"dequantize of {label}", x)
