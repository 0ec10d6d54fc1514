"""Filling a model from a file, with each quantized weight left packed."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any, TypeVar, overload

import torch
from torch import Tensor, nn

from roundel._plan import roles
from roundel._plan.guard import activation_scheme
from roundel._scheme import Scheme
from roundel._text import naming
from roundel.io import directory, hub, own_config
from roundel.io.entries import Entry, Model, are_equal
from roundel.io.foreign import readers
from roundel.io.formats.notes import Notes
from roundel.io.llama_cpp import importing
from roundel.io.reading import open_path
from roundel.torch._inference import entries, placing, transformers_plugin
from roundel.torch._inference.saving import unwrap, without_wrappers
from roundel.torch._inference.tensor import QuantizedTensor
from roundel.torch._survey import Slot, check_module, is_pretrained, slots_of, use_of

Given = TypeVar("Given", bound=nn.Module)

# Speech models read this only to mask frames in training, and fine-tuned checkpoints leave it out.
_OPTIONAL = "masked_spec_embed"


@overload
def load_model(source: str | os.PathLike[str], model: None = None) -> Any: ...


@overload
def load_model(source: str | os.PathLike[str], model: Given) -> Given: ...


def load_model(source: str | os.PathLike[str], model: nn.Module | None = None) -> Any:
    """Load a model whose quantized weights stay packed. Its float weights are never built.

    Args:
        source: A file, a directory or a hub name: what Roundel wrote; a checkpoint of
            bitsandbytes, compressed-tensors, FP8, GPTQ, AWQ or gpt-oss's MXFP4; or a GGUF file
            of a Llama, Mistral, Qwen2, Qwen3 or GPT-2 model.
        model: The module to fill and return, which may be on the meta device. By default
            transformers builds one from the source's config.json, in evaluation mode.

    Raises:
        OSError: The source cannot be read.
        TypeError, ValueError: The source is damaged or does not fit. `model` has not been changed.
    """
    if model is not None:
        check_module(model)
    stored = open_path(hub.locate(os.fspath(source), companions=model is None))
    readers.check_not_foreign(stored)
    if importing.is_language_model(stored) and (model is None or is_pretrained(unwrap(model))):
        stored, _ = importing.as_transformers(stored)
    with naming(os.fspath(source)), torch.inference_mode(False):
        config = directory.read_config(stored.path) or {}
        asked = config[own_config.KEY] if own_config.is_ours(config) else None
        filled = _build(stored) if model is None else unwrap(model)
        values = _Loader(filled, stored, is_built=model is None).read()
        for slot, value in values:
            setattr(slot.module, slot.key, value)
    placing.adopt(filled)
    if plugin := transformers_plugin.load_for(filled):
        plugin.mark_loaded(filled, asked)
    return filled if model is None else model


def _build(stored: Model) -> nn.Module:
    if stored.config is None and not (stored.path / directory.CONFIG).is_file():
        raise ValueError("it has no config.json to build a model from, so pass one as model")
    if find_spec("transformers") is None:
        raise ImportError("install transformers, or pass load_model a model to fill")
    return transformers_plugin.load().build(stored)


class _Loader:
    """Reads and checks everything first, so that a refusal leaves the model as it was."""

    def __init__(self, model: Any, stored: Model, *, is_built: bool) -> None:
        self.model, self.is_built, self.slots = model, is_built, slots_of(model)
        self.notes = Notes.of(stored)
        self.entries: dict[str, Entry] = {}  # By the model's names, tied ones too.
        self.activations: dict[str, str | Scheme] = {}
        aliases = {} if self.notes is None else self.notes.aliases
        inputs = stored.activations if self.notes is None else self.notes.activations
        by_name = {entry.name: entry for entry in stored.entries}
        for alias, first in aliases.items():
            if first in by_name:
                by_name.setdefault(alias, by_name[first])
        for name, entry, source in self._renamed(by_name):
            self.entries[name] = entry
            if text := inputs.get(Notes.layer_of(source)):
                self.activations[name] = text

    def _renamed(self, by_name: dict[str, Entry]) -> list[tuple[str, Entry, str]]:
        """Each tensor's name in the model, its entry, and its name in the file."""
        own = {without_wrappers(slot.name) for slot in self.slots}
        bare = {name: without_wrappers(name) for name in by_name}
        if own.isdisjoint(bare.values()):  # Saved from inside DistributedDataParallel.
            bare = {name: text.removeprefix("module.") for name, text in bare.items()}
        if not is_pretrained(self.model):
            return [(bare[name], entry, name) for name, entry in by_name.items()]
        plugin, sources = transformers_plugin.load(), {text: name for name, text in bare.items()}
        if self.notes is not None:  # Such a file holds the model's own tensors.
            found = plugin.rename(self.model, sources)
            return [(found[bare[name]], entry, name) for name, entry in by_name.items()]
        listed = [replace(entry, name=bare[name]) for name, entry in by_name.items()]
        return [(new.name, new, sources[old]) for new, old in plugin.convert(self.model, listed)]

    def read(self) -> list[tuple[Slot, Tensor]]:
        """What to put in each place."""
        ties: dict[int, list[Slot]] = defaultdict(list)
        for slot in self.slots:
            ties[id(slot.tensor)].append(slot)
        takers: dict[str, tuple[Entry, list[Slot]]] = {}
        untied, absent = False, []
        for tie in ties.values():
            own = [self.entries.get(without_wrappers(slot.name)) for slot in tie]
            if (first := next(filter(None, own), None)) is None:
                absent += [] if tie[0].is_optional and not tie[0].tensor.is_meta else tie[:1]
                continue
            for slot, entry in zip(tie, own, strict=True):
                apart = entry is not None and not are_equal(entry, first)
                untied |= apart
                taken = entry if entry and apart else first
                takers.setdefault(taken.name, (taken, []))[1].append(slot)
        self._check_absent(absent)
        self._check_unused()
        values = []
        for name, (entry, slots) in takers.items():
            with naming(f"tensor {name!r}"):
                value = self._value(entry, slots)
            values += [(slot, value) for slot in slots]
        for slot in absent:
            self._compute(slot)
        config = getattr(self.model, "config", None)
        if untied and getattr(config, "tie_word_embeddings", False):
            self.model.config.tie_word_embeddings = False
        return values

    def _check_absent(self, absent: Sequence[Slot]) -> None:
        computed = getattr(self.model, "_keys_to_ignore_on_save", None) or ()
        for slot in absent:
            if slot.name not in computed and not (self.is_built and slot.key == _OPTIONAL):
                raise ValueError(f"it has no tensor {slot.name!r}, which the model needs")

    def _compute(self, slot: Slot) -> None:
        """A table that transformers never saves, such as sinusoidal positions."""
        if slot.tensor.is_meta:
            slot.module.to_empty(device="cpu", recurse=False)
            self.model._init_weights(slot.module)

    def _check_unused(self) -> None:
        unused = sorted(self.entries.keys() - {without_wrappers(slot.name) for slot in self.slots})
        if unused and not is_pretrained(self.model):
            raise ValueError(f"the model has no place for its tensor {unused[0]!r}")
        known = (
            *roles.COMPUTED_NAMES,
            *(getattr(self.model, "_keys_to_ignore_on_load_unexpected", ()) or ()),
        )
        if unused := [name for name in unused if not any(re.search(each, name) for each in known)]:
            message = f"the model has no place for {len(unused)} tensors, such as {unused[0]!r}"
            warnings.warn(message, stacklevel=4)

    def _value(self, entry: Entry, slots: Sequence[Slot]) -> Tensor:
        held = slots[0].tensor
        if entry.model_shape != held.shape and not slots[0].is_optional:
            needed = tuple(held.shape)
            raise ValueError(f"it has shape {entry.model_shape}, but the model needs {needed}")
        device = "cpu" if held.is_meta else str(held.device)
        uses = [use_of(slot.module, slot.key, slot.prefix)[0] for slot in slots]
        packs = any(role.is_weight or role is roles.PACKED for role in uses)
        value = entries.read(entry if packs else entry.decoded(), device)
        value = value.to(self._dtype(value, slots[0]))
        if isinstance(value, QuantizedTensor):
            texts = (self.activations.get(without_wrappers(slot.name)) for slot in slots)
            inputs = activation_scheme(next(filter(None, texts), None), entry.shape[1])
            value._storage.activations = inputs
            return QuantizedTensor(value)
        return nn.Parameter(value, held.requires_grad) if isinstance(held, nn.Parameter) else value

    def _dtype(self, value: Tensor, slot: Slot) -> torch.dtype:
        if not self.is_built or not slot.tensor.is_floating_point():
            return slot.tensor.dtype
        wide = self.model._get_dtype_plan(self.model.config.dtype)
        if any(re.search(name.replace("*", ".*"), slot.name) for name in wide):
            return torch.float32
        return slot.tensor.dtype if self.notes is None else value.dtype
