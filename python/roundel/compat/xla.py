"""PyTorch/XLA's quantized matmuls over Roundel. docs/migrating/xla.md lists each difference."""

import operator
from typing import Any, cast

import torch
from torch import Tensor

from roundel._bridge import private, tensors
from roundel._scheme import Scheme, derive, resolve
from roundel._storage import Packed
from roundel.torch._operators.packed import linear

__all__ = ["XlaQuantizedLinear", "quantized_matmul", "quantized_matmul_int8"]

_PER_CHANNEL = -1
_TOKENS = Scheme("int8:group=row")
_CHANNELS = Scheme("int8:group=row,symmetric=false")
_WHOLE_NUMBERS = Scheme("int8:scale=1")


def quantized_matmul(
    x: Tensor,
    w: Tensor,
    scaler: Tensor,
    zero_point: Tensor | None = None,
    block_size: int = -1,
    int4_weight: bool = False,
    quantize_activation: bool = False,
) -> Tensor:
    """x[..., K] times the weights `w * scaler - zero_point`.

    Per channel, `w` is [N, K] and the other two are [N]. In blocks of B, `w` is [K/B, B, N] and
    they are [K/B, N].
    """
    tensors.check_floats(x, "x")
    _check_mode(block_size, quantize_activation)
    _check_parts(w, scaler, zero_point, block_size)
    if int4_weight and not torch.compiler.is_compiling():
        _check_int4(w)
    dtype = torch.promote_types(x.dtype, scaler.dtype)
    if zero_point is not None:
        dtype = torch.promote_types(dtype, zero_point.dtype)
    return _matmul(x, w, scaler, zero_point, quantize_activation, dtype)


def quantized_matmul_int8(
    x: Tensor,
    w: Tensor,
    scalar: Tensor,
    zero_point: Tensor | None = None,
    quant_block_size: int | None = None,
    quantize_activation: bool = False,
    *,
    batch_block_size: int | None = None,
    out_block_size: int | None = None,
    in_block_size: int | None = None,
) -> Tensor:
    """The symmetric per-channel matmul, in the dtype of `x`. The tile sizes have no effect."""
    for name, value in ("zero_point", zero_point), ("quant_block_size", quant_block_size):
        if value is not None:
            raise ValueError(f"{name} must be None here: quantized_matmul takes one")
    tensors.check_floats(x, "x")
    _check_parts(w, scalar, None, _PER_CHANNEL)
    return _matmul(x, w, scalar, None, quantize_activation, x.dtype)


class XlaQuantizedLinear(torch.nn.Module):
    """`quantized_matmul` with buffers, which `load_quantized_weight` or a state dict fills."""

    weight: Tensor
    weight_scaler: Tensor
    zero_point: Tensor | None

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        is_symmetric: bool = False,
        block_size: int = -1,
        int4_weight: bool = False,
        quantize_activation: bool = False,
    ) -> None:
        super().__init__()
        _check_mode(block_size, quantize_activation)
        self.input_dim, self.output_dim, self.is_symmetric = input_dim, output_dim, is_symmetric
        self.block_size, self.int4_weight = block_size, int4_weight
        self.quantize_activation = quantize_activation
        shape, groups = [output_dim, input_dim], [output_dim]
        if block_size != _PER_CHANNEL:
            blocks, rest = divmod(input_dim, block_size)
            if rest:
                raise ValueError(f"block_size is {block_size}, but must divide {input_dim}")
            shape, groups = [blocks, block_size, output_dim], [blocks, output_dim]
        self.register_buffer("weight", self._by_channel(torch.zeros(shape, dtype=torch.int8)))
        self.register_buffer("weight_scaler", self._by_channel(torch.zeros(groups)))
        self.register_buffer("zero_point", None if is_symmetric else torch.zeros(groups))

    def _by_channel(self, part: Tensor) -> Tensor:
        """The same tensor with each channel contiguous in memory, as the matmul reads it."""
        if self.block_size == _PER_CHANNEL:
            return part.contiguous()
        return part.movedim(-1, 0).contiguous().movedim(0, -1)

    def load_quantized_weight(
        self, weight: Tensor, weight_scaler: Tensor, zero_point: Tensor | None = None
    ) -> None:
        _check_parts(weight, weight_scaler, zero_point, self.block_size)
        if weight.shape != self.weight.shape:
            raise ValueError(
                f"weight has shape {tuple(weight.shape)}, but must have {tuple(self.weight.shape)}"
            )
        if self.is_symmetric and zero_point is not None:
            raise ValueError("zero_point must be None, as the layer has is_symmetric=True")
        if self.int4_weight:
            _check_int4(weight)
        self.weight, self.weight_scaler = self._by_channel(weight), self._by_channel(weight_scaler)
        self.zero_point = zero_point

    def forward(self, x: Tensor) -> Tensor:
        parts = self.weight, self.weight_scaler, self.zero_point
        return quantized_matmul(x, *parts, self.block_size, False, self.quantize_activation)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:  # safetensors takes only contiguous tensors.
            for name in "weight", "weight_scaler":
                destination[prefix + name] = destination[prefix + name].contiguous()


