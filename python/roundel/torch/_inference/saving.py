"""Saving a model that has packed weights."""

import copy
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from roundel.io import directory, own_config
from roundel.io.entries import Entry
from roundel.io.formats import native
from roundel.io.formats.notes import Notes
from roundel.io.output import atomic, writing
from roundel.io.reading import open_path
from roundel.torch._inference import entries, state
from roundel.torch._inference.tensor import QuantizedTensor
from roundel.torch._survey import Slot, check_module, is_pretrained, slots_of


def save_model(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Write the parameters and buffers of `model`, with its packed weights as they are.

    A `path` that ends .safetensors is one file. Any other is a directory, which also gets the
    configuration of a transformers model. No file is replaced until all new ones are complete.
    Other files stay, such as a tokenizer's, or earlier shards, which are no longer read.

    Raises:
        OSError: The path cannot be written.
        TypeError, ValueError: The model holds something that a file cannot, or `path` is the
            directory of the float model that it was quantized from.
    """
    check_module(model)
    model, path = unwrap(model), Path(path).expanduser()
    one_file = writing.names_file(path)
    if one_file and path.suffix.lower() != directory.WEIGHTS_SUFFIX:
        raise ValueError(f"{path}: the output is safetensors, so its name cannot end {path.suffix}")
    for prefix, module in model.named_modules():
        _check_no_other_state(prefix, module)
    # Buffers outside the state_dict are kept too: a model on the meta device has lost them.
    slots = slots_of(model)
    if empty := [slot.name for slot in slots if slot.tensor.is_meta]:
        raise ValueError(f"{empty[0]!r} is on the meta device, and has no values to save")
    described, notes = describe(slots)
    metadata = {"format": "pt", **notes.as_metadata()}
    configs = {} if one_file else _configs(model, described)

    def write(weights: Path) -> None:
        paths = [weights, *map(weights.with_name, configs)]
        with atomic.new_files(paths, replace=True) as (file, *others):
            native.write(file, described, metadata)
            for other, text in zip(others, configs.values(), strict=True):
                other.write(text.encode())

    if one_file:
        write(path)
    elif path.is_dir():
        check_not_source(model, path)
        write(path / directory.USUAL_WEIGHTS)
    else:
        with atomic.new_directory(path) as staged:
            write(staged / directory.USUAL_WEIGHTS)


def check_not_source(model: Any, path: Path) -> None:
    """Packed weights must not take the place of the floats that they were made from."""
    source = getattr(model, "name_or_path", None)
    if not (source and os.path.isdir(source) and path.samefile(source)):
        return
    is_packed = any(isinstance(each, QuantizedTensor) for each in model.parameters())
    has_weights = any((path / name).exists() for name in directory.USUAL_FILES)
    if is_packed and has_weights and not any(each.quantized for each in open_path(path).entries):
        raise ValueError(
            f"{path} holds the float model that this one was loaded from, which would be lost; "
            "choose another directory"
        )


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of torch.compile and of data parallelism."""
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def describe(
    slots: Iterable[Slot], tied: Mapping[str, str] | None = None
) -> tuple[list[Entry], Notes]:
    """An entry for each distinct tensor. `tied` names the ties of an offloaded model."""
    described: list[Entry] = []
    notes = Notes()
    first_names: dict[object, str] = {}
    for slot in slots:
        name, tensor = without_wrappers(slot.name), slot.tensor
        place = _place(tensor) if tied is None else tied.get(name, name)
        if (first := first_names.setdefault(place, name)) == name:
            described.append(entries.describe(name, tensor))
        else:
            notes.aliases[name] = first
        inputs = tensor.activations if isinstance(tensor, QuantizedTensor) else None
        if inputs is not None and not isinstance(slot.module, nn.Embedding):
            notes.activations[Notes.layer_of(name)] = inputs.expansion
    return described, notes


def without_wrappers(name: str) -> str:
    """A tensor's name as if no part of the model were compiled."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def _place(tensor: Tensor) -> object:
    """Loading a state_dict by assignment leaves tied tensors as two views of one storage."""
    place = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    return place if tensor.numel() else id(tensor)


def _check_no_other_state(prefix: str, module: Any) -> None:
    """Other libraries' quantized layers keep their scales where only a state_dict finds them."""
    found: dict[str, object] = {}
    module._save_to_state_dict(found, "", True)
    known = module._parameters.keys() | module._buffers.keys() | state.own_keys(module)
    if others := sorted(found.keys() - known):
        raise ValueError(
            f"module {prefix!r} has extra state, {others[0]!r}: save the model's state_dict"
        )


def refuse_adapters(model: nn.Module) -> None:
    """No configuration describes peft's layers, so a directory of them would not load."""
    for name, module in model.named_modules():
        if hasattr(type(module), "adapter_layer_names"):
            raise ValueError(
                f"{name!r} is one of peft's layers, which config.json cannot describe: save the "
                "adapter with the peft model's save_pretrained, or call merge_and_unload first"
            )


def _configs(model: Any, described: list[Entry]) -> dict[str, str]:
    """The files from which transformers can build the model again."""
    if hasattr(model, "peft_config"):
        refuse_adapters(model)
    if not is_pretrained(model):
        return {}
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    fields = json.loads(config.to_json_string())
    schemes = [[entry.name, str(entry.scheme)] for entry in described if entry.scheme is not None]
    asked = fields[own_config.KEY] if own_config.is_ours(fields) else own_config.settings(schemes)
    fields = own_config.quantized(fields, asked) if schemes else own_config.plain(fields)
    texts = {directory.CONFIG: json.dumps(fields, indent=2, sort_keys=True) + "\n"}
    if (generation := getattr(model, "generation_config", None)) is not None:
        texts["generation_config.json"] = generation.to_json_string()
    return texts
