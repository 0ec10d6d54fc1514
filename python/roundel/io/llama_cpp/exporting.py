"""A model with transformers' tensors as the GGUF file that llama.cpp runs."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from roundel.io import directory
from roundel.io.entries import Entry, Model
from roundel.io.formats import gguf, model_json
from roundel.io.llama_cpp import families, settings, tensors, vocabulary
from roundel.io.llama_cpp.families import Family

# Under general.sampling, by the names in generation_config.json.
SAMPLING = {
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "temperature": "temp",
    "repetition_penalty": "penalty_repeat",
}
# Under such a name, llama.cpp drops the white space after every special token.
_CHANGES_TOKENS = re.compile("phi-?3", re.IGNORECASE)


@dataclass(frozen=True)
class Exporter:
    """All of a GGUF file but the model's own tensors."""

    family: Family
    head_size: int
    file: gguf.File  # Its entries are those that transformers does not store.
    remarks: Sequence[str] = ()

    @classmethod
    def of(cls, model: Model, name: str, config: Mapping[str, Any], tokenizer: Any) -> Self:
        """For a model's directory. `config` has transformers' defaults filled in."""
        family = families.of_config(config)
        own = settings.from_config(family, config)
        path = model.path / directory.GENERATION_CONFIG
        generation = model_json.read(path) if path.is_file() else {}
        ids = {key: value for key, value in config.items() if key.endswith("_token_id")}
        given = {key: value for key, value in generation.items() if value is not None}
        tokens, remarks = vocabulary.describe(
            model.path, tokenizer, config["vocab_size"], ids | given
        )
        values = {
            "general.architecture": family.architecture,
            "general.type": "model",
            **({} if _CHANGES_TOKENS.search(name) else {"general.name": name}),
            **_sampling(generation),
            **{f"{family.architecture}.{key}": value for key, value in own.values.items()},
            **tokens,
        }
        factors = own.rope_factors
        extra = [] if factors is None else [Entry.holding(families.ROPE_FACTORS, factors)]
        return cls(family, own.head_size, gguf.new_file(extra, values), [*own.remarks, *remarks])

    def encode(self, model: Model) -> Model:
        """Rename and rearrange. Each packed tensor may have any of GGUF's types."""
        entries = list(self.file.entries)
        for entry in model.entries:
            if (name := self.family.names.to_ggml(entry.name)) is None:
                raise ValueError(f"llama.cpp has no place for tensor {entry.name!r}")
            entries.append(tensors.to_ggml(entry, name, self.family, self.head_size))
        return replace(model, shards=[replace(self.file, entries=sorted(entries, key=_place))])


def _place(entry: Entry) -> tuple[int, str]:
    """The order in which a model uses them, so that it reads its file from front to back."""
    if entry.name.startswith("blk."):
        return int(entry.name.split(".")[1]), entry.name
    return 2**32 if entry.name.startswith("output") else -1, entry.name


def _sampling(generation: Mapping[str, Any]) -> dict[str, Any]:
    return {
        f"general.sampling.{key}": np.int32(min(value, 2**31 - 1))
        if key == "top_k"
        else float(value)
        for own, key in SAMPLING.items()
        if isinstance(value := generation.get(own), int | float) and value >= 0
    }
