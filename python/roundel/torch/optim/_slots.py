"""Which rule rounds each of `LowPrecision`'s tensors, and with which random bits."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from roundel._scheme import Scheme
from roundel.torch._operators.rounding import Observer, round_in_place
from roundel.torch.optim import _ranks, _seeds
from roundel.torch.optim._rounders import (
    DIVISORS,
    Rule,
    Rules,
    apply_function,
    parse_rules,
    round_divisor,
    values_to_round,
)

OWN_RULES = "low_precision"  # The key of a group's own.

_SEED_STRIDE = 0x9E3779B97F4A7C15  # Odd, and far from zero: nearby seeds share no step's key.


class Slot(NamedTuple):
    """A parameter, its position among all the groups' parameters, and its group's rules."""

    parameter: Tensor
    position: int
    rules: dict[str, Any]


class Rounding(_seeds.Seeded):
    """An optimizer that rounds tensors by rules, which each group may override."""

    _rules: Rules
    _steps: int
    _observe: Callable[[str, Tensor, Scheme], Observer] | None = None

    def _slots(self) -> list[Slot]:
        slots: list[Slot] = []
        for group in self.param_groups:
            rules = self._rules
            if OWN_RULES in group:
                if not isinstance(group[OWN_RULES], Mapping):
                    raise TypeError(
                        f"a group's {OWN_RULES} must be a dict, not {group[OWN_RULES]!r:.60}"
                    )
                rules = rules | parse_rules(group[OWN_RULES])
            slots += [Slot(p, at, rules) for at, p in enumerate(group["params"], len(slots))]
        return slots

    def _round(
        self,
        tensor: Tensor,
        rule: Rule,
        slot: Slot,
        role: str,
        evaluation: int = 0,
        watch: Observer | None = None,
    ) -> None:
        """Round in place, with bits that belong to this step, parameter, role and evaluation."""
        if rule is None:
            return
        if self._observe is not None and isinstance(rule, Scheme):
            watch = _both(self._observe(role, slot.parameter, rule), watch)
        seed, stream = self._keys(slot, role, evaluation, self._steps)
        with values_to_round(tensor, rule) as (values, offset):
            if isinstance(rule, Scheme):
                rounder = round_divisor if role in DIVISORS else round_in_place
                rounder(values, rule, seed, stream, watch, offset)
                return
            # A function draws from torch's generators, which each rank has seeded its own way.
            shared = _ranks.generators_at(zlib.crc32(f"{seed} {stream}".encode()), values.device)
            with shared if _ranks.in_job() else contextlib.nullcontext():
                apply_function(rule, values, role)

    def _keys(self, slot: Slot, role: str, evaluation: int, step: int) -> tuple[int, int]:
        seed = (self._seed + step * _SEED_STRIDE) % 2**64
        return seed, slot.position << 32 | _role_code(role, evaluation)


@functools.cache
def _role_code(role: str, evaluation: int) -> int:
    return zlib.crc32(f"{role} {evaluation}".encode())


def _both(first: Observer, second: Observer | None) -> Observer:
    if second is None:
        return first

    def observe(values: Tensor, rounded: Tensor, clipped: Tensor) -> None:
        first(values, rounded, clipped)
        second(values, rounded, clipped)

    return observe
