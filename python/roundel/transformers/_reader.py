"""What transformers would do with each tensor of a checkpoint in another tool's layout."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import core_model_loading
from transformers.generation.utils import GenerationMixin
from transformers.quantizers import base, quantizers_utils

from roundel._plan.plan import Member
from roundel.io.entries import Entry, Model
from roundel.io.transformers_logs import quietly
from roundel.torch._survey import is_conv1d, survey
from roundel.transformers import _building, _conversion, _probing

_loading: Any = core_model_loading
_quantizers: Any = quantizers_utils


@dataclass(frozen=True)
class Use:
    """Where one of a checkpoint's tensors goes."""

    entry: Entry
    targets: tuple[str, ...]  # The model's tensors that are made of it.
    member: Member | None  # The first of those, unless the model has no use for it.
    converter: Any = None  # What rebuilds it on the way, unless it is only renamed.

    @property
    def layers(self) -> list[str]:
        """The modules that hold the targets."""
        return [target.rpartition(".")[0] for target in self.targets]

    @property
    def is_decoded(self) -> bool:
        """Whether transformers hands its converter all of a packed layer's arrays."""
        return self.converter is not None and _takes_weights(self.converter)

    @property
    def keeps_rows(self) -> bool:
        """Whether its converter only deals out whole rows."""
        kinds = _loading.Chunk, _loading.Concatenate
        return all(type(step) in kinds and step.dim == 0 for step in self.converter.operations)


def _takes_weights(converter: Any) -> bool:
    return all(source.endswith(".weight") for source in converter._original_source_patterns)


class Reader:
    """The model that a checkpoint's config.json builds on the meta device, and its tensors."""

    def __init__(self, stored: Model) -> None:
        self._stored = stored
        self._model = model = self._build()
        self._transforms = _conversion.transforms_of(model)
        self.prefix: str = model.base_model_prefix
        self.linear: dict[str, nn.Module] = {
            name: module
            for name, module in model.named_modules(remove_duplicate=False)
            if isinstance(module, nn.Linear) or is_conv1d(module)
        }
        self.uses = self._uses(stored.entries)

    def _build(self) -> Any:
        with quietly():
            return _building.build(self._stored, buffers=False)

    def _uses(self, entries: Sequence[Entry]) -> list[Use]:
        model, transforms = self._model, self._transforms
        members = {name: member for member, _ in survey(model) for name in member.names}
        made: dict[str, list[str]] = {entry.name: [] for entry in entries}
        for entry, sources, _ in _conversion.to_model(model, entries, transforms):
            member = members.get(entry.name)
            if member is not None and member.role.is_weight and entry.shape != member.shape:
                raise ValueError(
                    f"tensor {sources[0]!r} has shape {entry.shape}, but the model of its "
                    f"config.json needs {member.shape}"
                )
            for source in sources:
                made[source].append(entry.name)
        converters = {
            pattern: each
            for each in transforms
            if isinstance(each, _loading.WeightConverter)
            for pattern in each.source_patterns
        }
        found = _conversion.targets(model, made, transforms)
        return [
            Use(e, tuple(made[e.name]), members.get(target), converters.get(pattern))
            for e in entries
            for target, pattern in [found[e.name]]
        ]

    def swapped_class(self, method: str) -> str | None:
        """A class of the model that the reader swaps for one with other tensors, if any."""
        table: Mapping[str, Any] = getattr(base, "MODULES_TO_PATCH_FOR_QUANTIZATION", {})
        kinds = {type(module).__name__ for module in self._model.modules()} & table.keys()
        return min((k for k in kinds if method in table[k]["quantization_methods"]), default=None)

    def idle_split(self, packed: Iterable[str]) -> str | None:
        """The source of a rule that splits a weight into layers, none of which is in `packed`."""
        names = "\n".join(f"{layer}.weight" for layer in packed)
        for each in self._transforms:
            if isinstance(each, _loading.WeightConverter) and _takes_weights(each):
                first, *others = each._original_target_patterns
                if others and not re.search(f"{first}$", names, re.MULTILINE):
                    return str(each._original_source_patterns[0])
        return None

    @property
    def generates_by_parts(self) -> bool:
        """Whether `generate` may call a part of the model before it calls the whole."""
        model = self._model
        is_usual = getattr(type(model), "generate", None) is GenerationMixin.generate
        return bool(model.can_generate() and (model.config.is_encoder_decoder or not is_usual))

    def is_conv1d(self, layer: str) -> bool:
        """Whether a layer of `linear` holds its weight as [inputs, outputs]."""
        return is_conv1d(self.linear[layer])

    def is_subclass(self, layer: str) -> bool:
        """Whether a layer of `linear` has a class of the model's own."""
        return type(self.linear[layer]) is not nn.Linear and not self.is_conv1d(layer)

    def is_skipped(self, layer: str) -> bool:
        """Whether the model's list of float32 modules matches it, as a list of layers to skip."""
        kept = list(self._model._keep_in_fp32_modules or ())
        return not _quantizers.should_convert_module(layer, kept)

    def renames_alike(self, name: str, suffixes: Iterable[str]) -> bool:
        """Whether the arrays that stand for a weight would all reach the weight's layer."""
        renamings = [each for each in self._transforms if isinstance(each, _loading.WeightRenaming)]
        layer = name.removesuffix("weight")
        renamed = {
            _loading.rename_source_key(layer + suffix, renamings, [])[0].removesuffix(suffix)
            for suffix in ("weight", *suffixes)
        }
        return len(renamed) == 1

    def initialized_by_weight(self, layers: Iterable[str]) -> set[str]:
        """Those of `layers` that cannot be loaded without a tensor named `weight`."""
        model = self._build()
        with quietly():
            return _probing.initialized_by_weight(
                model, {n: model.get_submodule(n) for n in layers}
            )

    def trace(self, layers: Iterable[str], bits: int) -> _probing.Trace:
        """How the model would use `layers`, if their weights held codes of so many bits."""
        model, codes = self._build(), torch.int8 if bits == 8 else torch.uint8
        with quietly():
            chosen = {name: model.get_submodule(name) for name in layers}
            return _probing.trace(model, chosen, codes)
