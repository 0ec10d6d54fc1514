"""Descriptions of elements and schemes, and the tables of named ones."""

from __future__ import annotations

from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property

import numpy as np

DETERMINISTIC_MODES = ("nearest", "nearest_away", "toward_zero", "up", "down", "odd")
MODES = (*DETERMINISTIC_MODES, "stochastic")
SPECIALS = ("ieee", "fn", "fnuz", "p3109", "none", "fnu")
POW2_RULES = ("pow2", "pow2_ceil", "pow2_even", "pow2_rceil")
RULES = ("absmax", "minmax", "signed_max", "range", *POW2_RULES)
TWO = Fraction(2)


@dataclass(frozen=True)
class Float:
    exp: int
    man: int
    bias: int
    specials: str = "ieee"
    subnormals: bool = True

    @property
    def signed(self):
        return self.specials != "fnu"

    @property
    def bits(self):
        return self.signed + self.exp + self.man

    @property
    def sign_bit(self):
        return 1 << (self.exp + self.man)

    @property
    def has_negative_zero(self):
        return self.specials in ("ieee", "fn", "none")

    @property
    def inf_code(self):
        ones = self.sign_bit - 1
        return {"ieee": ones >> self.man << self.man, "p3109": ones}.get(self.specials)

    @property
    def nan_code(self):
        if self.specials == "ieee":
            return self.inf_code | 1 << (self.man - 1) if self.man else None
        if self.specials in ("fn", "fnu"):
            return self.sign_bit - 1
        return None if self.specials == "none" else self.sign_bit

    @property
    def max_code(self):
        if self.inf_code is not None:
            return self.inf_code - 1
        return self.sign_bit - (2 if self.specials in ("fn", "fnu") else 1)

    def magnitude(self, code):
        """The exact value of a code without its sign, on the grid continued past the largest."""
        e, m = divmod(code, 1 << self.man)
        fraction = Fraction(m, 1 << self.man)
        if e > 0 or not self.signed:
            return (1 + fraction) * TWO ** (e - self.bias)
        return fraction * TWO ** (1 - self.bias) if self.subnormals else Fraction(0)

    @cached_property
    def max(self):
        return float(self.magnitude(self.max_code))

    @property
    def min(self):
        return -self.max if self.signed else self.least

    @cached_property
    def least(self):
        """The least positive value."""
        code = 0 if not self.signed else 1 if self.subnormals else 1 << self.man
        return float(self.magnitude(code))

    @property
    def overflow_rules(self):
        rules = ["saturate", "saturate_finite"]
        rules += ["inf"] * (self.inf_code is not None)
        return rules + ["nan"] * (self.nan_code is not None)

    def spelling(self):
        keys = {"exp": self.exp, "man": self.man, "bias": self.bias, "specials": self.specials}
        return "float", keys | ({} if self.subnormals else {"subnormals": "false"})


@dataclass(frozen=True)
class Integer:
    """`intN` or `uintN`, or with `fl` a fixed-point element."""

    bits: int
    signed: bool = True
    symmetric: bool = False
    fl: int | None = None
    clamp: bool = True

    inf_code = None
    nan_code = None

    @property
    def max_code(self):
        return 2 ** (self.bits - self.signed) - 1

    @property
    def min_code(self):
        return self.symmetric - 2 ** (self.bits - 1) if self.signed else 0

    @property
    def least(self):
        return 2.0 ** -(self.fl or 0)

    @property
    def max(self):
        return self.max_code * self.least

    @property
    def min(self):
        return self.min_code * self.least

    @property
    def overflow_rules(self):
        return ["saturate", "saturate_finite"] + ["wrap"] * (not self.symmetric)

    def spelling(self):
        keys = {"symmetric": str(self.symmetric).lower()} if self.signed and self.bits > 1 else {}
        if self.fl is None:
            return f"{'int' if self.signed else 'uint'}{self.bits}", keys
        bounds = keys if self.clamp else {"clamp": "false"}
        return "fixed", {"wl": self.bits, "fl": self.fl} | bounds


