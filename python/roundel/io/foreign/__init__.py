"""Checkpoints in the layouts of other tools, as views of the plain arrays in their files."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

from roundel._arrays import Array
from roundel._quantized import Quantized
from roundel._scheme import Scheme
from roundel.io import directory
from roundel.io.container import Slot
from roundel.io.entries import Entry, Model, naming
from roundel.io.foreign import bitsandbytes, compressed_tensors, layers
from roundel.io.foreign.readers import decode as decode

_CONFIG_KEY = "quantization_config"


class Layout(Protocol):
    """What a module supplies to write one layout. Arrays are named from their layer's name on."""

    NAME: str

    def accept(self, entry: Entry, config: Mapping[str, Any], /) -> Entry | None:
        """Give a linear layer's weight as [outputs, inputs], or None if it must stay floats."""

    def complete(self, text: str, weights: Sequence[Entry], /) -> Scheme:
        """Fill in what a user's scheme leaves unsaid, or refuse it."""

    def slots(self, entry: Entry, scheme: Scheme, /) -> dict[str, Slot]:
        """Describe the arrays that store a weight, or refuse it."""

    def encode(self, weight: Quantized, /) -> Mapping[str, Array]:
        """Give arrays that hold the bytes of those slots."""

    def describe(self, weights: Sequence[Entry], scheme: Scheme, kept: list[str], /) -> object:
        """Give the `quantization_config`, under which the layers in `kept` stay floats."""


LAYOUTS: dict[str, Layout] = {
    bitsandbytes.NAME: bitsandbytes,
    compressed_tensors.NAME: compressed_tensors,
}


def choose(model: Model, entries: Sequence[Entry], layout: Layout) -> list[Entry]:
    """Keep those of `entries` that the layout's readers take, each as [outputs, inputs]."""
    config = directory.read_config(model.path)
    if config is None:
        raise ValueError(
            f"the {layout.NAME} layout needs a model directory with a valid config.json, which "
            f"{model.path} is not"
        )
    if _CONFIG_KEY in config or any(entry.scheme is not None for entry in model.entries):
        raise ValueError(f"{model.path} is already quantized; dequantize it first")
    linear = layers.linear(model, config)
    accepted = (layout.accept(entry, config) for entry in entries if entry.name in linear)
    chosen = [entry for entry in accepted if entry is not None]
    if not chosen:
        raise ValueError(
            f"the {layout.NAME} layout takes the weights of linear layers, without embeddings "
            "and heads, and none is among the chosen tensors"
        )
    return chosen


def encode(model: Model, layout: Layout, scheme: Scheme) -> Model:
    """Spread each quantized entry over the layout's arrays, and say so in the configuration."""
    weights = [entry for entry in model.entries if entry.scheme is not None]
    config = directory.read_config(model.path) or {}
    config[_CONFIG_KEY] = layout.describe(weights, scheme, layers.kept(model, config))
    if layout is compressed_tensors and compressed_tensors.needs_bfloat16(scheme):
        config |= dict.fromkeys(sorted({"dtype"} | config.keys() & {"torch_dtype"}), "bfloat16")
    shards = [
        replace(
            shard,
            entries=[part for entry in shard.entries for part in _spread(entry, layout)],
            metadata={**shard.metadata, "format": "pt"},  # transformers looks for this.
        )
        for shard in model.shards
    ]
    result = replace(model, shards=shards, config=config)
    names: set[str] = set()
    for entry in result.entries:
        if entry.name in names:
            raise ValueError(
                f"tensor {entry.name!r} has a name that the {layout.NAME} layout needs"
            )
        names.add(entry.name)
    return result


def _spread(entry: Entry, layout: Layout) -> Iterator[Entry]:
    if entry.scheme is None:
        yield entry
        return
    subject = f"tensor {entry.name!r}"
    # The parts are written one after another, so each weight is quantized once and soon freed.
    waiting: dict[str, Array] = {}

    def take(suffix: str, slot: Slot) -> Array:
        if suffix not in waiting:
            waiting.update(layout.encode(entry.read()))
        return waiting.pop(suffix).reshape(-1).view(slot.dtype).reshape(slot.shape)

    with naming(subject):
        slots = layout.slots(entry, entry.scheme)
    for suffix, slot in slots.items():
        name = f"{layers.layer_of(entry)}.{suffix}"
        yield Entry(name, slot.shape, slot.dtype, partial(take, suffix, slot))
