"""The conventions of a model directory, whether on disk or on the hub."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from roundel.io.entries import Index, Model, naming
from roundel.io.formats import model_json

WEIGHTS_SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
USUAL_WEIGHTS = "model" + WEIGHTS_SUFFIX
USUAL_INDEX = "model" + INDEX_SUFFIX
CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
# Where tools keep their settings if config.json has none, and the method that each file implies.
SETTINGS_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
TORCH_WEIGHTS = "pytorch_model.bin"
TORCH_INDEX = TORCH_WEIGHTS + ".index.json"
USUAL_FILES = (USUAL_WEIGHTS, USUAL_INDEX, TORCH_WEIGHTS, TORCH_INDEX)  # In transformers' order.

# A module of sentence-transformers, such as 1_Pooling, or a further tokenizer of a processor.
MODULE_FOLDER = re.compile(r"((query|document)_)?[1-9]?\d_[A-Z]\w*|[a-z]+_tokenizer")
TEMPLATES_FOLDER = "additional_chat_templates"

_NUMBERED_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.safetensors")


def list_files(directory: Path) -> list[str]:
    """List a directory as the hub would. Other folders than a model's end in a slash."""
    names = []
    for path in directory.iterdir():
        if not path.is_dir():
            names.append(path.name)
        elif MODULE_FOLDER.fullmatch(path.name) or path.name == TEMPLATES_FOLDER:
            names += [f"{path.name}/{each.name}{'/' * each.is_dir()}" for each in path.iterdir()]
        else:
            names.append(f"{path.name}/")
    return sorted(names)


def find_index(names: Collection[str]) -> str | None:
    """Choose the shard index among the files of a model, if it goes by one."""
    if USUAL_WEIGHTS in names:  # As in transformers, this file wins over a stale index.
        return None
    indexes = _top_level(names, INDEX_SUFFIX)
    if USUAL_INDEX in indexes:
        return USUAL_INDEX
    if len(indexes) > 1:
        raise ValueError(f"holds more than one shard index: {', '.join(indexes)}")
    if indexes:
        return indexes[0]
    has_weights = TORCH_WEIGHTS in names or _top_level(names, WEIGHTS_SUFFIX)
    return TORCH_INDEX if TORCH_INDEX in names and not has_weights else None


def find_weights(names: Collection[str]) -> list[str]:
    """Choose the weight files of a model that has no index."""
    if USUAL_WEIGHTS in names:
        return [USUAL_WEIGHTS]
    weights = _top_level(names, WEIGHTS_SUFFIX)
    if not weights:
        if TORCH_WEIGHTS in names:
            return [TORCH_WEIGHTS]
        pickles = _top_level(names, PICKLE_SUFFIXES)
        hint = f"; to read a file such as {pickles[0]}, give its own path" if pickles else ""
        raise ValueError(f"holds no {WEIGHTS_SUFFIX} file and no {TORCH_WEIGHTS}{hint}")
    shards = filter(None, map(_NUMBERED_SHARD.fullmatch, weights))
    for (stem, count), found in Counter(match.groups() for match in shards).items():
        if found < int(count):
            raise ValueError(f"holds only {found} of the {int(count)} shards of {stem!r}")
    return weights


def _top_level(names: Iterable[str], suffix: str | tuple[str, ...]) -> list[str]:
    visible = (name for name in names if "/" not in name and not name.startswith("."))
    return sorted(name for name in visible if name.endswith(suffix))


def read_config(directory: Path) -> dict[str, Any] | None:
    """Return the configuration of a model, if it has one in transformers' form."""
    path = directory / CONFIG
    return model_json.read(path) if os.path.lexists(path) else None


def read_index(path: Path) -> tuple[Index, dict[str, str]]:
    """Return a shard index and its map from tensor names to the names of files beside it."""
    content = model_json.read(path)
    with naming(path):
        weight_map = content.get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise ValueError("a shard index needs a weight_map from tensor names to files")
        for tensor, name in weight_map.items():
            if not is_plain_name(name):
                raise ValueError(f"{tensor!r} is in {name!r}, which is not a file beside the index")
    metadata = content.get("metadata")
    files = {tensor: name.removeprefix("./") for tensor, name in weight_map.items()}
    return Index(path.name, metadata if isinstance(metadata, dict) else {}), files


def is_plain_name(name: object) -> bool:
    """Whether `name` can only mean a file in the directory itself."""
    return isinstance(name, str) and bool(re.fullmatch(r"(\./)?(?!\.\.?$)[^/\\\0]+", name))


def config_of(model: Model) -> dict[str, Any]:
    """A copy of the configuration that the model would be written with, or an empty one."""
    return dict(model.config or read_config(model.path) or {})
