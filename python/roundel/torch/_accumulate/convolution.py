"""A convolution with low-precision accumulation, in a form that includes its own derivatives.

Along each of the two axes, image pixel `h` meets kernel tap `u` in output pixel `y` when

    h * spacing + padding = y * stride + u * dilation

Solving for `h` or for `u` gives a relation of the same form, so one operator serves for the output,
both gradients and every derivative after them.
"""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from roundel._bridge.tensors import to_host
from roundel.torch._accumulate.operators import Call, Sums, define, multiplier

PANEL = 16  # Random bits are numbered by panels of this many columns.
SLAB_VALUES = 2**19  # Small enough to stay in cache, and for the allocator to reuse.


def _canvas(images: Tensor, extent: list[int], spacing: list[int], padding: list[int]) -> Tensor:
    """The images among their zeros, as [G, C, H, W, B]: columns then copy in long runs."""
    source = images.permute(0, 2, 3, 4, 1)
    canvas = target = source.new_zeros(*source.shape[:2], *extent, source.shape[4])
    for axis, size, step, before in zip((2, 3), extent, spacing, padding, strict=True):
        first = max(0, -(before // step))
        count = min(source.shape[axis], -((before - size) // step)) - first
        if count <= 0:
            return canvas
        start, whole = first * step + before, (slice(None),) * axis
        source = source.narrow(axis, first, count)
        target = target[*whole, start : start + (count - 1) * step + 1 : step]
    target.copy_(source)
    return canvas


def _spans(counts: Sequence[int], steps: Sequence[int]) -> list[int]:
    """Along each axis, the places that so many points take up when they are a step apart."""
    return [(count - 1) * step + 1 for count, step in zip(counts, steps, strict=True)]


def _empty_output(images: Tensor, kernels: Tensor, *settings: Any) -> Tensor:
    stride, dilation, spacing, padding, *after = settings[:6]
    image, window = _spans(images.shape[3:], spacing), _spans(kernels.shape[3:], dilation)
    size = [(padding[i] + image[i] + after[i] - window[i]) // stride[i] + 1 for i in (0, 1)]
    return images.new_empty((*kernels.shape[:2], *size, images.shape[1]))


def _convolve(images: Tensor, kernels: Tensor, *settings: Any) -> Tensor:
    """Images [G, B, C, H, W] and kernels [G, O, C, U, V] give [G, O, Y, X, B]."""
    device, images, kernels = images.device, to_host(images), to_host(kernels)
    out = _empty_output(images, kernels, *settings)
    if out.numel() == 0 or kernels.numel() == 0:
        return out.zero_().to(device)
    (stride, dilation, spacing, padding), sums = settings[:4], Sums(*settings[6:])
    starts, spans = _spans(out.shape[2:4], stride), _spans(kernels.shape[3:], dilation)
    extent = [starts[i] + spans[i] - 1 for i in (0, 1)]
    windows = _canvas(images, extent, spacing, padding)
    windows = windows.unfold(2, spans[0], stride[0]).unfold(3, spans[1], stride[1])
    windows = windows[..., :: dilation[0], :: dilation[1]].permute(0, 1, 5, 6, 2, 3, 4)
    _multiply_in_slabs(kernels.flatten(2), windows, out.flatten(2), sums)
    return out.to(device)


def _multiply_in_slabs(kernels: Tensor, windows: Tensor, out: Tensor, sums: Sums) -> None:
    """Copies `windows` [G, C, U, V, Y, X, B] into columns, a few values of Y at a time."""
    groups, rows, depth = kernels.shape
    height, line = windows.shape[4], windows.shape[5] * windows.shape[6]
    # A slab starts on a panel, so that it draws the bits that it would as part of the whole.
    unit = PANEL // math.gcd(PANEL, line)
    lines = min(height, unit * max(1, SLAB_VALUES // (depth * line * unit)))
    padded_columns = -(-height * line // PANEL) * PANEL
    multiply, buffer = multiplier(sums), out.new_empty(depth * lines * line)
    for group in range(groups):
        for top in range(0, height, lines):
            slab = windows[group, :, :, :, top : top + lines]
            columns = buffer[: slab.numel()].view(slab.shape).copy_(slab).view(depth, -1)
            left = top * line
            offset = (group * padded_columns + left) * rows * depth
            multiply(kernels[group], columns, out[group, :, left : left + lines * line], offset)


def _convolve_to(
    size: Sequence[int], images: Tensor, kernels: Tensor, sums: Sums, *geometry: list[int]
) -> Tensor:
    """Pads or crops the far edges by whatever gives an output of `size`."""
    stride, dilation, spacing, padding = geometry
    image, window = _spans(images.shape[3:], spacing), _spans(kernels.shape[3:], dilation)
    after = [(size[i] - 1) * stride[i] + window[i] - padding[i] - image[i] for i in (0, 1)]
    return convolve(images, kernels, *geometry, *after, *sums)


def _gradients(call: Call, error: Tensor) -> tuple[Tensor | None, Tensor | None]:
    images, kernels = call.operands
    stride, dilation, spacing, padding = call.settings[:4]
    size, taps = (shape[3:] for shape in call.shapes)
    error = error.permute(0, 4, 1, 2, 3)
    of_images = of_kernels = None
    if call.wanted[0]:
        flipped, sums = kernels.flip(3, 4).transpose(1, 2), call.sums.for_gradient(0)
        rest = [(n - 1) * step - p for n, step, p in zip(taps, dilation, padding, strict=True)]
        of_images = _convolve_to(size, error, flipped, sums, spacing, dilation, stride, rest)
        of_images = of_images.permute(0, 4, 1, 2, 3)
    if call.wanted[1]:
        operands, sums = (images.transpose(1, 2), error.transpose(1, 2)), call.sums.for_gradient(1)
        of_kernels = _convolve_to(taps, *operands, sums, dilation, stride, spacing, padding)
        of_kernels = of_kernels.permute(0, 1, 4, 2, 3)
    return of_images, of_kernels


# `padding` is the zeros above and to the left. Any padding may be negative, and then crops.
convolve = define(
    "rounded_convolution",
    "Tensor images, Tensor kernels, int[] stride, int[] dilation, int[] spacing, int[] padding, "
    "SymInt bottom, SymInt right",
    2,
    _convolve,
    _empty_output,
    _gradients,
)
