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
    shared = _shared(weights, scheme, quantizer)

    def read(entry: Entry) -> Quantized:
        return restored(quantizer(entry, shared[entry.name]()).read(), scheme)

    return [
        replace(entry, scheme=scheme, read=partial(read, entry))
        if entry.name in shared
        else quantizer(entry, scheme)
        for entry in weights
    ]


def shared_schemes(
    weights: Sequence[Entry], scheme: Scheme, quantizer: Quantizer
) -> dict[str, Scheme]:
    """For each fused weight, the scheme whose outer scale is fixed to that of its set."""
    return {name: find() for name, find in _shared(weights, scheme, quantizer).items()}


def set_of(name: str) -> tuple[str, str]:
    """What the names of weights that are fused have in common."""
    match = next(filter(None, (re.search(ending, name) for ending in _FUSED)), None)
    return (name[: match.start()], match.re.pattern) if match else (name, "")


def restored(result: Quantized, scheme: Scheme) -> Quantized:
    """A result under such a scheme as one under `scheme`, which stores its outer scale."""
    if result.scheme == scheme:
        return result
    buffers = {**result._buffers, "outer_scales": as_bytes(result.outer_scales)}
    return Quantized._from_buffers(scheme, result.shape, result.dtype, "native", buffers)


def _shared(
    weights: Sequence[Entry], scheme: Scheme, quantizer: Quantizer
) -> dict[str, Callable[[], Scheme]]:
    if scheme.scale_format is None or scheme.scale_format.scale is None:
        return {}
    sets: dict[tuple[str, str], list[Entry]] = {}
    for entry in weights:
        sets.setdefault(set_of(entry.name), []).append(entry)

    @cache
    def find(key: tuple[str, str]) -> Scheme:
        outer = (quantizer(entry, scheme).read().outer_scales.item() for entry in sets[key])
        return _fixing(scheme, float(max(outer)) or 1.0)

    return {e.name: partial(find, key) for key, own in sets.items() if len(own) > 1 for e in own}


def _fixing(scheme: Scheme, outer: float) -> Scheme:
    """The same scheme with a fixed outer scale."""
    stored = scheme.scale_format
    assert stored is not None
    return derive(scheme, scale_format=derive("e4m3", scale=outer, rounding=stored.rounding))
