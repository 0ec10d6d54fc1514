"""Whole schemes applied to whole tensors."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .elements import can_hold, encode, quiet, round_element
from .formats import Codebook, Recipe
from .layout import group_numbers, pack
from .philox import draw
from .precision import largest, multiply, narrow, widen, working
from .scales import compute_offsets, compute_scales, finite
from .search import search


def _pack_values(element, values):
    return pack(encode(element, widen(values).ravel()), element.bits)


@dataclass
class Parts:
    """A quantized tensor. `elements` are the decoded codes, zero point included, as a vector."""

    recipe: Recipe
    shape: tuple
    elements: np.ndarray
    scales: np.ndarray | None = None
    zero_points: np.ndarray | None = None
    outer_scales: np.ndarray | None = None
    inner_scales: np.ndarray | None = None
    unstorable: np.ndarray | None = None
    quotients: np.ndarray | None = None
    offsets: np.ndarray | None = None
    inner_offsets: np.ndarray | None = None
    outer_offsets: np.ndarray | None = None

    @cached_property
    def codes(self):
        return encode(self.recipe.element, self.elements, self.quotients).reshape(self.shape)

    def buffers(self):
        """The bytes of the native layout."""
        recipe, storage = self.recipe, self.recipe.storage
        buffers = {"codes": pack(self.codes, recipe.element.bits)}
        if recipe.computed:
            buffers["scales"] = _pack_values(storage.element, self.inner_scales)
        if recipe.scale == "minmax":
            buffers["zero_points"] = _pack_values(recipe.element, self.zero_points)
        if recipe.scale == "range":
            buffers["offsets"] = _pack_values(recipe.offset_storage.element, self.inner_offsets)
        if recipe.offset_storage.computed:
            outer = recipe.offset_storage.storage.element
            buffers["outer_offsets"] = _pack_values(outer, self.outer_offsets)
        if storage.computed:
            buffers["outer_scales"] = _pack_values(storage.storage.element, self.outer_scales)
        return buffers

    @quiet
    def values(self, dtype):
        recipe, value = self.recipe, self.elements
        if recipe.scale is not None:
            group = recipe.group if recipe.computed else "tensor"
            numbers, _ = group_numbers(self.shape, group)
            if self.zero_points is not None:
                value = value - self.zero_points.ravel()[numbers]
            value = multiply(value, self.scales.ravel()[numbers], working(dtype))
            if self.offsets is not None:
                value = value - self.offsets.ravel()[numbers].astype(working(dtype))
            value = widen(value)
        if recipe.computed:
            limit = largest(dtype)
            value = np.where(np.isfinite(self.elements), np.clip(value, -limit, limit), value)
        return narrow(value, dtype).reshape(self.shape)


def _quotients(recipe, x, divisor, reciprocal):
    return x * reciprocal if recipe.quotient == "reciprocal" else x / divisor


def _under_fixed_scale(recipe, x, random):
    scale = x.dtype.type(recipe.scale)
    t = _quotients(recipe, x, scale, finite(1 / scale)).ravel()
    elements = round_element(recipe, t, np.isinf(x).ravel(), random, recipe.zero_point)
    zero_point = np.array(recipe.zero_point) if recipe.zero_point else None
    return Parts(recipe, x.shape, elements, np.array(scale, np.float32), zero_point, quotients=t)


def _zero_points(element, scales):
    shift = widen(np.rint(scales.lowest.astype(scales.divisor.dtype) / scales.divisor))
    shift[scales.zero | scales.spoiled] = 0
    return np.clip(element.min - shift, element.min, element.max).astype(np.int64)


def _under_computed_scale(recipe, x, random, searched=None):
    offsets = compute_offsets(recipe, x) if recipe.scale == "range" else None
    scales = compute_scales(recipe, offsets.spans if offsets else x, x.dtype.type, searched)
    numbers, flat = scales.numbers, x.ravel()
    if offsets:
        flat = flat + offsets.addends.astype(x.dtype)[numbers]
    t = _quotients(recipe, flat, scales.divisor[numbers], scales.reciprocal[numbers])
    t = np.where(scales.spoiled[numbers], 0, np.where(scales.zero[numbers], flat, t))
    zero_points, shift = None, 0
    if recipe.scale == "minmax":
        zero_points = _zero_points(recipe.element, scales).reshape(scales.shape)
        shift = zero_points.ravel()[numbers]
    elements = round_element(recipe, t, np.zeros(t.shape, bool), random, shift)
    if isinstance(recipe.element, Codebook):
        idle = (scales.zero | scales.spoiled)[numbers]
        elements[idle] = round_element(recipe.but(rounding="nearest"), t[idle])
    stored = scales.stored.reshape(scales.shape)
    return Parts(
        recipe,
        x.shape,
        elements,
        stored,
        zero_points,
        scales.outer,
        scales.inner,
        quotients=t,
        offsets=offsets and offsets.stored,
        inner_offsets=offsets and offsets.inner,
        outer_offsets=offsets and offsets.outer,
    )


@quiet
def quantize_under(given, x, **stream):
    """Finite values under the scales of `given`, which are finite too."""
    recipe, flat = given.recipe, x.astype(working(x.dtype)).ravel()
    numbers, shape = group_numbers(x.shape, recipe.group)
    random = draw(x.size, recipe.random_bits, **stream) if recipe.rounding == "stochastic" else 0
    scale = given.scales.ravel().astype(flat.dtype)
    reciprocal = 1 / scale
    if given.outer_scales is not None:
        outer_numbers, _ = group_numbers(shape, recipe.storage.group)
        outer = given.outer_scales.ravel()[outer_numbers].astype(flat.dtype)
        reciprocal = 1 / outer / given.inner_scales.astype(flat.dtype)
    if given.offsets is not None:
        flat = flat + given.offsets.ravel()[numbers].astype(flat.dtype)
    t = _quotients(recipe, flat, scale[numbers], finite(reciprocal)[numbers])
    t = np.where(scale[numbers] == 0, flat, t)
    shift = 0 if given.zero_points is None else given.zero_points.ravel()[numbers]
    elements = round_element(recipe, t, np.zeros(t.shape, bool), random, shift)
    if isinstance(recipe.element, Codebook) and 0 not in recipe.element.table:
        idle = scale[numbers] == 0
        t[idle] = 0
        elements[idle] = round_element(recipe.but(rounding="nearest"), t[idle])
    return replace(given, elements=elements, quotients=t)


@quiet
def quantize(recipe, x, draw=draw, **stream):
    """`stream` is the seed, stream and offset of stochastic rounding."""
    dtype, x = x.dtype, x.astype(working(x.dtype))
    random = draw(x.size, recipe.random_bits, **stream) if recipe.rounding == "stochastic" else 0
    if recipe.scale is None:
        elements = round_element(recipe, x.ravel(), random=random)
        parts = Parts(recipe, x.shape, elements, quotients=x.ravel())
    elif recipe.scale == "mse":
        best = search(recipe, x, lambda c: _under_computed_scale(recipe, x, 0, c).values(dtype))
        parts = _under_computed_scale(recipe, x, 0, best)
    elif recipe.computed:
        parts = _under_computed_scale(recipe, x, random)
    else:
        parts = _under_fixed_scale(recipe, x, random)
    parts.unstorable = ~can_hold(recipe.element, parts.elements)
    if recipe.computed and recipe.storage.element.nan_code is None:
        parts.unstorable |= ~np.isfinite(x).ravel()
    if not recipe.computed and recipe.overflow == "saturate_finite":
        parts.unstorable |= np.isinf(x).ravel() & (recipe.element.inf_code is None)
    return parts