def _check_mode(block_size: int, quantize_activation: bool) -> None:
    if block_size == _PER_CHANNEL:
        return
    if not isinstance(block_size, int) or block_size < 1:
        raise ValueError(f"block_size is {block_size!r:.60}, but must be positive, or -1")
    if quantize_activation:
        raise ValueError(f"block_size is {block_size}, but quantize_activation needs -1")


def _check_parts(w: Tensor, scaler: Tensor, zero_point: Tensor | None, block_size: int) -> None:
    if not isinstance(w, Tensor) or w.dtype != torch.int8:
        raise TypeError(f"the weight is {getattr(w, 'dtype', type(w))}, but must be torch.int8")
    if block_size == _PER_CHANNEL:
        fits, form, groups = w.ndim == 2, "[N, K]", w.shape[:1]
    else:
        fits = w.ndim == 3 and w.shape[1] == block_size
        form, groups = f"[K/{block_size}, {block_size}, N]", w.shape[::2]
    if not fits:
        raise ValueError(f"the weight has shape {tuple(w.shape)}, but must be {form}")
    tensors.check_floats(scaler, "the scale")
    if not isinstance(zero_point, Tensor | None):
        raise TypeError(f"zero_point must be a torch tensor, not {type(zero_point).__name__}")
    for name, part in ("the scale", scaler), ("zero_point", zero_point):
        if part is not None and part.shape != groups:
            raise ValueError(f"{name} has shape {tuple(part.shape)}, but must have {tuple(groups)}")


def _check_int4(w: Tensor) -> None:
    if w.numel() and not w.is_meta:
        low, high = map(int, w.aminmax())
        if low < -8 or high > 7:
            raise ValueError(f"the weight spans {low}..{high}, but int4_weight allows -8..7")


@private.constant_result
def _text_of_blocks(block_size: int) -> str:
    return derive(_CHANNELS, group=block_size).expansion


def _blocks(block_size: int) -> Scheme:
    text = _text_of_blocks(operator.index(block_size))
    # Dynamo cannot make a Scheme, and the operator that it records takes the text anyway.
    return cast(Scheme, text) if torch.compiler.is_dynamo_compiling() else resolve(text, None)


def _weights(w: Tensor, scaler: Tensor) -> Packed[Tensor]:
    if scaler.requires_grad and torch.is_grad_enabled():
        raise ValueError("the scale requires a gradient, but cannot get one: detach() it")
    scheme = _CHANNELS
    if w.ndim == 3:
        scheme, w, scaler = _blocks(w.shape[1]), w.flatten(0, 1).t(), scaler.t()
    scales = scaler.detach().float().contiguous()
    return Packed(scheme, "native", (w.shape[0], w.shape[1]), w.contiguous(), scales)


def _matmul(
    x: Tensor,
    w: Tensor,
    scaler: Tensor,
    zero_point: Tensor | None,
    quantize_activation: bool,
    dtype: torch.dtype,
) -> Tensor:
    weights = _weights(w, scaler)
    activations = _TOKENS if quantize_activation else None
    if zero_point is None:
        return linear(x, weights, None, activations, dtype)
    # This zero point is a real number, not a code, so it is a term of its own.
    y = linear(x, weights, None, activations, torch.float32)
    if w.ndim == 3:
        sums = torch.unflatten(x, -1, w.shape[:2]).sum(-1, dtype=torch.float32)
        return (y - sums @ zero_point.float()).to(dtype)
    ones = w.new_ones(1, w.shape[1])
    row = Packed(_WHOLE_NUMBERS, "native", (1, w.shape[1]), ones)
    return (y - linear(x, row, None, activations, torch.float32) * zero_point.float()).to(dtype)
