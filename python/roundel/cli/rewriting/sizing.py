"""`--size` and `--bits`: the schemes that a layout runs, and the bytes that a choice would take."""

import itertools
import math
from argparse import Namespace
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from roundel._plan import budget
from roundel._plan.plan import Member
from roundel._scheme import Scheme
from roundel.cli.rewriting import gguf_planning, jobs, planning
from roundel.io.foreign import compressed_tensors, fused
from roundel.io.formats import gguf_types
from roundel.io.output import writing

_HALF = Scheme("fp16")


class Budget:
    """For weights that are each some tensors of a plan: several, if the file holds a tie twice."""

    def __init__(
        self,
        planned: planning.Planned,
        weights: Mapping[str, Sequence[str]],
        used: Collection[str],
        options: Namespace,
    ) -> None:
        """Refuses a budget that cannot be met. A text has no effect on the weights not `used`."""
        self._planned, self._weights, self._options = planned, weights, options
        self._is_served = options.layout == compressed_tensors.NAME
        if self._is_served and any(list(own) != [name] for name, own in weights.items()):
            raise ValueError(
                "transformers renames or joins this model's tensors as it loads them, so the "
                f"{options.layout} layout cannot give them different schemes; use -s"
            )
        # A server multiplies by fused layers at once, so they need one scheme.
        self._sets: dict[str, list[str]] = {}
        for name in weights:
            key = str(fused.set_of(name)) if self._is_served else name
            self._sets.setdefault(key, []).append(name)
        self._values = sum(math.prod(choice.member.shape) for choice in planned.plan.values())
        self._bytes = options.size if options.bits is None else int(options.bits * self._values / 8)
        self.candidates = {name: self._schemes_for(self._members(name)[0]) for name in weights}
        for name in weights.keys() - used:
            self.candidates[name] = [each for each in self.candidates[name] if each.bits >= 4]
        self._check({key: self.candidates[own[0]][0] for key, own in self._sets.items()})

    def _members(self, weight: str) -> list[Member]:
        return [self._planned.plan[name].member for name in self._weights[weight]]

    def _schemes_for(self, member: Member) -> list[Scheme]:
        """From the smallest up. Roundel's own layout takes any block type on rows of any length."""
        assert member.fold is not None
        row = member.fold.matrix[1]
        if self._is_served:
            return compressed_tensors.mixable(self._planned.plan[member.names[0]].scheme)  # type: ignore[arg-type]
        if jobs.writes_gguf(self._options):
            schemes = gguf_types.schemes_for(row)
        else:
            schemes = [Scheme(each.form) for each in gguf_types.block_types().values()]
        return sorted([*schemes, _HALF], key=member.bytes_under)

    def _spread(self, chosen: Mapping[str, Scheme]) -> dict[str, Scheme]:
        weights = ((weight, chosen[key]) for key, own in self._sets.items() for weight in own)
        return {name: scheme for weight, scheme in weights for name in self._weights[weight]}

    def _size_of(self, chosen: Mapping[str, Scheme]) -> int:
        planned = planning.with_schemes(self._planned, self._spread(chosen))
        if self._options.bits is not None:
            return planned.plan.bytes_after
        if jobs.writes_gguf(self._options):
            return gguf_planning.file_size(planned)
        return writing.size_of(planning.shaped(planned), Path(self._options.output or ""))

    def _check(self, smallest: Mapping[str, Scheme]) -> None:
        if (least := self._size_of(smallest)) <= self._bytes:
            return
        if self._options.bits is None:
            asked, advice = f"--size {self._bytes:,}", f"--size {math.ceil(least / 1e5) / 10:g}MB"
        else:
            asked = f"--bits {self._options.bits:g}"
            advice = f"--bits {math.ceil(800 * least / self._values) / 100:g}"
        raise ValueError(
            f"{asked} cannot be met: in this layout the model takes at least {least:,} bytes, "
            f"which is {advice}"
        )

    def choose(self, losses: Mapping[str, Sequence[float] | None]) -> dict[str, Scheme]:
        """By the plan's names."""
        options, unknown = {}, []
        for key, weights in self._sets.items():
            members = [member for weight in weights for member in self._members(weight)]
            known = [own for weight in weights if (own := losses[weight])]
            totals = map(math.fsum, zip(*known, strict=True)) if known else itertools.repeat(0.0)
            options[key] = [
                budget.Option(scheme, sum(each.bytes_under(scheme) for each in members), loss)
                for scheme, loss in zip(self.candidates[weights[0]], totals, strict=False)
            ]
            if not known:
                unknown.append(key)
        # A weight whose effect is unknown gets what all could have, if they had the same.
        even = {key: own[0].scheme for key, own in options.items()}
        for bits in sorted({o.scheme.bits_per_value for own in options.values() for o in own}):
            trial = {key: _widest(own, bits).scheme for key, own in options.items()}
            if not unknown or self._size_of(trial) > self._bytes:
                break
            even = trial
        for key in unknown:
            options[key] = [each for each in options[key] if each.scheme == even[key]]
        return self._spread(budget.allocate(options, self._bytes, self._size_of))


def _widest(options: Sequence[budget.Option], bits: float) -> budget.Option:
    """The best of at most so many bits, or else the smallest."""
    within = [each for each in options if each.scheme.bits_per_value <= bits] or options[:1]
    return max(within, key=lambda each: (each.nbytes, each.scheme.kind == "codebook"))
