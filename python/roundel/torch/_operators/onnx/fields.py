"""The keys of a scheme that are not properties of Scheme, read from its expansion."""

import re

import numpy as np

from roundel._scheme import Scheme


def field(scheme: Scheme, key: str, absent: str = "") -> str:
    """The text of a key; `absent` if the key does not apply to the scheme."""
    no_tables = re.sub(r"table=\([^)]*\)", "table=", scheme.expansion)
    own_keys = re.sub(r"\(.*\)", "", no_tables).partition(":")[2]
    return dict(pair.split("=") for pair in own_keys.split(",")).get(key, absent)


def float32_field(scheme: Scheme, key: str) -> float:
    text = field(scheme, key)
    return 2.0 ** int(text[2:]) if text.startswith("2^") else float(np.float32(text))
