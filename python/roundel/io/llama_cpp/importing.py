"""A GGUF file as a model of transformers, with its tensors still packed."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from roundel.io import directory
from roundel.io.entries import Entry, Model, Shard, naming
from roundel.io.formats import gguf
from roundel.io.llama_cpp import families, settings, tensors, tokenizer_files
from roundel.io.llama_cpp.exporting import SAMPLING, Exporter

_ARCHITECTURE = "general.architecture"
_ROTATED = "prism.hadamard."


def is_language_model(model: Model) -> bool:
    """Whether it is a GGUF file for llama.cpp, of any architecture."""
    if not gguf.is_file(model):
        return False
    metadata, names = model.shards[0].metadata, {entry.name for entry in model.entries}
    return f"{metadata.get(_ARCHITECTURE)}.block_count" in metadata and families.EMBEDDING in names


def is_of_known_family(model: Model) -> bool:
    """Whether it also has an architecture that `as_transformers` takes."""
    return is_language_model(model) and model.shards[0].metadata[_ARCHITECTURE] in families.FAMILIES


def as_transformers(model: Model) -> tuple[Model, Exporter]:
    """With transformers' names, config and tokenizer files; and the way back to such a file."""
    file = gguf.source_of(model)
    with naming(model.path):
        family = families.of_type(file.metadata.get(_ARCHITECTURE))
        if file.values(_ROTATED):
            raise ValueError("its weights need rotated inputs, which transformers does not compute")
        stored = {entry.name: entry for entry in file.entries}
        factors = stored.pop(families.ROPE_FACTORS, None)
        shapes = {name: entry.shape for name, entry in stored.items()}
        if len(shapes.get(families.EMBEDDING, ())) != 2:
            raise ValueError(f"it has no matrix {families.EMBEDDING!r}")
        values = file.values(f"{family.architecture}.")
        ramp = None if factors is None else factors.decoded().read()
        config = settings.to_config(family, values, shapes, ramp)
        head_size, entries = config.get("head_dim", 0), []
        for name, entry in stored.items():
            if (own := family.names.from_ggml(name)) is None:
                raise ValueError(f"transformers' {family.model_class} has no tensor for {name!r}")
            entries.append(tensors.from_ggml(entry, own, family, head_size))
        tokenizer = tokenizer_files.Source(file)
        ids = tokenizer.special_ids()
    contents: dict[str, Callable[[], Any]] = {
        directory.GENERATION_CONFIG: lambda: ids | _sampling(file.values("general.sampling."))
    }
    left_out = [f"the tokenizer ({tokenizer.obstacle})"] if tokenizer.obstacle else []
    contents |= {} if left_out else tokenizer.files()
    result = replace(
        model,
        shards=[Shard(directory.USUAL_WEIGHTS, entries, left_out=left_out)],
        config=config | ids | {"dtype": _dtype(entries)},
        companions={name: partial(_as_json, make) for name, make in contents.items()},
    )
    return result, Exporter(family, head_size, replace(file, entries=[factors] if factors else []))


def _as_json(make: Callable[[], Any]) -> bytes:
    return (json.dumps(make(), ensure_ascii=False, indent=2) + "\n").encode()


def _dtype(entries: Sequence[Entry]) -> str:
    """That of most matrices. Blocks decode to float32, and ggml keeps vectors in it."""
    found = Counter(entry.dtype.name for entry in entries if len(entry.shape) > 1)
    return max(("float32", "float16", "bfloat16"), key=found.__getitem__)


def _sampling(values: Mapping[str, Any]) -> dict[str, Any]:
    found = {own: values[key] for own, key in SAMPLING.items() if key in values}
    if found.get("temperature") == 0 or found.keys() <= {"repetition_penalty"}:
        return {key: found[key] for key in found.keys() & {"repetition_penalty"}}
    return {"do_sample": True, **found}
