"""Choosing a scheme for each weight, for the least loss within a number of bytes."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from roundel._scheme import Scheme

_STEPS, _MOST_TRIES = 1 << 15, 24


class Option(NamedTuple):
    """One way to store a weight."""

    scheme: Scheme
    nbytes: int
    loss: float


def allocate(
    options: Mapping[str, Sequence[Option]],
    budget: int,
    size_of: Callable[[Mapping[str, Scheme]], int],
) -> dict[str, Scheme]:
    """Each weight's first option is its smallest, and the budget holds those.

    `size_of` also counts headers and padding, which depend on the choice, so the room that they
    leave is found by bisection.
    """
    items, best = list(options.values()), {name: own[0].scheme for name, own in options.items()}
    fitting, room = 0, budget - size_of(best)
    too_much = room + 1
    for _ in range(_MOST_TRIES):
        picks = _knapsack(items, room)
        chosen = {name: pick.scheme for name, pick in zip(options, picks, strict=True)}
        if (excess := size_of(chosen) - budget) <= 0:
            fitting, best = room, chosen
        else:
            too_much = _extra(items, picks)
        if too_much - fitting <= 1 + budget // _STEPS:
            break
        room = max((fitting + too_much) // 2, too_much - excess if excess > 0 else 0)
    return best


def _extra(items: Sequence[Sequence[Option]], picks: Sequence[Option]) -> int:
    return sum(pick.nbytes - own[0].nbytes for own, pick in zip(items, picks, strict=True))


def _knapsack(items: Sequence[Sequence[Option]], room: int) -> list[Option]:
    """Dynamic programming on sizes that are rounded up. What that leaves is spent greedily."""
    if room <= 0:
        return [own[0] for own in items]
    step = -(-room // _STEPS)
    costs = [[-((own[0].nbytes - each.nbytes) // step) for each in own] for own in items]
    least = np.zeros(room // step + 1)  # The loss so far, for each number of steps allowed.
    best = []
    for own, steps in zip(items, costs, strict=True):
        totals = np.full((len(own), len(least)), np.inf)
        for total, option, cost in zip(totals, own, steps, strict=True):
            total[cost:] = least[: max(len(least) - cost, 0)] + option.loss
        best.append(totals.argmin(0).astype(np.uint8))
        least = totals.min(0)
    picks, left = [], len(least) - 1
    for own, steps, choices in zip(items[::-1], costs[::-1], best[::-1], strict=True):
        picks.append(own[choices[left]])
        left -= steps[choices[left]]
    picks.reverse()
    left = room - _extra(items, picks)
    while gains := [
        (picks[at].loss - option.loss, at, index)
        for at, own in enumerate(items)
        for index, option in enumerate(own)
        if option.loss < picks[at].loss and option.nbytes - picks[at].nbytes <= left
    ]:
        _, at, index = max(gains)
        left -= items[at][index].nbytes - picks[at].nbytes
        picks[at] = items[at][index]
    return picks
