"""Linear and convolutional layers whose products and partial sums are rounded."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from roundel._bridge import private
from roundel._bridge.tensors import refuse_script
from roundel._scheme import Scheme
from roundel.torch._accumulate.convolution import convolve
from roundel.torch._accumulate.matmul import checks_sizes, matmul_rows, result_dtype
from roundel.torch._accumulate.operators import (
    BIAS_STREAM,
    HEIGHT_STREAM,
    WIDTH_STREAM,
    Accumulation,
    Sums,
    check_accumulation,
    fan_out,
    start_sums,
)

_Size = int | tuple[int, int]


class RoundedLinear(nn.Linear):
    """An `nn.Linear` that sums as `rounded_matmul` does, forward and backward.

    It takes the arguments of `nn.Linear`, and `accumulator`, `product`, `chunk` and `total` as in
    `rounded_matmul`. The bias is added to the finished sum in float32, and its gradient is a
    rounded sum. Inputs, weights and output gradients are not rounded: use a `Quantizer` or `lower`.
    """

    __module__ = "roundel.torch"  # Pickles name the public path.
    __prepare_scriptable__ = staticmethod(refuse_script)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        accumulator: str | Scheme,
        product: str | Scheme | None = None,
        chunk: int | None = None,
        total: str | Scheme | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        accumulation = check_accumulation(accumulator, product, chunk, total)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._accumulation = accumulation
        self.register_forward_pre_hook(_prevent_fusion)

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        dtype = result_dtype(input=input, weight=weight)
        if checks_sizes() and input.shape[-1:] != weight.shape[1:]:
            raise ValueError(
                f"input has shape {tuple(input.shape)}, but must end in {weight.shape[1]} features"
            )
        sums = start_sums(self._accumulation)
        out = matmul_rows(input, weight.T, sums)
        if bias is not None:
            out = out + fan_out(bias.float(), out.shape[0], sums.on_stream(BIAS_STREAM))
        return out.view(*input.shape[:-1], weight.shape[0]).to(dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {_show(self._accumulation)}"


class RoundedConv2d(nn.Conv2d):
    """An `nn.Conv2d` whose output and gradients are each a `rounded_matmul` for each group.

    The output sums over (channel, kernel row, kernel column), the input gradient likewise over the
    flipped kernel, and the weight gradient over (sample, row, column). The extra arguments, the
    bias and the operands are as in `RoundedLinear`. The output is channels-last if the input or the
    weight is.
    """

    __module__ = "roundel.torch"  # Pickles name the public path.
    __prepare_scriptable__ = staticmethod(refuse_script)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _Size,
        stride: _Size = 1,
        padding: str | _Size = 0,
        dilation: _Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        accumulator: str | Scheme,
        product: str | Scheme | None = None,
        chunk: int | None = None,
        total: str | Scheme | None = None,
    ) -> None:
        accumulation = check_accumulation(accumulator, product, chunk, total)
        geometry = (kernel_size, stride, padding, dilation, groups)
        super().__init__(in_channels, out_channels, *geometry, bias, padding_mode, device, dtype)
        if min(*self.stride, *self.dilation) < 1 or min(private.padding_by_side(self)) < 0:
            raise ValueError(
                f"stride is {stride}, dilation {dilation} and padding {padding}, "
                "but the first two must be positive and padding must not be negative"
            )
        self._accumulation = accumulation

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        dtype = result_dtype(input=input, weight=weight)
        if checks_sizes():
            self._check_shape(input)
        images = input if input.dim() == 4 else input.unsqueeze(0)
        channels_last = _is_channels_last(images) or _is_channels_last(weight)
        sums = start_sums(self._accumulation)
        images, (left, right, top, bottom) = self._pad(images.float(), sums)
        out = convolve(
            torch.unflatten(images, 1, (self.groups, weight.shape[1])).transpose(0, 1),
            torch.unflatten(weight.float(), 0, (self.groups, weight.shape[0] // self.groups)),
            *(self.stride, self.dilation, (1, 1), (top, left), bottom, right),
            *sums,
        )
        layout = torch.channels_last if channels_last else torch.contiguous_format
        out = out.flatten(0, 1).permute(3, 0, 1, 2).clone(memory_format=layout)
        if bias is not None:
            pixels = (out.shape[0], *out.shape[2:])
            copies = fan_out(bias.float(), math.prod(pixels), sums.on_stream(BIAS_STREAM))
            out += torch.unflatten(copies, 0, pixels).permute(0, 3, 1, 2)
        return (out if input.dim() == 4 else out.squeeze(0)).to(dtype)

    def _check_shape(self, input: Tensor) -> None:
        if input.dim() not in (3, 4) or input.shape[-3] != self.in_channels:
            raise ValueError(
                f"input has shape {tuple(input.shape)}, "
                f"but must be ([batch,] {self.in_channels}, height, width)"
            )
        left, right, top, bottom = private.padding_by_side(self)
        padded = (input.shape[-2] + top + bottom, input.shape[-1] + left + right)
        spans = [(self.kernel_size[axis] - 1) * self.dilation[axis] + 1 for axis in (0, 1)]
        if padded[0] < spans[0] or padded[1] < spans[1]:
            raise ValueError(
                f"input is {padded[0]} x {padded[1]} with its padding, "
                f"but must hold the kernel's {spans[0]} x {spans[1]}"
            )

    def _pad(self, images: Tensor, sums: Sums) -> tuple[Tensor, list[int]]:
        """The images, and the zeros that are still to go to their left, right, top and bottom."""
        left, right, top, bottom = private.padding_by_side(self)
        if self.padding_mode == "zeros":
            return images, [left, right, top, bottom]
        images = _pad_with_pixels(images, 2, top, bottom, self.padding_mode, sums)
        return _pad_with_pixels(images, 3, left, right, self.padding_mode, sums), [0] * 4

    def extra_repr(self) -> str:
        plain = super().extra_repr()  # type: ignore[no-untyped-call]
        return f"{plain}, {_show(self._accumulation)}"


def _prevent_fusion(module: nn.Module, arguments: tuple[object, ...]) -> None:
    """In inference a Transformer layer reads its children's weights, unless a child has a hook."""


