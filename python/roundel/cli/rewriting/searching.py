"""Quantizing a file's tensors one by one, with a search for scales where that is wanted."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from roundel._arrays import Array
from roundel._fit import fit
from roundel._plan.guard import check_unspoiled, quantize_weight
from roundel._plan.plan import Plan
from roundel._quantized import Quantized
from roundel._scheme import Scheme
from roundel._text import counted
from roundel.cli.selection import stream_of
from roundel.io.entries import Entry, naming
from roundel.io.llama_cpp import families
from roundel.io.llama_cpp.imatrix import load_importance

# An input that the text never raised may yet matter on another.
_FLOOR = 0.02


def by_rule(entry: Entry, scheme: Scheme, seed: int) -> Entry:
    """As `roundel.quantize` would."""

    def read() -> Quantized:
        with naming(f"tensor {entry.name!r}"):
            return quantize_weight(entry.read(), scheme, seed=seed, stream=stream_of(entry.name))

    return replace(entry, read=read, scheme=scheme)


def by_search(entry: Entry, scheme: Scheme, importance: Array | None = None) -> Entry:
    """`importance` has a row for each expert, or one for all."""

    def read() -> Quantized:
        with naming(f"tensor {entry.name!r}"):
            check_unspoiled(weight := entry.read(), scheme)
            return _search(weight, scheme, importance)

    return replace(entry, read=read, scheme=scheme)


def is_searched_by_ggml(scheme: Scheme) -> bool:
    """Its other types have a formula, whose bytes are ours."""
    name = scheme._fields.gguf_type or ""
    return name.endswith("_k") or name.startswith("iq")


def _search(weight: Any, scheme: Scheme, importance: Array | None) -> Quantized:
    if importance is None:
        return fit(weight, scheme)
    if len(importance) == 1 or scheme._fields.gguf_type is None:
        return fit(weight, scheme, _floored(importance.mean(0)))
    experts = weight.reshape(len(importance), -1, weight.shape[-1])
    pieces = (fit(x, scheme, _floored(own)) for x, own in zip(experts, importance, strict=True))
    blocks = np.concatenate([piece.to_layout("gguf").data for piece in pieces], axis=None)
    return Quantized.from_parts(
        scheme, weight.shape, blocks, dtype=weight.dtype, layout="gguf"
    ).to_layout("native")


def _floored(means: Array) -> Array:
    scaled = means / (means.max() or 1)
    return (scaled + _FLOOR * (scaled.mean() or 1)).astype(np.float32)


def read_importance(path: Path, plan: Plan) -> tuple[Mapping[str, Array], str]:
    """By the plan's names, with a line that reports on it."""
    stored, found = load_importance(path.expanduser()), {}
    for choice in plan.quantized:
        member = choice.member
        names = [*member.known_as, *filter(None, map(families.ggml_name, member.known_as))]
        if (name := next((name for name in names if name in stored), None)) is None:
            continue
        width = (member.shape if member.fold is None else member.fold.matrix)[-1]
        experts, rest = divmod(stored[name].size, width)
        if rest or not (experts == 1 or (len(member.shape) == 3 and member.shape[0] == experts)):
            raise ValueError(
                f"{path} is for another model: its {name!r} has shape {stored[name].shape}, but "
                f"the rows of {choice.name!r} have {width:,} values"
            )
        found[choice.name] = stored[name].reshape(experts, width)
    if not found:
        raise ValueError(f"{path} is for another model: it names none of this one's weights")
    total = counted(len(plan.quantized), "weight")
    return found, f"{path} gave the importance for {len(found):,} of {total}."
