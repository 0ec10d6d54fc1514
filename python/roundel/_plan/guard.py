"""Quantizing a model's weight, unless that would ruin it."""

import math
from typing import Any

from roundel._compare import Difference, compare, mean
from roundel._quantized import Quantized
from roundel._round import quantize, round
from roundel._scheme import Scheme
from roundel._storage import buffer_shapes
from roundel._text import abridged

# Even int2 with one scale a row, the coarsest in use, loses under 80% of a weight's energy.
_MOST_NOISE = 0.95
_SAMPLE_ROWS = 16


def quantize_weight(weight: Any, scheme: Scheme, **keys: Any) -> Quantized:
    """`quantize`, which refuses to turn a weight into zeros, or finite values into others."""
    if not _may_be_ruined(weight, scheme):
        return quantize(weight, scheme, **keys)
    # The rounded copy is gone before the result takes its memory.
    found = compare(weight, round(weight, scheme, **keys))
    result = quantize(weight, scheme, **keys)
    _refuse_ruin(weight, scheme, found)
    return result


def check_unspoiled(weight: Any, scheme: Scheme) -> None:
    """Refuse what `quantize_weight` would, for a scheme that rounds to nearest."""
    if _may_be_ruined(weight, scheme):
        _refuse_ruin(weight, scheme, compare(weight, round(weight, scheme)))


def _refuse_ruin(weight: Any, scheme: Scheme, found: Difference) -> None:
    if spoiled := found.not_finite - compare(weight, weight).not_finite:
        raise ValueError(
            f"{abridged(scheme)} would turn {spoiled:,} of its finite values into NaN or "
            "infinity; leave it out, or choose another scheme"
        )
    if _is_lost(found):
        raise ValueError(
            f"{abridged(scheme)} would lose nearly all of it, and turn {found.flushed:,} of "
            f"its {math.prod(weight.shape):,} values into zeros; choose a scheme with a scale "
            "for each few values, such as nf4, mxfp4 or q8_0"
        )


def _may_be_ruined(weight: Any, scheme: Scheme) -> bool:
    """A few rows clear a scheme that scales them by themselves."""
    is_local = scheme._fields.grouping.kind in ("row", "run", "flat")
    if not is_local or len(weight.shape) != 2 or not math.isfinite(mean(weight)):
        return True
    sample = weight[:: max(1, len(weight) // _SAMPLE_ROWS)]
    found = compare(sample, round(sample, scheme, seed=0))
    return not found.signal or _is_lost(found)


def _is_lost(found: Difference) -> bool:
    return found.noise > _MOST_NOISE * found.signal


def activation_scheme(activations: str | Scheme | None, width: int) -> Scheme | None:
    """Refuse now what every call of the layer would."""
    if activations is None:
        return None
    scheme = Scheme(activations)
    if scheme._stochastic:
        raise ValueError(f"activations is {scheme}, but must not round stochastically")
    buffer_shapes(scheme, (1, width))
    return scheme
