"""Seeded formats, schemes and inputs, chosen to sit on the edges."""

import math

import ml_dtypes
import numpy as np

from .elements import decode, floor_log2, quiet, step_exponent
from .formats import (
    DETERMINISTIC_MODES,
    MODES,
    NAMED,
    POW2_RULES,
    RULES,
    SPECIALS,
    Float,
    Integer,
    Recipe,
)
from .layout import group_numbers
from .precision import largest, narrow, widen


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def between(rng, low, high):
    return int(rng.integers(low, high + 1))


def every_16_bit(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def any_bits(rng, count, dtype):
    return np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype).copy()


def specials(dtype):
    info = ml_dtypes.finfo(dtype)
    sizes = widen([0, info.smallest_subnormal, info.smallest_normal, 1, info.max, np.inf, np.nan])
    return np.concatenate([sizes, -sizes]).astype(dtype)


@quiet
def with_neighbours(values, dtype):
    """The values as `dtype` and the numbers on either side of each, with both signs."""
    patterns = narrow(np.abs(values), dtype).view(f"u{np.dtype(dtype).itemsize}")
    sizes = np.concatenate([patterns - (patterns > 0), patterns, patterns + 1]).view(dtype)
    return np.concatenate([sizes, -sizes])


def grid(element, limit=None, rng=None):
    """Non-negative grid points up to one past the largest: all, or about `limit` with both ends."""
    top = element.max_code
    if limit is None or top <= limit:
        codes = np.arange(top + 1)
    else:
        ends = np.arange(limit // 8)
        powers = 1 << np.arange(top.bit_length())
        middle = rng.integers(top, size=limit // 2)
        codes = np.concatenate([ends, top - ends, powers, powers - 1, middle])
    points = np.unique(np.append(decode(element, codes), 0.0))
    return np.append(points, next_above(element, points[-1:]))


def next_above(element, points):
    return points + np.ldexp(1.0, step_exponent(element, points))


def ties(element, points):
    return (points + next_above(element, points)) / 2


def edges(rng, element, dtype, limit):
    """Grid points and ties with their neighbours, values between them, and any bits at all."""
    points = grid(element, limit, rng)
    inside = points + rng.random(points.size) * (next_above(element, points) - points)
    far = element.max * 2.0 ** rng.uniform(0, 70, 16) if element.max < 2.0**900 else []
    near = with_neighbours(np.concatenate([points, ties(element, points), inside, far]), dtype)
    return np.concatenate([near, specials(dtype), any_bits(rng, limit, dtype)])


def random_float(rng, extreme=True):
    while True:
        exp, kind = between(rng, 1, 8), pick(rng, *SPECIALS)
        man = pick(rng, 0, 1, between(rng, 0, 7), between(rng, 0, 23), between(rng, 21, 23))
        usual = 2 ** (exp - 1) - 1
        biases = [usual, usual + between(rng, -8, 8), between(rng, -130, 155)]
        biases += [between(rng, -512, 512), pick(rng, -512, 512, 126, 127, 128, 150)] * extreme
        element = Float(exp, man, pick(rng, *biases), kind, kind == "fnu" or rng.random() < 0.7)
        if element.max > 0:
            return element


def _random_width(rng, least):
    return pick(rng, 4, 8, between(rng, least, 8), between(rng, least, 32), between(rng, 22, 32))


def random_fixed(rng):
    bits = _random_width(rng, 1)
    places = between(rng, -160, 160), between(rng, -960, 960), pick(rng, -960, 960, 127, 149, -127)
    fl = pick(rng, between(rng, 0, bits), between(rng, -8, 40), *places)
    return Integer(bits, symmetric=bits > 1 and rng.random() < 0.3, fl=fl)


def random_integer(rng):
    signed = rng.random() < 0.65
    return Integer(_random_width(rng, 2), signed, signed and rng.random() < 0.5)


def random_unscaled(rng, element):
    modes = ["nearest", *MODES]
    return Recipe(
        element,
        rounding=pick(rng, *modes),
        overflow=pick(rng, "saturate", *element.overflow_rules),
        random_bits=pick(rng, 16, between(rng, 1, 32)),
    )


def _random_element(rng):
    named = pick(rng, *NAMED.values()).element
    integer = random_integer(rng)
    return pick(rng, named, named, integer, integer, integer, random_float(rng), random_fixed(rng))


def _random_float32(rng):
    exponent = pick(rng, between(rng, -8, 4), between(rng, -8, 4), between(rng, -149, 126))
    return float(np.float32(pick(rng, 1, rng.uniform(1, 2)) * 2.0**exponent))


def _is_plain_integer(element):
    return isinstance(element, Integer) and element.fl is None


def _maybe_offset_half_up(rng, recipe):
    element = recipe.element
    allowed = _is_plain_integer(element) and element.bits <= 16
    shifted = recipe.scale == "minmax" or recipe.zero_point
    if allowed and not shifted and recipe.overflow != "wrap" and rng.random() < 0.2:
        return recipe.but(rounding="offset_half_up")
    return recipe


def random_fixed_scale(rng):
    element = _random_element(rng)
    shifted = _is_plain_integer(element) and rng.random() < 0.6
    recipe = random_unscaled(rng, element).but(
        scale=_random_float32(rng),
        zero_point=between(rng, element.min_code, element.max_code) if shifted else 0,
        quotient=pick(rng, "divide", "reciprocal"),
    )
    return _maybe_offset_half_up(rng, recipe)


def random_group(rng, rank):
    def run():
        return pick(rng, 1, 16, 32, 128, between(rng, 2, 40), between(rng, 41, 5000), 2**31 - 1)

    groups = ["tensor", "row", f"{run()}", f"{run()}", f"flat{run()}"]
    groups += [f"axis{between(rng, -rank, rank - 1)}"] if rank else []
    return pick(rng, *groups, *[f"{run()}x{run()}"] * (rank > 1))


def _takes_computed_scale(element):
    return 2.0**-126 <= element.max < 2.0**129


def _holds_scales(element):
    """Whether all its values are float32 numbers, and one is positive."""
    if isinstance(element, Integer):
        narrow_enough, finest = element.bits <= 24, element.least
    else:
        narrow_enough, finest = True, 2.0 ** (element.signed - element.bias - element.man)
    in_range = finest >= 2.0**-149 and max(element.max, -element.min) <= largest(np.float32)
    return narrow_enough and in_range and element.max > 0


def _random_storage(rng):
    while True:
        common = NAMED[pick(rng, "fp32", "fp16", "bf16", "e8m0", "e4m3")].element
        element = pick(rng, common, common, _random_element(rng))
        if _holds_scales(element):
            return Recipe(element, rounding=pick(rng, "nearest", pick(rng, *DETERMINISTIC_MODES)))


def _random_outer_level(rng, storage, rank):
    if rng.random() < 0.2 or not _takes_computed_scale(storage.element):
        return storage.but(scale=_random_float32(rng))
    unsigned = _is_plain_integer(storage.element) and not storage.element.signed
    outer = pick(rng, NAMED["fp32"], _random_storage(rng))
    signed = _suits("signed_max", storage.element, outer)
    other = "minmax" if unsigned else "signed_max" if signed else "absmax"
    return storage.but(
        scale=pick(rng, "absmax", other, pick(rng, *POW2_RULES)),
        group=random_group(rng, rank),
        scale_format=outer,
        scale_min=pick(rng, 0.0, 0.0, 0.0, _random_float32(rng)),
    )


def _suits(rule, element, storage):
    full_range = not getattr(element, "symmetric", False)
    if rule == "minmax":
        return _is_plain_integer(element) and full_range
    if rule == "range":
        return _is_plain_integer(element) and not element.signed
    if rule == "signed_max" and not (element.signed and storage.element.signed and full_range):
        return False
    return _takes_computed_scale(element)


def random_computed_scale(rng, shape, levels):
    rule = pick(rng, "absmax", "absmax", "minmax", *RULES)
    element, storage = _random_element(rng), _random_storage(rng)
    while not _suits(rule, element, storage):
        element, storage = _random_element(rng), _random_storage(rng)
    group = random_group(rng, len(shape))
    if levels == 2:
        storage = _random_outer_level(rng, storage, len(group_numbers(shape, group)[1]))
    recipe = random_unscaled(rng, element).but(
        scale=rule,
        group=group,
        scale_format=storage,
        scale_min=pick(rng, 0.0, 0.0, 0.0, _random_float32(rng)),
        scale_use=pick(rng, "stored", "stored", "exact"),
        quotient=pick(rng, "divide", "divide", "reciprocal"),
    )
    while rule == "range" and recipe.offset_format is None:
        offsets = _random_storage(rng)
        if offsets.element.min <= 0:
            recipe = recipe.but(offset_format=offsets)
    if rule == "range" and levels == 2 and rng.random() < 0.7:
        rank = len(group_numbers(shape, group)[1])
        offsets = _random_outer_level(rng, recipe.offset_format, rank)
        storage = pick(rng, storage, _random_storage(rng))
        recipe = recipe.but(offset_format=offsets, scale_format=storage, scale_use="stored")
    return _maybe_offset_half_up(rng, recipe)


def random_shape(rng):
    """Small and odd; now and then empty or 0-d."""
    rank = pick(rng, 0, 1, 1, 2, 2, 2, 2, 3, 3, 4)
    shape = [between(rng, 1, 6) for _ in range(rank)]
    if rank:
        shape[-1] = pick(rng, between(rng, 1, 9), between(rng, 10, 150), 32, 64, 256)
        shape[between(rng, 0, rank - 1)] *= rng.random() > 0.05
    return tuple(shape)


def _group_exponents(rng, count, dtype):
    info = ml_dtypes.finfo(dtype)
    bottom, top = floor_log2(widen([info.smallest_subnormal, info.max]))
    low, high = pick(
        rng,
        (-6, 3),
        (-6, 3),
        (-20, 12),
        (bottom, top),
        (bottom, bottom + 36),
        (top - 6, top),
        (max(bottom, -155), min(top, 133)),
    )
    return rng.integers(low, high + 1, count).astype(np.int32)


@quiet
def hostile(rng, shape, dtype, group="tensor", finite=False):
    """Groups of every size: zeros, subnormals, huge values, ties, and perhaps NaN and infinity."""
    numbers, scale_shape = group_numbers(shape, group)
    size, count = numbers.size, math.prod(scale_shape)
    smooth = rng.standard_normal(size) / 2
    # Few distinct values make ties, both between grid points and for the largest magnitude.
    coarse = rng.integers(-16, 17, size) / pick(rng, 8, 16)
    kind = rng.integers(8, size=count)[numbers]
    x = np.select(
        [kind < 2, kind == 2, kind == 3, (kind == 4) & (count > 1 or rng.random() < 0.3)],
        [coarse, np.abs(smooth), -np.abs(smooth), smooth * 0],
        smooth,
    )
    limit = largest(dtype)
    x = np.clip(np.ldexp(x, _group_exponents(rng, count, dtype)[numbers]), -limit, limit)
    x = narrow(x, dtype)
    if size and rng.random() < 0.4:
        odd = specials(dtype)
        odd = odd[np.isfinite(odd)] if finite else odd
        spots = rng.integers(size, size=1 + min(count, size) // 8)
        x[spots] = odd[rng.integers(odd.size, size=spots.size)]
    return x.reshape(shape)


def random_stream(rng):
    def word():
        return pick(rng, 0, between(rng, 1, 1000), int(rng.integers(2**64, dtype=np.uint64)))

    return {"seed": word(), "stream": word(), "offset": word()}
