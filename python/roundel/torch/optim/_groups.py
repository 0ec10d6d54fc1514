"""The entries of a fused optimizer's parameter group, checked."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from roundel.torch.optim._engine import Settings
from roundel.torch.optim._moments import Moments

Group: TypeAlias = dict[str, Any]


class Plan(NamedTuple):
    """A group's entries, checked and in the form that a step needs."""

    settings: Settings
    small: Moments
    large: Moments
    min_state_size: int
    first_value: float

    def moments_for(self, parameter: Tensor) -> Moments:
        return self.small if parameter.numel() < self.min_state_size else self.large


def integer(value: Any, name: str, bits: int = 63) -> int:
    if isinstance(value, bool) or not isinstance(value, int | numbers.Integral):
        raise TypeError(f"{name} is {value!r:.60}, but must be an integer")
    if not 0 <= int(value) < 2**bits:
        raise ValueError(f"{name} is {value}, but must be from 0 to 2**{bits} - 1")
    return int(value)


def number(value: Any, name: str, signed: bool = False) -> float:
    """A setting that is a number, or a tensor of one."""
    if type(value) is not float:
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value.item()
        if not isinstance(value, numbers.Real):
            raise TypeError(f"{name} is {value!r:.60}, but must be a number or a tensor of one")
        try:
            float(value)
        except OverflowError:
            raise ValueError(f"{name} is too large for a float, but must be finite") from None
    if not 0 <= (abs(value) if signed else value) < math.inf:
        raise ValueError(
            f"{name} is {value}, but must be finite{' and not negative' * (not signed)}"
        )
    return float(value)


def learning_rate(group: Mapping[str, Any], defaults: Mapping[str, Any]) -> float:
    """A schedule may overshoot 0, as torch's do by rounding. A rate as far below is a mistake."""
    rate = number(group["lr"], "lr", signed=True)
    if rate < 0 and -rate >= float(group.get("initial_lr", defaults["lr"])):
        raise ValueError(f"lr is {rate}, but must not be negative, unless a schedule overshoots")
    return rate
