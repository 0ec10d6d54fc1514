"""Telling from names and dtypes alone that arrays are the parts of quantized weights."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from roundel.io.entries import Entry

# Names that no float model gives to a tensor.
_OWN_NAMES = {
    "bitsandbytes": r"SCB|weight\.(absmax|quant_state\.bitsandbytes__\w+)",
    "compressed-tensors": r"weight_packed|weight_global_scale|weight_g_idx",
    "fp8": r"\w+_scale_inv|qscale_weight",
    "gptq": r"g_idx",
    "exl2": r"q_invperm|q_scale_max",
    "modelopt": r"weight_scale_2",
    "quanto": r"weight\._data(\._data)?",
    "torchao": r"_weight_qdata",
}
_PATTERNS = {method: re.compile(rf"(^|\.)({names})$") for method, names in _OWN_NAMES.items()}
_CODES = re.compile(r"weight|codes|^W_q$|_proj$")
_SCALE = re.compile(r"scale|zero", re.IGNORECASE)


class Sign(NamedTuple):
    """An array that is part of a quantized weight, and the method if the names tell it."""

    name: str
    method: str | None


def find(entries: Iterable[Entry]) -> Sign | None:
    """Find one such array, and by preference one that tells the method."""
    arrays = {entry.name: entry for entry in entries if not entry.quantized}
    for method, pattern in _PATTERNS.items():
        if name := next(filter(pattern.search, arrays), None):
            return Sign(name, method)
    scaled = {_layer(name) for name in arrays if _SCALE.search(_leaf(name))}
    signs = [sign for entry in arrays.values() if (sign := _sign(entry, arrays, scaled))]
    return min(signs, key=lambda sign: sign.method is None, default=None)


def stray_scale(arrays: Iterable[Entry], weights: Iterable[Entry]) -> str | None:
    """Name a scale or a zero point among `arrays` that is in the layer of one of `weights`."""
    layers = {_layer(weight.name) for weight in weights}
    names = (entry.name for entry in arrays if _layer(entry.name) in layers)
    return next((name for name in names if _SCALE.search(_leaf(name))), None)


def _sign(entry: Entry, arrays: Mapping[str, Entry], scaled: set[str]) -> Sign | None:
    name, leaf = entry.name, _leaf(entry.name)
    stem = name.removesuffix(leaf)
    if leaf in ("qweight", "qzeros") and _holds_codes(entry):
        codes, zeros = arrays.get(f"{stem}qweight"), arrays.get(f"{stem}qzeros")
        if codes is None or zeros is None:
            return Sign(name, None)
        # AWQ packs both along the outputs, and GPTQ only the zero points.
        return Sign(name, "awq" if codes.shape[1:] == zeros.shape[1:] else "gptq")
    if leaf.endswith("blocks") and entry.dtype.name == "uint8" and entry.shape[-1:] == (16,):
        return Sign(name, "mxfp4")
    if leaf.endswith("_scales") and entry.dtype.name == "uint8":
        return Sign(name, "mxfp4")
    if _holds_codes(entry) and _CODES.search(leaf) and _layer(name) in scaled:
        if f"{stem}codebooks" in arrays:
            return Sign(name, "aqlm")
        if leaf == "W_q":
            return Sign(name, "hqq")
        if entry.dtype.name == "uint32":
            return Sign(name, "mlx")
        return Sign(name, "fp8" if entry.dtype.name.startswith("float8") else None)
    # The codes may be in another shard. A single number beside floats may be a learned gain.
    if leaf == "weight_scale" and (entry.size > 1 or f"{stem}weight" not in arrays):
        return Sign(name, None)
    return None


def _holds_codes(entry: Entry) -> bool:
    # Float models keep their tables of indices in int64, and their masks in bool.
    is_narrow = entry.dtype.kind in "iu" and entry.dtype.itemsize <= 4
    return len(entry.shape) >= 2 and (is_narrow or entry.dtype.name.startswith("float8"))


def _layer(name: str) -> str:
    return name.rpartition(".")[0]


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]
