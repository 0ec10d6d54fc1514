"""Filling a model from a file, with a packed layer for each quantized weight."""

import os
import re
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, overload

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from roundel._scheme import Scheme
from roundel._tensors import torch_dtype
from roundel.io import hub, transformers_view
from roundel.io.entries import FLOAT_DTYPES, Entry, Model, naming
from roundel.io.notes import Notes
from roundel.io.reading import open_path
from roundel.torch._model_files import dotted
from roundel.torch._packed_layers import BUFFERS, PackedLayer, activation_scheme, layer_weights
from roundel.torch._quantize_model import (
    adapt_parents,
    check_module,
    convert,
    is_conv1d,
    packable_ties,
)

Given = TypeVar("Given", bound=nn.Module)

_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
# Old checkpoints hold these, which transformers now computes.
_COMPUTED = (r"\.(attn|attention)\.(masked_)?bias$", r"\.position_ids$", r"\.inv_freq$")


class _Slot(NamedTuple):
    """One place where the model holds a tensor."""

    prefix: str
    module: Any
    key: str
    tensor: Tensor

    @property
    def name(self) -> str:
        return dotted(self.prefix, self.key)

    @property
    def is_packed(self) -> bool:
        return isinstance(self.module, PackedLayer) and self.key == "weight"

    @property
    def is_optional(self) -> bool:
        return self.key in self.module._non_persistent_buffers_set


@overload
def load_model(source: str | os.PathLike[str], model: None = None) -> Any: ...


@overload
def load_model(source: str | os.PathLike[str], model: Given) -> Given: ...


def load_model(source: str | os.PathLike[str], model: nn.Module | None = None) -> Any:
    """Load a model whose quantized weights stay packed. Its float weights are never built.

    Args:
        source: A file, a directory or a hub name: what `save_model` or `roundel quantize` wrote,
            or a checkpoint of bitsandbytes or compressed-tensors.
        model: The module to fill and return, which may be on the meta device. By default
            transformers builds one from the source's config.json, in evaluation mode.

    Raises:
        OSError: The source cannot be read.
        TypeError, ValueError: The source is damaged or does not fit. `model` has not been changed.
    """
    if model is not None:
        check_module(model)
    path = hub.locate(os.fspath(source), companions=model is None)
    stored = open_path(path)
    with naming(os.fspath(source)), torch.inference_mode(False):
        notes = Notes.of(stored)
        filled = _build(stored) if model is None else model
        keep_dtypes = model is None and notes is not None
        for step in _Loader(filled, stored, notes, keep_dtypes).plan():
            step()
    adapt_parents(filled)
    return filled


def _build(stored: Model) -> nn.Module:
    """The model that config.json describes, with real buffers but parameters on the meta device."""
    path: Path = stored.path
    if not (path / "config.json").is_file():
        raise ValueError("it has no config.json to build a model from, so pass one as model")
    try:
        import transformers
    except ImportError as error:
        raise ImportError("install transformers, or pass load_model a model to fill") from error
    try:
        with transformers_view.view(path) as readable:
            return _from_config(transformers, readable, stored)
    except (ImportError, MemoryError, ValueError):
        raise
    except Exception as error:  # Each architecture has its own ways to fail.
        reason = " ".join(str(error).split())
        raise ValueError(
            f"transformers cannot build a model from its configuration: {reason:.300}"
        ) from error


