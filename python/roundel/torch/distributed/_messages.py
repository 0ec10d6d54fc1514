"""A run of values as the bytes that one rank sends another: a packed tensor, and then a flag.

The flag says that a value was not finite, which many schemes have no code for.
"""

import math

import torch
from torch import Tensor

from roundel import _core
from roundel._bridge import cuda
from roundel._scheme import Scheme
from roundel._storage import Packed, shapes_of_buffers


def has_special(x: Tensor) -> Tensor:
    """Whether `x` holds a NaN or an infinity, as a tensor beside it: a GPU is not waited for."""
    if x.is_cpu:
        return torch.tensor(not math.isfinite(_core.mean(x, None)), device="cpu")
    return ~x.isfinite().all()


def fill_if(condition: Tensor, x: Tensor, value: float) -> None:
    if not x.is_cpu or condition:
        x.masked_fill_(condition, value)


def add_gradients(gradients: Tensor, total: Tensor) -> None:
    """Add to float32 values. Both tensors are one dense row."""
    if not total.is_cpu:
        total.add_(gradients.float())
        return
    if gradients.dtype == torch.float64:
        gradients = gradients.float()
    # Plain floats are the codes of their own format.
    scheme, codes = Scheme(str(gradients.dtype)), gradients.view(torch.uint8)
    packed = Packed(scheme, "native", tuple(total.shape), codes)
    _core.dequantize_add(packed, 1, 1, total, None)


class Form:
    """The layout of a message of `count` values, which the scheme sees as a matrix of one row."""

    def __init__(self, scheme: Scheme, count: int) -> None:
        self._scheme, self._shape = scheme, (1, count)
        shapes = shapes_of_buffers(scheme, self._shape, "native")
        self._sizes = {name: math.prod(shape) for name, shape in shapes.items()}
        self.size = sum(self._sizes.values()) + 1

    def _open(self, message: Tensor) -> tuple[Packed[Tensor], Tensor]:
        *buffers, flag = message.split_with_sizes([*self._sizes.values(), 1])
        parts = dict(zip(self._sizes, buffers, strict=True))
        return Packed(self._scheme, "native", self._shape, **parts), flag.view(torch.bool)

    def write(self, message: Tensor, x: Tensor, seed: int, stream: int, offset: int) -> None:
        packed, flag = self._open(message)
        flag.copy_(has_special(x))
        if not x.is_cpu:  # The flag reports a NaN, so the GPU need not be waited for.
            cuda.quantize(packed, x, seed, stream, offset, is_finite=True)
        elif not flag:
            _core.quantize(packed, x, None, seed, stream, offset)

    def read(self, message: Tensor, out: Tensor) -> None:
        packed, flag = self._open(message)
        if out.is_cpu:
            _core.dequantize(packed, out, None)
        elif out.dtype in cuda.DTYPES:
            cuda.dequantize_into(packed, out)
        else:
            out.copy_(cuda.dequantize(packed, torch.float32))
        fill_if(flag, out, math.nan)

    def add(self, message: Tensor, alpha: float, beta: float, total: Tensor) -> None:
        """Make `total` alpha times the message plus beta times itself."""
        packed, flag = self._open(message)
        if total.is_cpu:
            _core.dequantize_add(packed, alpha, beta, total, None)
        else:
            total.mul_(beta).add_(cuda.dequantize(packed, torch.float32).mul_(alpha))
        fill_if(flag, total, math.nan)
