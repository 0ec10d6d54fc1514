"""Checks that a peer computes what Roundel does, since a wrong answer's speed means nothing.

Each takes the input, Roundel's answer and the peer's, and returns what is wrong, or None.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

import roundel

Array: TypeAlias = NDArray[Any]
Check: TypeAlias = Callable[[Array, Any, Any], str | None]

# What float32 rounding of a quotient within [-1, 1], a reciprocal and a threshold can add up to.
_ROUNDING = 2.0**-21


def same_values(x: Array, ours: Array, theirs: torch.Tensor) -> str | None:
    """Equal, except in the sign of a zero, which fixed point and integers do not have."""
    return _count_differences("values", ours, theirs)


def same_but_for_ties(x: Array, ours: Array, theirs: torch.Tensor) -> str | None:
    """Equal, except where the input is on the midpoint of the two answers, or almost.

    QPyTorch sends ties away from zero (floats) or up (blocks), after a float32 addition that moves
    an 8-bit format's input by up to 2^-16 of a step. Its e4m3 also reaches 480, not 448, which
    N(0, 1) never shows.
    """
    differ = ours != theirs.numpy()
    first, second = ours[differ].astype(np.float64), theirs.numpy()[differ]
    on_tie = np.abs(x[differ] - (first + second) / 2) <= np.abs(first - second) * 2**-15
    wrong = np.count_nonzero(~(on_tie & np.isfinite(second)))
    return f"{wrong} values differ away from a tie" if wrong else None


def same_storage(x: Array, ours: roundel.Quantized, theirs: tuple[Any, ...]) -> str | None:
    """The same packed codes and scales. The peer gives codes, then the factors of its scales."""
    codes, scales, *outer = theirs
    scales = scales.float()
    for factor in outer:
        scales = scales * factor
    wrong_codes = _count_differences("bytes of codes", ours.data.numpy(), codes.view(torch.uint8))
    return wrong_codes or _count_differences("scales", ours.scales.numpy(), scales)


def nearest_entries(slack: float, unpack: Callable[[torch.Tensor], torch.Tensor]) -> Check:
    """The same scales, and entries at most `slack` further from the quotient than Roundel's.

    The peer gives its codes, which `unpack` spreads to one for each value, and a QuantState.
    """

    def check(x: Array, ours: roundel.Quantized, theirs: tuple[Any, Any]) -> str | None:
        table, scales = ours.scheme.table, ours.scales.numpy()
        assert table is not None
        codes, their_codes = ours.codes.numpy().ravel(), unpack(theirs[0]).numpy().ravel()
        differ = np.flatnonzero(codes != their_codes)
        t = x.ravel()[differ].astype(np.float64) / scales[differ // (x.size // scales.size)]
        excess = np.abs(t - table[their_codes[differ]]) - np.abs(t - table[codes[differ]])
        if wrong := np.count_nonzero((excess > slack + _ROUNDING) | (excess < -_ROUNDING)):
            return f"{wrong} codes differ away from a threshold"
        return _count_differences("scales", scales, theirs[1].absmax)

    return check


def same_distribution(scheme: str) -> Check:
    """Both sides give a neighbour of the input, and the upper one as often as they should."""

    def check(x: Array, ours: Array, theirs: torch.Tensor) -> str | None:
        count = 2**20  # Enough to show a bias of 1% of a step.
        sample = x.ravel()[:count]
        low = roundel.round(sample, scheme, rounding="down")
        high = roundel.round(sample, scheme, rounding="up")
        for side, answer in (("Roundel", ours), ("the peer", theirs.numpy())):
            if problem := _stochastic_problem(sample, low, high, answer.ravel()[:count]):
                return f"{side} {problem}"
        return None

    return check


def _stochastic_problem(x: Array, low: Array, high: Array, answer: Array) -> str | None:
    if not np.all((answer == low) | (answer == high)):
        return "gives values that are not neighbours of the input"
    moves = low != high
    chance = (x - low)[moves].astype(np.float64) / (high - low)[moves]
    # Over all inputs, rounding to nearest is unbiased too: so test each quarter of the step.
    quarter = np.minimum(4 * chance, 3).astype(np.intp)
    excess = np.bincount(quarter, (answer == high)[moves] - chance)
    deviations = np.max(np.abs(excess) / np.sqrt(np.bincount(quarter, chance * (1 - chance))))
    return f"is biased by {deviations:.1f} standard deviations" if deviations > 6 else None


def _count_differences(what: str, ours: Array, theirs: torch.Tensor) -> str | None:
    if ours.size != theirs.numel():
        return f"there are {theirs.numel()} {what}, not {ours.size}"
    wrong = np.count_nonzero(ours.ravel() != theirs.numpy().ravel())
    return f"{wrong} of {ours.size} {what} differ" if wrong else None
