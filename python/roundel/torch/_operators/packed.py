"""Matmuls and look-ups on packed weights: by operator if anything is watching, else directly."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from torch.nn import Parameter

from roundel import _core
from roundel._bridge import cuda, private
from roundel._bridge.tensors import check_floats, from_array, is_eager, to_host
from roundel._operands import result_shape
from roundel._quantized import Quantized
from roundel._scheme import Scheme, resolve
from roundel._storage import PARTS, PREPARED, Packed
from roundel.torch._operators import packed_cuda
from roundel.torch._operators.registry import LIBRARY, below_autograd, describe, register

# The most weights that are floats at one time, in a matmul with the transpose.
_SLICE_VALUES = 1 << 20


def _alias(part: Tensor, device: str) -> Tensor:
    """Not the tensor itself, which a layer would take along when it moves."""
    return part.detach().to(device)


def as_tensors(matrix: Quantized, device: str = "cpu") -> Packed[Tensor]:
    """This shares the storage of `matrix`, if that is on `device` and not read-only."""
    if len(matrix.shape) != 2:
        raise ValueError(f"the weight has shape {matrix.shape}, but must be a matrix")
    if matrix._layout == PREPARED and is_compiling() and private.is_exporting():
        raise ValueError("a prepared weight is never stored: export it in the 'native' layout")
    # Dynamo cannot ask whether an array is writable.
    wrap: Any = torch.as_tensor if torch.compiler.is_dynamo_compiling() else from_array
    wrap = _alias if matrix._on_gpu else wrap
    return matrix._stored.map(lambda part: wrap(part, device=device))


# Saved programs hold these schemas, so parts that came after the first four go at the very end,
# with a default. A scheme is its expansion.
_WEIGHTS = (
    "Tensor codes, Tensor? scales, Tensor? zero_points, Tensor? outer_scales, "
    "str scheme, str layout, SymInt[] shape"
)
_FIRST_PARTS, _WEIGHT_ARGUMENTS = 4, 7
_BIAS = 1 + _WEIGHT_ARGUMENTS  # Its place among the inputs of quantized_linear.


def define(name: str, first: str, *options: str) -> Callable[..., Tensor]:
    """An operator whose arguments are `first`, a packed matrix and `options`."""
    later = [f"Tensor? {part}=None" for part in PARTS[_FIRST_PARTS:]]
    declare: Callable[..., str] = LIBRARY.define
    schema = f"{name}({', '.join([first, _WEIGHTS, *options, *later])}) -> Tensor"
    declare(schema, tags=torch.Tag.pt2_compliant_tag)
    operator: Callable[..., Tensor] = getattr(torch.ops.roundel, name).default
    return operator


_linear = define(
    "quantized_linear", "Tensor x", "Tensor? bias", "str? activations", "ScalarType dtype"
)
_transposed = define("quantized_linear_transposed", "Tensor x")
_embedding = define("quantized_embedding", "Tensor indices", "ScalarType dtype")


def flatten(weights: Packed[Tensor], *options: object) -> tuple[Any, ...]:
    """An operator's arguments after the first."""
    buffers = weights.buffers()
    description = describe(weights.scheme)[0], weights.layout, weights.shape
    return *buffers[:_FIRST_PARTS], *description, *options, *buffers[_FIRST_PARTS:]


def unflatten(arguments: tuple[Any, ...], count: int) -> tuple[Packed[Tensor], tuple[Any, ...]]:
    """The weights and the `count` options that `flatten` was given."""
    text, layout, shape = arguments[_FIRST_PARTS:_WEIGHT_ARGUMENTS]
    end = _WEIGHT_ARGUMENTS + count
    buffers = *arguments[:_FIRST_PARTS], *arguments[end:]
    weights = Packed(resolve(text, None), layout, tuple(shape), *buffers)
    return weights, arguments[_WEIGHT_ARGUMENTS:end]


def _autocast_dtype(x: Tensor) -> torch.dtype:
    """What torch's own linear would give."""
    kind = x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and x.dtype != torch.float64:
        return torch.get_autocast_dtype(kind)
    return x.dtype


def linear_directly(
    x: Tensor,
    packed: Packed[Any],
    bias: Tensor | None,
    activations: Scheme | None,
    dtype: torch.dtype | None,
) -> Tensor | None:
    """`linear` for an eager `x`, or None if it takes the operator to do it or to say why not."""
    if is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return None
    if dtype is None and private.is_any_autocast_enabled():
        dtype = _autocast_dtype(x)
    if (out := _core.try_linear(packed, x, activations, bias, dtype)) is not None:
        return out
    operands = x, packed, bias, activations, dtype or x.dtype
    on_gpu = (bias is None or is_eager(bias)) and packed_cuda.can_multiply(*operands)
    return packed_cuda.linear(*operands) if on_gpu else None


