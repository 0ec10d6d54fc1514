"""Fitting a user's scheme to a layout."""

import re
from collections.abc import Iterable

from roundel._scheme import Scheme

# The names of elements that leave the grouping and the scales' format open, unlike q8_0 or mxfp4.
_BARE = re.compile(r"(torch\.)?(u?int\d+|(float8_)?e4m3(fn)?)")


def with_default(text: str, key: str, value: object) -> str:
    """Add a key to the text of a scheme, unless the text or the preset that it names sets it."""
    text = "".join(text.lower().split())
    name, colon, keys = text.partition(":")
    scheme = Scheme(text)
    is_fixed = scheme.scale is not None and scheme.scale_format is None
    if is_fixed or not _BARE.fullmatch(name) or f",{key}=" in "," + re.sub(r"\(.*?\)", "", keys):
        return text
    return f"{text}{',' if colon else ':'}{key}={value}"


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
