"""Reading AWQ checkpoints in the GEMM layout, as AutoAWQ and GPTQModel write them."""

import numpy as np

from roundel._arrays import Array
from roundel.io.entries import naming
from roundel.io.foreign import grouped_integers as integers
from roundel.io.foreign.arrays import Arrays, Settings, matrix_shape

_BITS = 4
_PER_WORD = 8


def claim(arrays: Arrays, settings: Settings) -> None:
    """Turn the arrays of each quantized layer into one entry."""
    integers.check_form(settings, "awq", ("gemm",))
    _, group_size = integers.read_sizes(settings, (_BITS,))
    for layer in arrays.layers_with("qweight"):
        with naming(f"awq layer {layer!r}"):
            _claim_layer(arrays, layer, group_size)
    # In Falcon, BLOOM and a few others, AutoAWQ adds a division that the float model lacks.
    if layers := arrays.layers_with("scales"):
        raise ValueError(
            f"{layers[0] + '.scales'!r} has no qweight, and Roundel does not read awq checkpoints "
            "that scale an activation function"
        )


def _claim_layer(arrays: Arrays, layer: str, group_size: int) -> None:
    codes = arrays.take(f"{layer}.qweight", ["int32"])
    inputs, words = matrix_shape(codes.shape, codes.name)
    geometry = integers.Geometry(words * _PER_WORD, inputs, _BITS, group_size)
    scales, zeros = integers.take_scales(arrays, layer, geometry)
    entry = integers.weight(
        arrays,
        layer,
        geometry,
        scales,
        lambda: integers.pack(_by_output(codes.read()), _BITS),
        lambda: _by_output(zeros.read().reshape(geometry.groups, words)).T,
    )
    arrays.put(entry, codes)


def _by_output(words: Array) -> Array:
    """Unpack [rows, outputs / 8] words into [outputs, rows] codes."""
    rows, count = words.shape
    # Turning the words round costs far less than turning their codes would.
    data = np.ascontiguousarray(words.T).view(np.uint8)
    codes = integers.unpack(data, rows * _PER_WORD, _BITS)
    # A word holds its four even outputs, and then its four odd ones.
    return codes.reshape(count, rows, 2, 4).transpose(0, 3, 2, 1).reshape(-1, rows)
