"""What GPTQ and AWQ share: unsigned codes, and a scale and a zero point for each group of inputs.

Both store every part with the outputs last, and fill int32 words from the low bits. The bytes of
a run of such words are therefore a row of Roundel's own codes.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from roundel._arrays import Array
from roundel._fold import Fold
from roundel._quantized import Quantized
from roundel._scheme import Scheme, derive
from roundel.io.entries import Entry
from roundel.io.foreign import layers
from roundel.io.foreign.arrays import SCALE_DTYPES, Arrays, Settings, as_bytes
from roundel.io.foreign.schemes import whole_numbers

_EMBEDDING = re.compile(r"embed_tokens|embed_in|embeddings?|wte|(tok|word)_embeddings")


@dataclass(frozen=True)
class Geometry:
    """The sizes of one layer. A `group_size` of -1 is one group for all inputs."""

    outputs: int
    inputs: int
    bits: int
    group_size: int

    @property
    def shape(self) -> tuple[int, int]:
        """That of the matrix."""
        return self.outputs, self.inputs

    @property
    def run(self) -> int:
        """The inputs in a whole group."""
        return self.inputs if self.group_size == -1 else self.group_size

    @property
    def groups(self) -> int:
        """The number of groups for each output."""
        return -(-self.inputs // self.run)

    def words(self, count: int) -> int:
        """Return the number of words that hold `count` codes."""
        return -(-count * self.bits // 32)


def setting(settings: Settings, *spellings: str, default: object = None) -> Any:
    """Return the value of the first of these keys that has one."""
    return next((settings[key] for key in spellings if settings.get(key) is not None), default)


def read_sizes(settings: Settings, widths: tuple[int, ...]) -> tuple[int, int]:
    """Return the bits, which must be among `widths`, and the group size."""
    bits = setting(settings, "bits", "w_bit", "wbits")
    if type(bits) is not int or bits not in widths:
        raise ValueError(f"bits is {bits!r:.20}, but must be {' or '.join(map(str, widths))}")
    size = setting(settings, "group_size", "q_group_size", default=128)
    if type(size) is not int or not (size == -1 or 0 < size < 2**31):
        raise ValueError(f"group_size is {size!r:.20}, but must be -1, or 1 to 2^31 - 1")
    return bits, size


def check_form(settings: Settings, method: str, forms: tuple[str, ...]) -> str:
    """Return the layout, which must be among `forms` and by default is the first."""
    keys = ("checkpoint_format", "format", "version")
    stated = {str(settings[key]).lower() for key in keys if settings.get(key)}
    if settings.get("is_marlin_format"):
        stated.add("marlin")
    if settings.get("backend") == "llm-awq":
        stated.add("llm-awq")
    if others := stated - set(forms):
        raise ValueError(
            f"its {method} layout is {min(others)!r:.60}, but must be {' or '.join(forms)}"
        )
    if len(stated) > 1:
        raise ValueError(f"its {method} layout is given as both {' and '.join(sorted(stated))}")
    # The weights alone would not give the model's results.
    for key in ("rotation", "adapter"):
        if settings.get(key):
            raise ValueError(f"Roundel does not read {method} checkpoints with {key!r}")
    return stated.pop() if stated else forms[0]


def take_scales(arrays: Arrays, layer: str, geometry: Geometry) -> tuple[Entry, Entry]:
    """Remove a layer's scales and its packed zero points."""
    groups, outputs = geometry.groups, geometry.outputs
    scales = arrays.take(f"{layer}.scales", SCALE_DTYPES, (groups, outputs))
    return scales, arrays.take(f"{layer}.qzeros", ["int32"], (groups, geometry.words(outputs)))


def row_bytes(words: Array, count: int, bits: int) -> Array:
    """Give the native bytes of the first `count` codes in each row of `words`."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if count * bits % 32:
        data = data[:, : -(-count * bits // 8)].copy()
        data[:, -1] &= 0xFF >> (-count * bits % 8)  # Padding is zero bits.
    return data


def unpack(data: Array, count: int, bits: int) -> Array:
    """Give a byte for each of the `count` codes in each row of native bytes."""
    shape, buffers = (len(data), count), {"codes": data}
    packed = Quantized._from_buffers(
        whole_numbers("uint", bits), shape, "float32", "native", buffers
    )
    codes: Array = packed.codes
    return codes


def pack(codes: Array, bits: int) -> Array:
    """The inverse of `unpack`."""
    data: Array = Quantized.from_parts(whole_numbers("uint", bits), codes.shape, codes=codes).data
    return data


def weight(
    arrays: Arrays,
    layer: str,
    geometry: Geometry,
    scales: Entry,
    read_data: Callable[[], Array],
    read_zero_points: Callable[[], Array],
) -> Entry:
    """Describe a weight by its native codes, and its zero points as [groups, outputs]."""
    group = "row" if geometry.group_size == -1 else geometry.group_size
    scheme = derive(f"uint{geometry.bits}", group=group, scale_format=Scheme(scales.dtype.name))
    shape, dtype = geometry.shape, arrays.dtype or scales.dtype

    def read() -> Quantized:
        buffers = {
            "codes": read_data(),
            "scales": as_bytes(scales.read().reshape(geometry.groups, -1).T.flatten()),
            "zero_points": pack(read_zero_points().T.flatten(), geometry.bits),
        }
        return Quantized._from_buffers(scheme, shape, dtype, "native", buffers)

    fold = Fold.transposing(shape) if _is_transposed(layer, arrays.config) else None
    return Entry(f"{layer}.weight", shape, dtype, read, scheme, fold=fold)


def _is_transposed(layer: str, config: Mapping[str, Any]) -> bool:
    """Whether the float model holds the weight as [inputs, outputs]."""
    is_table = _EMBEDDING.fullmatch(layer.rpartition(".")[2])  # Its inputs are the tokens.
    return bool(is_table) or layers.is_conv1d(layer, config)
