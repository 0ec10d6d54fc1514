"""What the NumPy core asks of torch. This module is a `roundel._interop.Adapter`."""

from typing import TYPE_CHECKING

from roundel._bridge.quantized import alias, copy_buffers, dequantize, host_copy, quantize, to_gpu
from roundel._bridge.tensors import (
    draw_seed,
    dtype_name,
    from_array,
    readable,
    to_array,
    to_float32,
)
from roundel._bridge.tensors import torch_dtype as tensor_dtype
from roundel.torch._operators.matmul import matmul
from roundel.torch._operators.rounding import round_tensor as round

__all__ = [
    "alias",
    "copy_buffers",
    "dequantize",
    "draw_seed",
    "dtype_name",
    "from_array",
    "host_copy",
    "matmul",
    "quantize",
    "readable",
    "round",
    "tensor_dtype",
    "to_array",
    "to_float32",
    "to_gpu",
]

if TYPE_CHECKING:
    from roundel._interop import Adapter
    from roundel.torch._operators import adapter

    _checked: Adapter = adapter
