"""A planned model in files, as one that runs and can be calibrated."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from roundel._plan.plan import Choice, Member
from roundel._scheme import Scheme
from roundel.cli.rewriting.planning import Planned
from roundel.io.entries import Entry, are_equal
from roundel.io.formats.notes import Notes
from roundel.torch._calibration.feedback import Part
from roundel.torch._calibration.subject import Subject
from roundel.torch._inference import entries
from roundel.torch._survey import survey
from roundel.transformers import _building, _conversion


class Runnable:
    """The model of its config.json. No weight is read until `subject` is called."""

    def __init__(self, planned: Planned) -> None:
        stored = planned.model
        self._module = module = _building.build(stored, buffers=True).float()
        if not _building.is_causal(module):
            raise ValueError(
                f"{type(module).__name__} is not a causal language model, so it cannot be "
                "calibrated on a text; give roundel.torch.quantize_model batches of its inputs"
            )
        self.tokenizer = _building.tokenizer(stored)
        self._plan, self._stored = planned.plan, {entry.name: entry for entry in stored.entries}
        self._transforms = [] if Notes.of(stored) else _conversion.transforms_of(module)
        made = _conversion.to_model(module, stored.entries, self._transforms)
        self._made = {each.entry.name: each for each in made}
        self._uses = Counter(source for each in made for source in each.sources)
        self._untie()
        self._members = [member for member, _ in survey(module)]
        self.parts = {m.names[0]: parts for m in self._members if (parts := self._parts_of(m))}
        """For each weight to calibrate, by the model's name, the file's tensors that hold it."""

    def _untie(self) -> None:
        """As in transformers, a head that the file holds apart is tied only if it is the same."""
        for _, tie in survey(self._module):
            held = [slot for slot in tie if slot.name in self._made]
            for slot in held[1:]:
                if not are_equal(self._made[held[0].name].entry, self._made[slot.name].entry):
                    setattr(slot.module, slot.key, nn.Parameter(torch.empty_like(slot.tensor)))

    def _entry(self, member: Member) -> Entry | None:
        return next((self._made[name].entry for name in member.names if name in self._made), None)

    def _parts_of(self, member: Member) -> list[Part]:
        made = [self._made[name] for name in member.names if name in self._made]
        schemes = {source: self._plan[source].scheme for each in made for source in each.sources}
        is_own = all(scheme and self._uses[name] == 1 for name, scheme in schemes.items())
        if not (is_own and schemes and member.role.is_weight and member.fold):
            return []
        rows = self._rows(member, list(schemes)) if made[0].is_rebuilt else {}
        return [Part(name, scheme, rows.get(name)) for name, scheme in schemes.items() if scheme]

    def _rows(self, member: Member, sources: list[str]) -> dict[str, Tensor]:
        """Where transformers puts each source's rows, found by having it join their numbers."""
        heights = [self._stored[name].shape[0] for name in sources]
        numbers = np.split(np.arange(sum(heights), dtype=np.float32), np.cumsum(heights)[:-1])
        numbered = [
            replace(
                entry, dtype=own.dtype, read=partial(np.broadcast_to, own[:, None], entry.shape)
            )
            for entry, own in zip(map(self._stored.__getitem__, sources), numbers, strict=True)
        ]
        (joined,) = _conversion.to_model(self._module, numbered, self._transforms)
        fold: Any = member.fold
        places = fold.to_matrix(entries.read(joined.entry))[:, 0].argsort()
        return dict(zip(sources, places.split(heights), strict=True))

    def use(self, schemes: Mapping[str, Scheme]) -> None:
        """Give some of the file's tensors other schemes."""
        for own in self.parts.values():
            own[:] = [part._replace(scheme=schemes.get(part.name, part.scheme)) for part in own]

    def subject(self, device: str) -> Subject:
        """With the weights to calibrate in 8 bits, and all else in float32."""
        found = {member.names[0]: self._entry(member) for member in self._members}
        for member, tie in survey(self._module):
            entry, own = found[member.names[0]], tie[0].tensor
            if entry is None and own.is_meta:
                raise ValueError(f"it has no tensor {member.names[0]!r}, which the model needs")
            if entry is not None and member.names[0] not in self.parts:
                value = entries.read(entry.decoded()).to(device, own.dtype)
                value = nn.Parameter(value, False) if isinstance(own, nn.Parameter) else value
                for slot in tie:
                    setattr(slot.module, slot.key, value)
        for module in self._module.modules():
            for key, buffer in module.named_buffers(recurse=False):
                setattr(module, key, buffer.to(device))
        choices = [
            Choice(member, self.parts[member.names[0]][0].scheme, "")
            for member in self._members
            if member.names[0] in self.parts
        ]
        return Subject(self._module, choices, lambda name: entries.read(found[name], device))  # type: ignore[arg-type]
