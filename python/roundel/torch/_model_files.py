"""Saving a model that has packed layers, and loading one without its float weights."""

import copy
import json
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from torch import nn

from roundel._arrays import float_dtype
from roundel._storage import LAYOUTS
from roundel.io import atomic, directory, native, writing
from roundel.io.entries import Entry, Model
from roundel.torch._packed_layers import BUFFERS, PackedLayer, QuantizedLinear
from roundel.torch._quantize_model import check_module

NOTES_VERSION = 1

_NOTES_KEY = "roundel_model"
_CONFIGS = ("config.json", "generation_config.json")


@dataclass
class Notes:
    """What a file's tensors do not say about the model. It is JSON in the file's metadata."""

    activations: dict[str, str] = field(default_factory=dict)  # Schemes, by layer.
    aliases: dict[str, str] = field(default_factory=dict)  # The stored name of each tied tensor.

    @classmethod
    def of(cls, stored: Model) -> Self | None:
        """The notes of a file that `save_model` wrote."""
        texts = [shard.metadata.get(_NOTES_KEY) for shard in stored.shards]
        if (text := next(filter(None, texts), None)) is None:
            return None
        try:
            fields = dict(json.loads(text))
            if (version := fields.pop("version")) == NOTES_VERSION:
                notes = cls(**fields)
                names = [*notes.activations.values(), *notes.aliases.values()]
                if all(isinstance(name, str) for name in names):
                    return notes
                raise TypeError(names)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"its metadata {_NOTES_KEY!r} is damaged") from error
        raise ValueError(
            f"it was saved in version {version!r:.20} of the model format, but this Roundel reads "
            f"version {NOTES_VERSION}: upgrade it"
        )


def dotted(prefix: str, name: str) -> str:
    """The full name of a module's member."""
    return f"{prefix}.{name}" if prefix else name


def save_model(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the parameters and buffers of `model`, with its packed layers as they are.

    A `path` that ends .safetensors is one file. Any other is a directory, which also gets the
    configuration of a transformers model. An earlier model there is replaced once the new one is
    complete, and other files, such as a tokenizer's, stay.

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
    metadata = {"format": "pt", _NOTES_KEY: json.dumps({"version": NOTES_VERSION} | asdict(notes))}
    configs = {} if one_file else _configs(model)

    def write(target: Path) -> None:
        with atomic.new_file(target, replace=True) as file:
            native.write(file, entries, metadata)

    def write_directory(target: Path) -> None:
        write(target / directory.USUAL_WEIGHTS)
        for name, text in configs.items():
            with atomic.new_file(target / name, replace=True) as file:
                file.write(text.encode())

    if one_file:
        write(path)
    elif path.is_dir():
        write_directory(path)
    else:
        with atomic.new_directory(path, replace=False, is_superseded=lambda _: False) as staged:
            write_directory(staged)


def _describe(model: nn.Module) -> tuple[list[Entry], Notes]:
    entries: list[Entry] = []
    notes = Notes()
    first_names: dict[object, str] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        packed = isinstance(module, PackedLayer)
        if not packed and type(module).get_extra_state is not nn.Module.get_extra_state:
            raise ValueError(f"module {prefix!r} has extra state: save the model's state_dict")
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


def _packed_entry(name: str, layer: PackedLayer) -> Entry:
    dtype, layout = float_dtype(layer._dtype), LAYOUTS[layer._layout]
    entry = Entry(name, layer._shape, dtype, lambda: layer.quantized, layer.scheme, layout)
    if isinstance(layer, QuantizedLinear):
        return replace(entry, transposed=layer._was_conv1d and not layer._transposed)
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