def linear(
    x: Tensor,
    weights: Packed[Tensor],
    bias: Tensor | None = None,
    activations: str | Scheme | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`x @ weights.T + bias`, by default in the dtype of `x` or of autocast."""
    if is_eager(x) and (bias is None or is_eager(bias)):
        scheme = None if activations is None else resolve(activations, None)
        if (out := linear_directly(x, weights, bias, scheme, dtype)) is not None:
            return out
    check_floats(x, "x")
    text = None if activations is None else describe(activations)[0]
    return _linear(x, *flatten(weights, bias, text, dtype or _autocast_dtype(x)))


def linear_transposed(x: Tensor, weights: Packed[Tensor], bias: Tensor | None = None) -> Tensor:
    """`x @ weights + bias`, by torch's matmul on a slice of the weights at a time."""
    check_floats(x, "x")
    y = _transposed(x, *flatten(weights))
    return (y if bias is None else y + bias).to(_autocast_dtype(x))


def embedding(indices: Tensor, weights: Packed[Tensor], dtype: torch.dtype) -> Tensor:
    """The rows of `weights` that `indices` name."""
    if is_eager(indices) and indices.is_cpu and weights.codes.is_cpu:
        return _look_up(indices, weights, dtype)
    return _embedding(indices, *flatten(weights, dtype))


def _dense(part: Tensor) -> Tensor:
    return part.detach().contiguous()


def _on_host(part: Tensor) -> Tensor:
    return to_host(part).contiguous()


def _check_loaded(x: Tensor, weights: Packed[Tensor]) -> None:
    if weights.codes.device.type == "meta" and x.device.type != "meta":
        raise ValueError("the weights are on the meta device, and hold no values: load them first")


def _linear_output(
    x: Tensor, weights: Packed[Tensor], bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    check_floats(x, "x")
    if bias is not None:
        check_floats(bias, "bias")
    out = x.new_empty(result_shape(x.shape, weights.shape), dtype=dtype)
    check_floats(out, "the result")
    _check_loaded(x, weights)
    return out


def _linear_fake(x: Tensor, *arguments: Any) -> Tensor:
    weights, (bias, _, dtype) = unflatten(arguments, 3)
    return _linear_output(x, weights, bias, dtype)


def _linear_kernel(x: Tensor, *arguments: Any) -> Tensor:
    weights, (bias, activations, dtype) = unflatten(arguments, 3)
    scheme = None if activations is None else resolve(activations, None)
    if cuda.is_gpu(x.device):
        operands = x, weights.map(_dense), bias, scheme, dtype
        if packed_cuda.can_multiply(*operands):
            return packed_cuda.linear(*operands)
    if (out := _core.try_linear(weights, x, scheme, bias, dtype)) is not None:
        return out
    host = to_host(x)
    out = _linear_output(host, weights, bias, dtype)
    handle = None if scheme is None else scheme._handle
    bias = None if bias is None else to_host(bias)
    _core.matmul(weights.map(_on_host), host, None, handle, bias, None, 0, out, None)
    return out.to(x.device)


def _linear_shortcut(x: Tensor, *arguments: Any) -> Tensor | None:
    if not is_eager(x):
        return None
    weights, (bias, activations, dtype) = unflatten(arguments, 3)
    if type(weights.codes) not in (Tensor, Parameter) or not (bias is None or is_eager(bias)):
        return None
    return linear_directly(x, weights, bias, activations and resolve(activations, None), dtype)


def _transposed_fake(x: Tensor, *arguments: Any) -> Tensor:
    weights, _ = unflatten(arguments, 0)
    _check_loaded(x, weights)
    return x.new_empty(result_shape(x.shape, weights.shape[::-1]))


def _transposed_kernel(x: Tensor, *arguments: Any) -> Tensor:
    weights, _ = unflatten(arguments, 0)
    if cuda.is_gpu(x.device) and packed_cuda.can_decode(x, weights, x.dtype):
        return packed_cuda.transposed(x, weights.map(_dense), _transposed_fake(x, *arguments))
    weights = weights.map(_on_host)
    rows, columns = weights.shape
    shape = result_shape(x.shape, (columns, rows))
    wide = torch.promote_types(x.dtype, torch.float32)
    matrix = x.reshape(x.shape[:-1].numel(), rows).to(wide)
    total = matrix.new_zeros(len(matrix), columns)
    step = max(1, _SLICE_VALUES // max(1, columns))
    scratch = torch.empty(min(step, rows), columns, dtype=wide, device="cpu")
    for start in range(0, rows, step):
        chosen = torch.arange(start, min(start + step, rows), device="cpu")
        values = scratch[: len(chosen)]
        _core.dequantize_rows(weights, chosen, values, None)
        total.addmm_(matrix[:, start : start + step], values.to(x.device))
    return total.to(x.dtype).view(shape)


def _embedding_output(indices: Tensor, weights: Packed[Tensor], dtype: torch.dtype) -> Tensor:
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"indices has dtype {indices.dtype}, but must be int32 or int64")
    _check_loaded(indices, weights)
    return indices.new_empty((*indices.shape, weights.shape[1]), dtype=dtype)


def _embedding_fake(indices: Tensor, *arguments: Any) -> Tensor:
    weights, (dtype,) = unflatten(arguments, 1)
    return _embedding_output(indices, weights, dtype)


def _embedding_kernel(indices: Tensor, *arguments: Any) -> Tensor:
    weights, (dtype,) = unflatten(arguments, 1)
    if cuda.is_gpu(indices.device) and packed_cuda.can_decode(indices, weights, dtype):
        out = _embedding_output(indices, weights, dtype)
        return packed_cuda.embedding(indices, weights.map(_dense), out)
    return _look_up(to_host(indices), weights, dtype).to(indices.device)


def _look_up(indices: Tensor, weights: Packed[Tensor], dtype: torch.dtype) -> Tensor:
    out = _embedding_output(indices, weights, dtype)
    rows = indices.long().contiguous()
    try:
        matrix = out.view(rows.numel(), out.shape[-1])
        _core.dequantize_rows(weights.map(_on_host), rows, matrix, None)
    except ValueError as error:  # Torch's own look-up raises IndexError.
        count = weights.shape[0]
        if len(strays := rows[(rows < 0) | (rows >= count)]):
            raise IndexError(f"index {int(strays[0])} must be in 0..{count - 1}") from error
        raise
    return out


def _may_be_prepared(weights: Packed[Tensor], activations: str | None) -> bool:
    shape = weights.shape
    is_known = all(isinstance(size, int) for size in shape)
    return activations is not None or (
        is_known and _core.is_worth_preparing(weights.scheme, "native", shape, None)
    )


def _remember(ctx: Any, x: Tensor, weights: Packed[Tensor], may_be_prepared: bool) -> None:
    """Keep the weights, which are all that a derivative needs: the input is not held."""
    # Activation checkpointing takes saved tensors from a second pass, when they could have another
    # layout than this one.
    ctx.buffers = weights.buffers() if may_be_prepared and weights.codes.is_cpu else None
    if ctx.buffers is None:
        ctx.save_for_backward(*weights.buffers())
        ctx.save_for_forward(*weights.buffers())
    ctx.description, ctx.dtype = (weights.scheme, weights.layout, weights.shape), x.dtype


def _remembered(ctx: Any, *options: object) -> tuple[Any, ...]:
    return flatten(Packed(*ctx.description, *(ctx.buffers or ctx.saved_tensors)), *options)


class _LinearDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, modes: tuple[bool, bool], *inputs: Any) -> Any:
        weights, (_, activations, ctx.result_dtype) = unflatten(inputs[1:], 3)
        _remember(ctx, inputs[0], weights, _may_be_prepared(weights, activations))
        return below_autograd(_linear, modes, *inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        gradient = gradients[0].to(torch.promote_types(gradients[0].dtype, ctx.dtype))
        wanted = ctx.needs_input_grad[1:]
        results: list[Tensor | None] = [None] * len(wanted)
        if wanted[0]:
            results[0] = _transposed(gradient, *_remembered(ctx))
        if wanted[_BIAS]:
            results[_BIAS] = gradient.sum_to_size(gradient.shape[-1])
        return None, *results

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        tangents = tangents[1:]
        return _linear(tangents[0], *_remembered(ctx, tangents[_BIAS], None, ctx.result_dtype))


class _TransposedDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, modes: tuple[bool, bool], *inputs: Any) -> Any:
        _remember(ctx, inputs[0], unflatten(inputs[1:], 0)[0], True)
        return below_autograd(_transposed, modes, *inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        result = _linear(gradients[0], *_remembered(ctx, None, None, ctx.dtype))
        return None, result, *[None] * (len(ctx.needs_input_grad) - 2)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return _transposed(tangents[1], *_remembered(ctx))


class _NoDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, modes: tuple[bool, bool], *inputs: Any) -> Any:
        out = below_autograd(_embedding, modes, *inputs)
        ctx.mark_non_differentiable(out)
        return out


def _batched(operator: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, int]]:
    def rule(info: Any, axes: Any, *inputs: Any) -> tuple[Tensor, int]:
        mapped = [index for index, axis in enumerate(axes) if isinstance(axis, int)]
        # The groups of quantized activations must not reach across samples.
        apart = operator is _linear and inputs[_BIAS + 1] is not None and info.batch_size
        if mapped == [0] and not apart:
            return operator(inputs[0].movedim(axes[0], 0), *inputs[1:]), 0
        results, sample = [], list(inputs)
        for number in range(info.batch_size):
            for index in mapped:
                sample[index] = inputs[index].select(axes[index], number)
            results.append(operator(*sample))
        return torch.stack(results), 0

    return rule


register(
    "quantized_linear",
    _linear_kernel,
    _linear_fake,
    _LinearDerivative,
    _batched(_linear),
    _linear_shortcut,
)
register(
    "quantized_linear_transposed",
    _transposed_kernel,
    _transposed_fake,
    _TransposedDerivative,
    _batched(_transposed),
)
register(
    "quantized_embedding", _embedding_kernel, _embedding_fake, _NoDerivative, _batched(_embedding)
)
