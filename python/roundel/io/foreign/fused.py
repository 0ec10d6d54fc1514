"""Inference servers fuse layers such as Q, K and V, so those must share one outer scale."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

from roundel._quantized import Quantized
from roundel._scheme import Scheme, derive
from roundel.io.entries import Entry
from roundel.io.foreign.arrays import as_bytes

Quantizer = Callable[[Entry, Scheme], Entry]

_FUSED = (r"[qkv]_proj\.weight$", r"(gate|up)_proj\.weight$")


def quantize(weights: Sequence[Entry], scheme: Scheme, quantizer: Quantizer) -> list[Entry]:
    """Quantize `weights`, with each set of fused ones under the largest of their outer scales."""
    if scheme.scale_format is None or scheme.scale_format.scale is None:
        return [quantizer(entry, scheme) for entry in weights]
    sets: dict[tuple[str, str], list[Entry]] = {}
    for entry in weights:
        match = next(filter(None, (re.search(ending, entry.name) for ending in _FUSED)), None)
        key = (entry.name[: match.start()], match.re.pattern) if match else (entry.name, "")
        sets.setdefault(key, []).append(entry)
    return [entry for fused in sets.values() for entry in _together(fused, scheme, quantizer)]


def _together(weights: Sequence[Entry], scheme: Scheme, quantizer: Quantizer) -> list[Entry]:
    alone = [quantizer(entry, scheme) for entry in weights]
    if len(alone) == 1:
        return alone

    @cache
    def largest() -> float:
        return max(float(entry.read().outer_scales.item()) for entry in alone)

    def read(entry: Entry) -> Quantized:
        result: Quantized = quantizer(entry, _fixing(scheme, largest() or 1.0)).read()
        buffers = {**result._buffers, "outer_scales": as_bytes(result.outer_scales)}
        return Quantized._from_buffers(scheme, entry.shape, entry.dtype, "native", buffers)

    return [replace(new, read=partial(read, old)) for old, new in zip(weights, alone, strict=True)]


def _fixing(scheme: Scheme, outer: float) -> Scheme:
    """The same scheme with a fixed outer scale."""
    stored = scheme.scale_format
    assert stored is not None
    return derive(scheme, scale_format=derive("e4m3", scale=outer, rounding=stored.rounding))