def _from_config(library: Any, path: Path, stored: Model) -> nn.Module:
    config = library.AutoConfig.from_pretrained(path, trust_remote_code=False)
    config.name_or_path = stored.path
    vars(config).pop("quantization_config", None)
    name: Any = (config.architectures or [None])[0]
    kind = getattr(library, name, None) if isinstance(name, str) else None
    if not (isinstance(kind, type) and issubclass(kind, library.PreTrainedModel)):
        raise ValueError(f"transformers has no architecture {name!r}, so pass a model to fill")
    floats = (entry.dtype for entry in stored.entries if entry.dtype.name in FLOAT_DTYPES)
    dtype = config.dtype or torch_dtype(next(floats, np.dtype(np.float32)))
    builder = threading.get_ident()

    def to_meta(module: nn.Module, key: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or threading.get_ident() != builder:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    # A parameter is dropped before it is initialised, so its pages are never touched.
    with register_module_parameter_registration_hook(to_meta), torch.random.fork_rng([]):
        model = getattr(library, name)._from_config(config, dtype=dtype)
    if model.can_generate() and (path / "generation_config.json").is_file():
        model.generation_config = library.GenerationConfig.from_pretrained(path)
    result: nn.Module = model.eval()
    return result


class _Loader:
    """Reads and checks everything first, so that a refusal leaves the model as it was."""

    def __init__(
        self, model: nn.Module, stored: Model, notes: Notes | None, keep_dtypes: bool
    ) -> None:
        self.model, self.notes, self.keep_dtypes = model, notes, keep_dtypes
        self.entries = {entry.name: entry for entry in stored.entries}
        self.packable = {layer for tie in packable_ties(model) for layer in tie.values()}
        self.activations: Mapping[str, str | Scheme] = (
            stored.activations if notes is None else notes.activations
        )
        self.slots = [
            _Slot(prefix, module, key, tensor)
            for prefix, module in model.named_modules(remove_duplicate=False)
            for key, tensor in (module._parameters | module._buffers).items()
            if tensor is not None and not (isinstance(module, PackedLayer) and key in BUFFERS[1:])
        ]

    def _spellings(self, name: str) -> list[str]:
        """A checkpoint of transformers may be that of the model with or without its head."""
        if not (base := getattr(self.model, "base_model_prefix", "")):
            return [name]
        names = [name, name.removeprefix(f"{base}."), f"{base}.{name}"]
        return names + [each.replace(*pair) for each in names for pair in _OLD_NAMES.items()]

    def _entry(self, name: str) -> Entry | None:
        aliases = {} if self.notes is None else self.notes.aliases
        found = (self.entries.get(aliases.get(each, each)) for each in self._spellings(name))
        return next(filter(None, found), None)

    def plan(self) -> list[Callable[[], None]]:
        """The changes that fill the model, none of which can fail."""
        ties: dict[int, list[_Slot]] = defaultdict(list)
        for slot in self.slots:
            ties[id(slot.tensor)].append(slot)
        takers: dict[str, list[_Slot]] = defaultdict(list)
        untied = False
        for tie in ties.values():
            own = [self._entry(slot.name) for slot in tie]
            if (first := next(filter(None, own), None)) is None:
                if not tie[0].is_optional or tie[0].tensor.is_meta:
                    raise ValueError(f"it has no tensor {tie[0].name!r}, which the model needs")
                continue
            for slot, entry in zip(tie, own, strict=True):
                apart = entry is not None and not _are_equal(entry, first)
                untied |= apart
                takers[entry.name if entry and apart else first.name].append(slot)
        self._check_unused()
        steps = []
        for name, slots in takers.items():
            with naming(f"tensor {name!r}"):
                steps += self._steps(self.entries[name], slots)
        config = getattr(self.model, "config", None)
        if untied and getattr(config, "tie_word_embeddings", False):
            steps.append(partial(setattr, config, "tie_word_embeddings", False))
        return steps

    def _check_unused(self) -> None:
        used = {entry.name for slot in self.slots if (entry := self._entry(slot.name))}
        unused = sorted(self.entries.keys() - used)
        if unused and not hasattr(self.model, "base_model_prefix"):
            raise ValueError(f"the model has no place for its tensor {unused[0]!r}")
        known = *_COMPUTED, *(getattr(self.model, "_keys_to_ignore_on_load_unexpected", ()) or ())
        if unused := [name for name in unused if not any(re.search(each, name) for each in known)]:
            message = f"the model has no place for {len(unused)} tensors, such as {unused[0]!r}"
            warnings.warn(message, stacklevel=4)

    def _steps(self, entry: Entry, slots: list[_Slot]) -> list[Callable[[], None]]:
        packs = all(
            slot.is_packed or (slot.key == "weight" and slot.module in self.packable)
            for slot in slots
        )
        if entry.scheme is not None and packs:
            held = slots[0].tensor
            weights = layer_weights(entry.read(), "cpu" if held.is_meta else str(held.device))
            return [partial(convert, s.module, weights, *self._options(entry, s)) for s in slots]

        for slot in slots:
            if slot.is_packed:
                raise ValueError(f"it is not quantized, but layer {slot.prefix!r} is")
        slot, held = slots[0], slots[0].tensor
        value = _as_tensor(entry.decoded().read())
        if value.shape != held.shape and not slot.is_optional:
            raise ValueError(f"it has shape {entry.shape}, but the model needs {tuple(held.shape)}")
        dtype = value.dtype if self.keep_dtypes else held.dtype
        value = value.to("cpu" if held.is_meta else held.device, dtype)
        if isinstance(held, nn.Parameter):
            value = nn.Parameter(value, held.requires_grad)
        return [partial(setattr, slot.module, slot.key, value) for slot in slots]

    def _options(self, entry: Entry, slot: _Slot) -> tuple[torch.dtype, Scheme | None, bool]:
        """The dtype of a packed layer, its activations, and whether its weights are [K, N]."""
        layer, names = slot.module, self._spellings(slot.prefix)
        if isinstance(layer, nn.Embedding):
            shape = layer.num_embeddings, layer.embedding_dim
        elif isinstance(layer, nn.Linear):
            shape = layer.out_features, layer.in_features
        else:
            shape = layer.weight.shape[1], layer.weight.shape[0]
        conv1d = is_conv1d(layer) or getattr(layer, "_was_conv1d", False)
        transposed = conv1d and entry.fold is None
        if entry.shape != (needed := shape[::-1] if transposed else shape):
            raise ValueError(f"it has shape {entry.shape}, but the model needs {needed}")
        text = next(filter(None, map(self.activations.get, names)), None)
        if text is not None and transposed:
            raise ValueError("it is stored as [K, N], so its activations cannot be quantized")
        own = layer._dtype if slot.is_packed else slot.tensor.dtype
        dtype = torch_dtype(entry.dtype) if self.keep_dtypes else own
        return dtype, activation_scheme(text, shape[1]), transposed


def _are_equal(one: Entry, other: Entry) -> bool:
    if one is other:
        return True
    if (one.scheme, one.shape, one.dtype) != (other.scheme, other.shape, other.dtype):
        return False
    return bool(np.all(one.read() == other.read()))


def _as_tensor(array: Any) -> Tensor:
    """Torch takes no bfloat16 or float8 from NumPy, but it does take their bytes."""
    array = np.require(array, requirements=["C", "W"])
    if not array.size:
        return torch.empty(array.shape, dtype=torch_dtype(array.dtype), device="cpu")
    raw = torch.from_numpy(array.reshape(-1).view(np.uint8))
    return raw.view(torch_dtype(array.dtype)).view(array.shape)