@dataclass(frozen=True)
class Codebook:
    """`table` holds float32 numbers, in the order of their codes."""

    table: tuple[float, ...]

    inf_code = None
    nan_code = None
    overflow_rules = ("saturate",)

    @classmethod
    def of(cls, entries):
        return cls(tuple((np.float32(entries) + np.float32(0)).tolist()))

    @property
    def bits(self):
        return max(1, (len(self.table) - 1).bit_length())

    @cached_property
    def values(self):
        return np.unique(self.table)

    @property
    def max(self):
        return max(self.table)

    @property
    def min(self):
        return min(self.table)

    @property
    def signed(self):
        return self.min < 0

    @property
    def least(self):
        return min(entry for entry in self.table if entry > 0)

    @cached_property
    def thresholds(self):
        """Between neighbouring values. Rounding a sum to float64 first does no harm."""
        lo, hi = self.values[:-1], self.values[1:]
        middle = ((lo + hi) / 2).astype(np.float32)
        below = np.nextafter(middle, np.float32(-np.inf), where=middle == hi, out=middle)
        return below.astype(np.float64)

    def round(self, recipe, t, random):
        """The value that each `t`, in the working precision, takes."""
        values, wide = self.values, t.astype(np.float64)
        if values.size == 1:
            return np.full(t.shape, values[0])
        gap = np.clip(np.searchsorted(values, wide) - 1, 0, values.size - 2)
        lo, hi, threshold = values[gap], values[gap + 1], self.thresholds[gap]

        def by_chance():
            low, high, span = lo.astype(t.dtype), hi.astype(t.dtype), 2.0**recipe.random_bits
            d = np.where(t < 0, high - t, t - low) / (high - low)
            return (np.rint(d.astype(np.float64) * span) + random >= span) != (t < 0)

        away = (wide == threshold) & (threshold > 0) & (threshold != lo)
        goes_up = {
            "nearest": lambda: wide > threshold,
            "nearest_away": lambda: (wide > threshold) | away,
            "toward_zero": lambda: np.abs(hi) < np.abs(lo),
            "up": lambda: True,
            "down": lambda: False,
            "stochastic": by_chance,
        }[recipe.rounding]()
        return np.where((wide >= hi) | ((wide > lo) & goes_up), hi, lo)

    def encode(self, value, t):
        """The first code of each value, or the last if it was rounded from a larger `t`."""
        codes = [np.flatnonzero(np.equal(self.table, entry)) for entry in self.values]
        first, last = np.array([same[[0, -1]] for same in codes]).T
        rank = np.searchsorted(self.values, value).clip(max=self.values.size - 1)
        return np.where(t > value, last[rank], first[rank])

    def decode(self, code):
        return np.pad(self.table, (0, 2**self.bits - len(self.table)))[code]

    def spelling(self):
        return "codebook", {"table": f"({','.join(map(repr, self.table))})"}


@dataclass(frozen=True)
class Recipe:
    """A scheme. `scale` is None, a float32 number or the name of a rule."""

    element: Float | Integer | Codebook
    rounding: str = "nearest"
    overflow: str = "saturate"
    random_bits: int = 16
    scale: str | float | None = None
    zero_point: int = 0
    group: str = "tensor"
    scale_format: Recipe | None = None
    scale_min: float = 0.0
    scale_use: str = "stored"
    quotient: str = "divide"
    offset_format: Recipe | None = None

    @property
    def computed(self):
        return isinstance(self.scale, str)

    @property
    def storage(self):
        """The scheme that holds the scales."""
        return self.scale_format or NAMED["fp32"]

    @property
    def offset_storage(self):
        return self.offset_format or NAMED["fp32"]

    @property
    def unbounded(self):
        return isinstance(self.element, Integer) and not self.element.clamp

    def but(self, **changes):
        return replace(self, **changes)

    def __str__(self):
        name, keys = self.element.spelling()
        keys["rounding"] = self.rounding
        if self.rounding == "stochastic":
            keys["random_bits"] = self.random_bits
        if not self.unbounded:
            keys["overflow"] = self.overflow
            keys |= self._scale_keys()
        return name + ":" + ",".join(f"{key}={value}" for key, value in keys.items())

    def _scale_keys(self):
        if self.scale is None:
            return {"scale": "none"}
        if not self.computed:
            keys = {"scale": self.scale.hex(), "quotient": self.quotient}
            return keys | ({"zero_point": self.zero_point} if self.zero_point else {})
        offsets = {"offset_format": f"({self.offset_storage})"} if self.scale == "range" else {}
        return offsets | {
            "scale": self.scale,
            "group": self.group,
            "scale_format": f"({self.storage})",
            "scale_min": self.scale_min.hex(),
            "scale_use": self.scale_use,
            "quotient": self.quotient,
        }


