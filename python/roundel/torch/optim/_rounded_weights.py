"""What `LowPrecision` remembers of the weights: their first values, and their master copies."""

from collections.abc import Mapping
from types import MappingProxyType

import torch
from torch import Tensor

from roundel._bridge import private
from roundel._scheme import Scheme, resolve
from roundel.torch._operators.rounding import round_in_place
from roundel.torch.optim import _masters, _ranks
from roundel.torch.optim._rounders import (
    apply_function,
    values_to_round,
)
from roundel.torch.optim._slots import Rounding, Slot

_TRIALS = 4


class RoundedWeights(Rounding):
    """An optimizer whose parameters hold rounded values, and may be edited between its steps."""

    _masters: dict[Tensor, Tensor]
    _written: dict[Tensor, Tensor]  # This rank's weights, as each master left them.
    _first_rounding: dict[Tensor, tuple[Tensor, Tensor]]  # Before and after, until the first step.
    _first_versions: Mapping[Tensor, int] = MappingProxyType({})

    @torch.no_grad()
    def _adopt(self, slots: list[Slot]) -> None:
        """Round new parameters, so that the first forward pass sees what later ones will."""
        for parameter, position, rules in slots:
            if parameter.is_complex() and any(rule is not None for rule in rules.values()):
                raise TypeError(f"parameter {position} is complex, but only real ones are rounded")
        slots = [s for s in slots if s.parameter.requires_grad and s.rules["weights"] is not None]
        rounded = [slot.parameter.detach().clone() for slot in slots]
        for slot, values in zip(slots, rounded, strict=True):
            self._round(values, slot.rules["weights"], slot, "weights")
        for (parameter, _, _), values in zip(slots, rounded, strict=True):
            self._first_rounding[parameter] = (parameter.detach().clone(), values)
            parameter.copy_(values)
        versions = {slot.parameter: private.version(slot.parameter) for slot in slots}
        self._first_versions = {**self._first_versions, **versions}

    def _adopt_again(self) -> None:
        """Round by the replicas' seed what was rounded by this rank's own."""
        untouched = []
        for slot in self._slots():
            if (before := self._unrounded(slot.parameter)) is not slot.parameter:
                slot.parameter.copy_(before)
                untouched.append(slot)
        self._adopt(untouched)

    def _unrounded(self, parameter: Tensor) -> Tensor:
        """What `parameter` was before `_adopt` rounded it, unless it has been changed since."""
        before, after = self._first_rounding.get(parameter, (parameter, None))
        if after is None:
            return parameter
        # DDP's broadcast writes on every rank, but leaves the first one's values as they were.
        if _ranks.in_job() and private.version(parameter) != self._first_versions.get(parameter):
            return parameter
        same = torch.equal(_ranks.local(after.to(parameter)), _ranks.local(parameter))
        return parameter if _ranks.on_any_rank(not same, [parameter]) else before.to(parameter)

    def _masters_of(self, slots: list[Slot]) -> dict[Tensor, Tensor]:
        """The master copies. Each is made late, so that weights loaded meanwhile are not lost."""
        masters = {}
        for slot in slots:
            parameter = slot.parameter
            if slot.rules["master"] is None:
                continue
            if parameter in self._masters:
                self._take_edits(slot)
            else:
                self._masters[parameter] = _masters.master_of(self._unrounded(parameter))
                _masters.widen_state(self.state.get(parameter, {}))
                self._note_written(parameter)
            masters[parameter] = self._masters[parameter]
        return masters

    def _note_written(self, parameter: Tensor) -> None:
        self._written[parameter] = _ranks.local(parameter).detach().clone()

    @torch.no_grad()
    def _take_edits(self, slot: Slot) -> None:
        """By value, since a write through `.data` leaves no other sign."""
        parameter, master = slot.parameter, self._masters[slot.parameter]
        weights = _ranks.local(parameter).detach()
        if parameter in self._written:
            low = high = self._written[parameter].to(weights)
        else:
            low, high = (bound.to(weights) for bound in self._roundings_of(master, slot))
        if _masters.take_edits(_ranks.local(master), weights, low, high):
            self._note_written(parameter)

    def _roundings_of(self, master: Tensor, slot: Slot) -> tuple[Tensor, Tensor]:
        """Bounds on the weights that a loaded master may have made. No checkpoint holds those."""
        rule, own = slot.rules["weights"], _ranks.local(master)
        if rule is None:
            return own, own
        tried = [rule]
        if not isinstance(rule, Scheme):
            tried *= _TRIALS
        elif rule._stochastic:
            tried += [resolve(rule, "down"), resolve(rule, "up")]
        seed, stream = self._keys(slot, "weights", 0, self._steps)
        low, high = own.clone(), own.clone()
        with _ranks.generators_at(0, own.device):
            for each in tried:
                trial = master.clone()
                with values_to_round(trial, each) as (values, offset):
                    if isinstance(each, Scheme):
                        round_in_place(values, each, seed, stream, None, offset)
                    else:
                        apply_function(each, values, "weights")
                low, high = low.fmin(_ranks.local(trial)), high.fmax(_ranks.local(trial))
        if isinstance(rule, Scheme) or not own.numel():
            return low, high
        reach = 2 * (high - low).max()  # The function may round at random.
        return own - reach, own + reach

    def _round_weights(self, slots: list[Slot]) -> None:
        for slot in slots:
            if (rule := slot.rules["master"]) is not None:
                self._round(self._masters[slot.parameter], rule, slot, "master")
                self._copy_master(slot)
            elif (rule := slot.rules["weights"]) is not None:
                self._round(slot.parameter, rule, slot, "weights")

    def _copy_master(self, slot: Slot, evaluation: int = 0) -> None:
        parameter, master = slot.parameter, self._masters[slot.parameter]
        # Rounding before narrowing to a 16-bit parameter avoids rounding twice.
        values = parameter.copy_(master) if parameter.dtype == master.dtype else master.clone()
        if (rule := slot.rules["weights"]) is not None:
            self._round(values, rule, slot, "weights", evaluation)
        if values is not parameter:
            parameter.copy_(values)
        self._note_written(parameter)
