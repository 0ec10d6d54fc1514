"""Reading gpt-oss, whose stacks of experts are MXFP4."""

from roundel._fold import Fold
from roundel._quantized import Quantized
from roundel._scheme import Scheme
from roundel.io.entries import FLOAT_DTYPES, Entry, naming
from roundel.io.foreign.arrays import POWER_DTYPES, Arrays, Settings, as_bytes

_SCHEME = Scheme("mxfp4")
_GROUP = 32


def claim(arrays: Arrays, _: Settings) -> None:
    """Turn the blocks and scales of each stack into one entry."""
    for name in arrays.stems_with("_blocks"):
        with naming(f"mxfp4 weight {name!r}"):
            _claim_stack(arrays, name)


def _claim_stack(arrays: Arrays, name: str) -> None:
    blocks = arrays.take(f"{name}_blocks", ["uint8"])
    if len(blocks.shape) != 4 or blocks.shape[3] != _GROUP // 2 or not blocks.size:
        raise ValueError(
            f"{blocks.name!r} has shape {list(blocks.shape)}, but must have "
            "[experts, outputs, inputs / 32, 16]"
        )
    experts, outputs, groups, _ = blocks.shape
    scales = arrays.take(f"{name}_scales", POWER_DTYPES, (experts, outputs, groups))
    fold = Fold((experts, groups * _GROUP, outputs), (1,))
    # gpt-oss states no dtype. Its other tensors are bfloat16, which holds these values exactly.
    shape, dtype = fold.matrix, arrays.dtype or FLOAT_DTYPES["bfloat16"]

    def read() -> Quantized:
        buffers = {"codes": blocks.read().reshape(shape[0], -1), "scales": as_bytes(scales.read())}
        return Quantized._from_buffers(_SCHEME, shape, dtype, "native", buffers)

    arrays.put(Entry(name, shape, dtype, read, _SCHEME, fold=fold), blocks)
