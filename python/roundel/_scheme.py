"""Schemes, parsed by the C library and remembered by their text."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple, NoReturn, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from roundel import _core

_PICKLE_VERSION = 1


class Grouping(NamedTuple):
    """Which values share a scale. A size that the kind does not have is 0."""

    kind: Literal["tensor", "row", "axis", "run", "flat", "tile"]
    length: int = 0  # Of a run along a row or through the flattened tensor, or a tile's width.
    rows: int = 0  # A tile's height.
    axis: int = 0  # May be negative.

    def __str__(self) -> str:
        forms = {"axis": "axis{axis}", "run": "{length}", "flat": "flat{length}"}
        form = (forms | {"tile": "{rows}x{length}"}).get(self.kind, self.kind)
        return form.format(**self._asdict())


class Fields(NamedTuple):
    """A parsed scheme. `rdl_scheme_info` in include/roundel/scheme.h explains each field."""

    text: str
    expansion: str
    bits_per_value: float

    kind: str
    bits: int
    precision: int
    max: float
    min: float
    min_positive: float
    min_normal: float
    nan_code: int
    inf_code: int
    has_negative_zero: bool
    signed_codes: bool
    exp: int
    man: int
    bias: int
    subnormals: bool
    specials: str | None
    fraction_bits: int
    symmetric: bool
    table: bytes  # A codebook's entries as float32.

    rounding: str
    random_bits: int
    overflow: str

    group: str | None
    grouping: Grouping
    scale: str | None
    scale_rule: str
    scale_format: Scheme | None
    fixed_scale: float
    fixed_zero_point: int
    has_zero_point: bool
    scale_min: float
    reciprocal: bool
    exact_scale: bool
    offset_format: Scheme | None
    gguf_type: str | None


@final
class Scheme:
    """An element format, a grouping, a scale rule and a rounding mode.

    `Scheme("int4:group=32")` parses the text form, `name[:key=value,...]`, and raises ValueError
    on a bad one. Schemes are immutable, hashable and picklable. Two are equal when their canonical
    texts, `str(scheme)`, are. Ranges are those of the element, before scaling.
    """

    __module__ = "roundel"  # Pickles name the public path.
    __slots__ = ("_fields", "_handle", "_stochastic")

    _fields: Fields
    _handle: _core._Handle
    _stochastic: bool

    def __new__(cls, text: str | Scheme) -> Scheme:
        return resolve(text, None)

    @staticmethod
    def names() -> list[str]:
        """The named formats and presets, each a text that parses."""
        return _core.scheme_names()

    @property
    def expansion(self) -> str:
        """The text with no preset and every default written out: the form to store."""
        return self._fields.expansion

    @property
    def kind(self) -> str:
        """The kind of element: "float", "int", "uint", "fixed" or "codebook"."""
        return self._fields.kind

    @property
    def bits(self) -> int:
        """The bits of one code."""
        return self._fields.bits

    @property
    def bits_per_value(self) -> float:
        """`bits`, plus a value's share of what a group of fixed size stores, such as its scale."""
        return self._fields.bits_per_value

    @property
    def precision(self) -> int:
        """The significant bits of the largest values, counting a leading 1; a codebook's `bits`."""
        return self._fields.precision

    @property
    def max(self) -> float:
        """The largest finite value; infinity under `clamp=false`."""
        return self._fields.max

    @property
    def min(self) -> float:
        """The lowest finite value; minus infinity under `clamp=false`."""
        return self._fields.min

    @property
    def min_positive(self) -> float:
        """The least positive value; 0 for a codebook that has none."""
        return self._fields.min_positive

    @property
    def min_normal(self) -> float:
        """The least positive normal value; the same as `min_positive` unless it is a float."""
        return self._fields.min_normal

    @property
    def nan_code(self) -> int | None:
        """The code written for NaN, if the element has one."""
        code = self._fields.nan_code
        return None if code < 0 else code

    @property
    def inf_code(self) -> int | None:
        """The code of positive infinity, if the element has one."""
        code = self._fields.inf_code
        return None if code < 0 else code

    @property
    def has_negative_zero(self) -> bool:
        """Whether the element has a code for -0."""
        return self._fields.has_negative_zero

    @property
    def rounding(self) -> str:
        """The rounding mode, as in the text form."""
        return self._fields.rounding

    @property
    def random_bits(self) -> int:
        """The random bits drawn for each value; 0 unless the rounding is stochastic."""
        return self._fields.random_bits

    @property
    def overflow(self) -> str:
        """The overflow rule, as in the text form."""
        return self._fields.overflow

    @property
    def group(self) -> str | None:
        """The grouping, as a string of the text form; None if unscaled."""
        return self._fields.group

    @property
    def scale(self) -> str | None:
        """The scale rule or the fixed scale, as a string of the text form; None if unscaled."""
        return self._fields.scale

    @property
    def scale_format(self) -> Scheme | None:
        """The scheme that the scales are stored under; None unless they are computed."""
        return self._fields.scale_format

    @property
    def offset_format(self) -> Scheme | None:
        """The scheme that the offsets are stored under; None unless the scale is `range`."""
        return self._fields.offset_format

    @property
    def table(self) -> NDArray[np.float32] | None:
        """A codebook's entries in the order of their codes, as a new float32 array; else None."""
        entries = self._fields.table
        return np.frombuffer(entries, np.float32).copy() if entries else None

    def values(self) -> NDArray[np.float64]:
        """The element's distinct finite values in ascending order, as float64; up to 24 bits."""
        values = np.empty(_core.count_values(self._handle), np.float64)
        _core.list_values(self._handle, values)
        return values

    def __str__(self) -> str:
        return self._fields.text

    def __repr__(self) -> str:
        return f"Scheme({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other) if isinstance(other, Scheme) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._fields.text)

    def __reduce__(self) -> tuple[type[Scheme], tuple[str], dict[str, int]]:
        return Scheme, (self.expansion,), {"version": _PICKLE_VERSION}

    def __setstate__(self, state: dict[str, int]) -> None:
        if (version := state.get("version")) != _PICKLE_VERSION:
            raise ValueError(
                f"this Scheme was pickled in version {version!r:.20} of the format, but this "
                f"Roundel reads version {_PICKLE_VERSION}: upgrade it"
            )

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"cannot set {name}: a Scheme is immutable")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"cannot delete {name}: a Scheme is immutable")