def _show(accumulation: Accumulation) -> str:
    names = ("accumulator", "product", "chunk", "total")
    values = (str(Scheme(value)) if isinstance(value, str) else value for value in accumulation)
    return ", ".join(
        f"{name}={value!r}" for name, value in zip(names, values, strict=True) if value
    )


def _is_channels_last(tensor: Tensor) -> bool:
    # With one channel or one pixel, a tensor is dense in both layouts: only its strides can tell.
    return tensor.stride(1) == 1 and tensor.stride(2) > 1


def _pad_with_pixels(
    images: Tensor, axis: int, before: int, after: int, mode: str, sums: Sums
) -> Tensor:
    """Pads as torch does, except that the gradients of a pixel's copies get a rounded sum."""
    if before + after == 0:
        return images
    size = images.shape[axis]
    pixels = torch.arange(size, dtype=torch.float64, device=images.device).view(1, 1, size)
    sources = nn.functional.pad(pixels, (before, after), mode)[0, 0].long()
    # Each place in the padding reads a copy of its own, so that indexing has nothing to sum.
    places = torch.arange(before + size + after, device=images.device)
    which = places.clamp(max=before) + (places - (before + size - 1)).clamp(min=0)
    stream = HEIGHT_STREAM if axis == 2 else WIDTH_STREAM
    sums = Sums(sums.accumulator, None, None, sums.total, sums.seed, stream)
    copies = fan_out(images, before + 1 + after, sums)
    return copies.movedim(axis + 1, 1)[which, sources].movedim(0, axis)