def _unscaled(*fields):
    element = Float(*fields)
    return Recipe(
        element,
        rounding="nearest" if element.signed else "nearest_away",
        overflow="saturate" if element.inf_code is None else "inf",
    )


NAMED = {
    "fp32": _unscaled(8, 23, 127),
    "tf32": _unscaled(8, 10, 127),
    "bf16": _unscaled(8, 7, 127),
    "fp16": _unscaled(5, 10, 15),
    "e5m2": _unscaled(5, 2, 15),
    "e4m3": _unscaled(4, 3, 7, "fn"),
    "e4m3fnuz": _unscaled(4, 3, 8, "fnuz"),
    "e5m2fnuz": _unscaled(5, 2, 16, "fnuz"),
    "e3m4": _unscaled(3, 4, 3),
    "e3m2": _unscaled(3, 2, 3, "none"),
    "e2m3": _unscaled(2, 3, 1, "none"),
    "e2m1": _unscaled(2, 1, 1, "none"),
    "e8m0": _unscaled(8, 0, 127, "fnu"),
    "float8_e4m3": _unscaled(4, 3, 7),
    "float8_e4m3b11fnuz": _unscaled(4, 3, 11, "fnuz"),
} | {f"binary8p{p}": _unscaled(8 - p, p - 1, 2 ** (7 - p), "p3109") for p in range(1, 8)}


def _microscaled(element):
    return Recipe(element, scale="pow2", group="32", scale_format=NAMED["e8m0"])


def _gguf(element, scale, rounding):
    return Recipe(
        element,
        rounding,
        scale=scale,
        group="32",
        scale_format=NAMED["fp16"],
        offset_format=NAMED["fp16"] if scale == "range" else None,
        scale_use="exact",
        quotient="reciprocal",
    )


def _super_blocks(element, group, inner):
    """A K-quant: 256 values, whose scales are integers under a float16."""
    signed = inner.signed
    rule = "signed_max" if signed else "absmax"
    level = Recipe(inner, scale=rule, group=str(256 // group), scale_format=NAMED["fp16"])
    recipe = Recipe(element, scale="signed_max", group=str(group), scale_format=level)
    return recipe if signed else recipe.but(scale="range", offset_format=level)


_IQ4 = Codebook.of([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])

PRESETS = {
    "bfp:wl=8": Recipe(Integer(8, symmetric=True), scale="pow2"),
    "mxfp8": _microscaled(NAMED["e4m3"].element),
    "mxfp8_e5m2": _microscaled(NAMED["e5m2"].element),
    "mxfp6": _microscaled(NAMED["e3m2"].element),
    "mxfp6_e2m3": _microscaled(NAMED["e2m3"].element),
    "mxfp4": _microscaled(NAMED["e2m1"].element),
    "mxint8": _microscaled(Integer(8, symmetric=True, fl=6)),
    "nvfp4": NAMED["e2m1"].but(
        scale="absmax",
        group="16",
        scale_format=NAMED["e4m3"].but(scale="absmax"),
        scale_min=2.0**-6,
        quotient="reciprocal",
    ),
    "q8_0": _gguf(Integer(8, symmetric=True), "absmax", "nearest_away"),
    "q5_1": _gguf(Integer(5, signed=False), "range", "offset_half_up"),
    "q5_0": _gguf(Integer(5), "signed_max", "offset_half_up"),
    "q4_1": _gguf(Integer(4, signed=False), "range", "offset_half_up"),
    "q4_0": _gguf(Integer(4), "signed_max", "offset_half_up"),
    "q6_k": _super_blocks(Integer(6), 16, Integer(8)),
    "q5_k": _super_blocks(Integer(5, signed=False), 32, Integer(6, signed=False)),
    "q4_k": _super_blocks(Integer(4, signed=False), 32, Integer(6, signed=False)),
    "q3_k": _super_blocks(Integer(3), 16, Integer(6)),
    "q2_k": _super_blocks(Integer(2, signed=False), 16, Integer(4, signed=False)),
    "iq4_nl": Recipe(_IQ4, scale="signed_max", group="32", scale_format=NAMED["fp16"]),
    "iq4_xs": _super_blocks(_IQ4, 32, Integer(6)),
}