@functools.lru_cache(maxsize=1024)
def _parse(text: str, rounding: str | None = None, changes: str = "") -> Scheme:
    handle = _core.parse_scheme(text, changes)
    if rounding is not None:
        handle = _core.with_rounding(handle, rounding)
    found = _core.describe_scheme(handle)
    found["grouping"] = Grouping(*(found.pop(f"group_{name}") for name in Grouping._fields))
    for key in "scale_format", "offset_format":
        found[key] = found[key] and _parse(found[key])
    scheme = object.__new__(Scheme)
    object.__setattr__(scheme, "_handle", handle)
    object.__setattr__(scheme, "_fields", Fields(**found))
    object.__setattr__(scheme, "_stochastic", found["random_bits"] > 0)
    return scheme


def resolve(scheme: str | Scheme, rounding: str | None) -> Scheme:
    """The Scheme that a call's `scheme` and `rounding` arguments stand for."""
    if rounding is None:
        if type(scheme) is str:
            return _parse(scheme)  # The cache is quickest with a lone text as its key.
        if type(scheme) is Scheme:
            return scheme
    elif not isinstance(rounding, str):
        raise TypeError(f"rounding must be a text such as 'stochastic', not {rounding!r:.60}")
    if type(scheme) is Scheme:
        return _parse(scheme.expansion, rounding)
    if isinstance(scheme, str):
        return _parse(scheme, rounding)
    raise TypeError(f"a scheme must be a Scheme or a text such as 'e4m3', not {scheme!r:.60}")


# What a key of the text form may be given: a word, a number, a flag, a scale_format or a table.
Value: TypeAlias = str | float | Grouping | Scheme | Sequence[float] | None


def derive(base: str | Scheme, **keys: Value) -> Scheme:
    """`base` with some keys of the text form changed. None leaves a key as it is.

    Keys that `base` leaves to their defaults follow the change: `derive("e4m3", group="row")` gets
    absmax scales. `base` may be a name that needs keys, as in `derive("float", exp=5, man=2)`.
    """
    pairs = (f"{key}={_spell(value)}" for key, value in keys.items() if value is not None)
    return _parse(str(base), None, ",".join(pairs))


def _spell(value: Value) -> str:
    if isinstance(value, Scheme):
        return f"({value.expansion})"
    if isinstance(value, float):
        return value.hex()
    if isinstance(value, Sequence) and not isinstance(value, str | Grouping):
        return f"({','.join(map(_spell, value))})"
    return str(value)


def sets(base: str | Scheme, key: str) -> bool:
    """Whether a text, or the name that it begins with, gives `key` a value of its own."""
    return _core.text_sets(str(base), key)


def with_defaults(base: str | Scheme, **keys: Value) -> Scheme:
    """`derive`, for only those keys that `base` leaves open.

    A fixed scale leaves none. Nor do `bfp` and `fixed`, the names that take `wl`: with no group,
    they mean one scale for the tensor.
    """
    if Scheme(base)._fields.scale_rule == "fixed" or sets(base, "wl"):
        return Scheme(base)
    return derive(base, **{key: value for key, value in keys.items() if not sets(base, key)})
