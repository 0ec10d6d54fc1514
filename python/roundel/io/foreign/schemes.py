"""Fitting a user's scheme to a layout."""

from collections.abc import Iterable

from roundel._scheme import Scheme, derive


def has_element(scheme: Scheme, name: str) -> bool:
    """Whether the codes of a scheme mean what those of the named float do."""
    fields = ("kind", "bits", "precision", "max", "min", "min_positive", "nan_code", "inf_code")
    return all(getattr(scheme, field) == getattr(Scheme(name), field) for field in fields)


def has_plain_scales(scheme: Scheme, names: Iterable[str]) -> bool:
    """Whether scales are stored, on one level, in one of the named floats."""
    stored = scheme.scale_format
    if stored is None or stored.scale is not None:
        return False
    return any(has_element(stored, name) for name in names)


def whole_numbers(kind: str, bits: int) -> Scheme:
    """The "int" or "uint" scheme whose values are its codes, for packing and unpacking them."""
    return derive(f"{kind}{bits}", scale=1)
