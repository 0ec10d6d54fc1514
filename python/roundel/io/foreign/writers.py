"""Writing a quantized model in another tool's layout."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from roundel._arrays import Array
from roundel._patterns import Names
from roundel._quantized import Quantized
from roundel._scheme import Scheme
from roundel.io import directory
from roundel.io.entries import Entry, Model
from roundel.io.foreign import bitsandbytes, compressed_tensors
from roundel.io.formats.container import Slot

_CONFIG_KEY = "quantization_config"


class Layout(Protocol):
    """What a module supplies to write one layout. Arrays are named from their layer's name on."""

    NAME: str

    def complete(self, text: str, weights: Sequence[Entry], /) -> Scheme:
        """Fill in what a user's scheme leaves unsaid, or refuse it."""

    def misfit(self, shape: tuple[int, ...], scheme: Scheme, /) -> str | None:
        """Say why a matrix of this shape cannot be stored, if it cannot."""

    def slots(self, entry: Entry, scheme: Scheme, /) -> dict[str, Slot]:
        """Describe the arrays that store a weight that fits."""

    def encode(self, weight: Quantized, /) -> Mapping[str, Array]:
        """Give arrays that hold the bytes of those slots."""

    def skipping(self, layer: str, packed: Names, /) -> tuple[str | None, str]:
        """Two patterns that keep a layer in floats: under any prefix, and under its very name.

        The first is None if it would also match one of `packed`.
        """

    def describe(self, weights: Sequence[Entry], scheme: Scheme, skipped: list[str], /) -> object:
        """Give the `quantization_config`, with such patterns for the layers that stay floats."""


LAYOUTS: dict[str, Layout] = {
    bitsandbytes.NAME: bitsandbytes,
    compressed_tensors.NAME: compressed_tensors,
}


def skip_list(
    layout: Layout, packed: Iterable[str], floats: Iterable[str], elsewhere: Iterable[str]
) -> list[str]:
    """Patterns for the reader's layers in `floats`, which match none of those in `packed`.

    `elsewhere` are the names of float layers in other programs and in a model's other classes.
    """
    names = Names(packed)
    needed = (loose or exact for loose, exact in (layout.skipping(n, names) for n in floats))
    welcome = (layout.skipping(name, names)[0] for name in elsewhere)
    return sorted({*needed, *filter(None, welcome)})


def encode(model: Model, layout: Layout, scheme: Scheme, skipped: list[str]) -> Model:
    """Spread each quantized entry over the layout's arrays, and say so in the configuration."""
    weights = [entry for entry in model.entries if entry.scheme is not None]
    config = directory.config_of(model)
    config[_CONFIG_KEY] = layout.describe(weights, scheme, skipped)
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
    if reason := layout.misfit(entry.shape, entry.scheme):
        raise ValueError(f"tensor {entry.name!r}: {reason}")
    # The parts are written one after another, so each weight is quantized once and soon freed.
    waiting: dict[str, Array] = {}

    def take(suffix: str, slot: Slot) -> Array:
        if suffix not in waiting:
            waiting.update(layout.encode(entry.read()))
        return waiting.pop(suffix).reshape(-1).view(slot.dtype).reshape(slot.shape)

    for suffix, slot in layout.slots(entry, entry.scheme).items():
        name = f"{entry.name.removesuffix('.weight')}.{suffix}"
        yield Entry(name, slot.shape, slot.dtype, partial(take, suffix, slot))
