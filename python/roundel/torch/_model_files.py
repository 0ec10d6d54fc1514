"""Saving a model that has packed layers."""

import copy
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from roundel._arrays import float_dtype
from roundel._fold import Fold
from roundel._storage import LAYOUTS
from roundel.io import atomic, directory, native, writing
from roundel.io.entries import Entry
from roundel.io.notes import Notes
from roundel.torch._packed_layers import BUFFERS, PackedLayer, QuantizedLinear
from roundel.torch._quantize_model import check_module

_CONFIGS = ("config.json", "generation_config.json")


def dotted(prefix: str, name: str) -> str:
    """The full name of a module's member."""
    return f"{prefix}.{name}" if prefix else name


def save_model(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the parameters and buffers of `model`, with its packed layers as they are.

    A `path` that ends .safetensors is one file. Any other is a directory, which also gets the
    configuration of a transformers model. No file is replaced until all new ones are complete.
    Other files stay, such as a tokenizer's, or earlier shards, which are no longer read.

    Raises:
        OSError: The path cannot be written.
        TypeError, ValueError: The model holds something that a file cannot.
    """
    check_module(model)
    path = Path(path).expanduser()
    one_file = writing.names_file(path)
    if one_file and path.suffix.lower() != directory.WEIGHTS_SUFFIX:
        raise ValueError(f"{path}: the output is safetensors, so its name cannot end {path.suffix}")
    entries, notes = _describe(model)
    metadata = {"format": "pt", **notes.as_metadata()}
    configs = {} if one_file else _configs(model)

    def write(weights: Path) -> None:
        paths = [weights, *map(weights.with_name, configs)]
        with atomic.new_files(paths, replace=True) as (file, *others):
            native.write(file, entries, metadata)
            for other, text in zip(others, configs.values(), strict=True):
                other.write(text.encode())

    if one_file:
        write(path)
    elif path.is_dir():
        write(path / directory.USUAL_WEIGHTS)
    else:
        with atomic.new_directory(path, replace=False, is_superseded=lambda _: False) as staged:
            write(staged / directory.USUAL_WEIGHTS)


def _describe(model: nn.Module) -> tuple[list[Entry], Notes]:
    entries: list[Entry] = []
    notes = Notes()
    first_names: dict[object, str] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        packed = isinstance(module, PackedLayer)
        if not packed:
            _check_no_other_state(prefix, module)
        # Buffers outside the state_dict are kept too: a model on the meta device has lost them.
        for key, tensor in (module._parameters | module._buffers).items():
            if tensor is None or (packed and key in BUFFERS[1:]):
                continue
            name = dotted(prefix, key)
            if tensor.is_meta:
                raise ValueError(f"{name!r} is on the meta device, and has no values to save")
            # Loading a state_dict by assignment leaves tied tensors as two views of one storage.
            place = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            first = first_names.setdefault(place if tensor.numel() else id(tensor), name)
            if first != name:
                notes.aliases[name] = first
            elif isinstance(module, PackedLayer) and key == "weight":
                entries.append(_packed_entry(name, module))
            else:
                entries.append(Entry.holding(name, tensor))
        if isinstance(module, QuantizedLinear) and module.activations is not None:
            notes.activations[prefix] = module.activations.expansion
    return entries, notes


def _check_no_other_state(prefix: str, module: Any) -> None:
    """Other libraries' quantized layers keep their scales where only a state_dict finds them."""
    state: dict[str, object] = {}
    module._save_to_state_dict(state, "", True)
    if others := sorted(state.keys() - module._parameters.keys() - module._buffers.keys()):
        raise ValueError(
            f"module {prefix!r} has extra state, {others[0]!r}: save the model's state_dict"
        )


def _packed_entry(name: str, layer: PackedLayer) -> Entry:
    dtype, layout = float_dtype(layer._dtype), LAYOUTS[layer._layout]
    entry = Entry(name, layer._shape, dtype, lambda: layer.quantized, layer.scheme, layout)
    if isinstance(layer, QuantizedLinear):
        turned = layer._was_conv1d and not layer._transposed
        return replace(entry, fold=Fold.transposing(entry.shape) if turned else None)
    return entry


def _configs(model: Any) -> dict[str, str]:
    """The files from which transformers can build the model again."""
    if not hasattr(getattr(model, "config", None), "to_json_string"):
        return {}
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    vars(config).pop("quantization_config", None)
    configs = config, getattr(model, "generation_config", None)
    pairs = zip(_CONFIGS, configs, strict=True)
    return {name: config.to_json_string() for name, config in pairs if config is not None}
