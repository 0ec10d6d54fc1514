"""The search of scale=mse."""

import math

import numpy as np

from .formats import Integer
from .layout import group_numbers
from .precision import widen

STAGES = [
    [n / 8 for n in (8, 7, 9, 6, 10, 5, 12, 4, 14, 3, 16, 2)],
    [n / 32 for n in (31, 33, 30, 34, 29, 35)],
    [n / 128 for n in (127, 129, 126, 130)],
]


def group_errors(x, y, group):
    """Each group's squared error, in the documented order. `np.add.at` adds one by one."""
    numbers, shape = group_numbers(x.shape, group)
    errors, index = np.zeros(math.prod(shape)), np.arange(x.size)
    starts = (index % 2048 == 0) | (numbers != np.roll(numbers, 1))
    if group[0].isdigit() and "x" in group and errors.size > 1 and x.size:
        starts |= index % x.shape[-1] == 0
    pieces = np.cumsum(starts) - 1
    partial = np.zeros((8, starts.sum()))
    squares = (widen(x).ravel() - widen(y).ravel()) ** 2
    np.add.at(partial, ((index - index[starts][pieces]) % 8, pieces), squares)
    np.add.at(errors, numbers[starts], sum(partial))
    return errors


def search(recipe, x, rounded):
    """Each group's `c`, given a function from those to the rounded tensor."""
    numbers, shape = group_numbers(x.shape, recipe.group)
    best = np.zeros(math.prod(shape))
    np.maximum.at(best, numbers, np.abs(widen(x)).ravel())
    least = group_errors(x, rounded(best), recipe.group)
    element, stages = recipe.element, list(STAGES)
    lopsided = isinstance(element, Integer) and element.signed and not element.symmetric
    if lopsided and recipe.storage.element.min < 0:
        stages[0] = [sign * factor for factor in stages[0] for sign in (1, -1)]
    for factors in stages:
        centre = best
        for factor in factors:
            trial = widen((centre * factor).astype(x.dtype))
            trial = np.where(np.isfinite(trial) & (trial != 0), trial, centre)
            errors = group_errors(x, rounded(trial), recipe.group)
            best, least = np.where(errors < least, (trial, errors), (best, least))
    return best
