"""Products and look-ups on packed weights: by operator if anything is watching, else directly."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch._C import is_grad_enabled

from roundel import _core
from roundel._bridge import cuda
from roundel._bridge.tensors import check_floats, from_array, is_eager, to_host
from roundel._matmul import result_shape
from roundel._quantized import Quantized
from roundel._scheme import Scheme, resolve
from roundel._storage import LAYOUTS, PARTS, layout_code
from roundel.torch._operators import packed_cuda
from roundel.torch._operators.registry import LIBRARY, below_autograd, describe, register

# The most weights that are floats at one time, in a product with the transpose.
_SLICE_VALUES = 1 << 20


def _alias(part: Tensor, device: str) -> Tensor:
    """Not the tensor itself, which a layer would take along when it moves."""
    return part.detach().to(device)


class Weights(NamedTuple):
    """A packed matrix [N, K] in contiguous tensors, of which only the bytes count."""

    scheme: Scheme
    layout: str
    shape: tuple[int, int]
    codes: Tensor
    scales: Tensor | None = None
    zero_points: Tensor | None = None
    outer_scales: Tensor | None = None

    @classmethod
    def of(cls, matrix: Quantized, device: str = "cpu") -> Self:
        """This shares the storage of `matrix`, if that is on `device` and not read-only."""
        if len(matrix.shape) != 2:
            raise ValueError(f"the weight has shape {matrix.shape}, but must be a matrix")
        # Dynamo cannot ask whether an array is writable.
        wrap: Any = torch.as_tensor if torch.compiler.is_dynamo_compiling() else from_array
        wrap = _alias if matrix._on_gpu else wrap
        parts = {name: wrap(part, device=device) for name, part in matrix._parts.items()}
        return cls(matrix.scheme, matrix.layout, (matrix.shape[0], matrix.shape[1]), **parts)


# Saved programs hold these schemas. A scheme is its expansion.
_WEIGHTS = (
    "Tensor codes, Tensor? scales, Tensor? zero_points, Tensor? outer_scales, "
    "str scheme, str layout, SymInt[] shape"
)
_WEIGHT_ARGUMENTS = 7


def _define(name: str, arguments: str) -> Callable[..., Tensor]:
    define: Callable[..., str] = LIBRARY.define
    define(f"{name}({arguments}) -> Tensor", tags=torch.Tag.pt2_compliant_tag)
    operator: Callable[..., Tensor] = getattr(torch.ops.roundel, name).default
    return operator


_linear = _define(
    "quantized_linear", f"Tensor x, {_WEIGHTS}, Tensor? bias, str? activations, ScalarType dtype"
)
_transposed = _define("quantized_linear_transposed", f"Tensor x, {_WEIGHTS}")
_embedding = _define("quantized_embedding", f"Tensor indices, {_WEIGHTS}, ScalarType dtype")


def _flat(weights: Weights) -> tuple[Any, ...]:
    return *weights[3:], describe(weights.scheme)[0], weights.layout, weights.shape


def _autocast_dtype(x: Tensor) -> torch.dtype:
    """What torch's own linear would give."""
    kind = x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and x.dtype != torch.float64:
        return torch.get_autocast_dtype(kind)
    return x.dtype


def linear_directly(
    x: Tensor,
    packed: "_core._Packed",
    bias: Tensor | None,
    activations: Scheme | None,
    dtype: torch.dtype | None,
) -> Tensor | None:
    """`linear` for an eager `x`, or None if it takes the operator to do it or to say why not."""
    if is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return None
    if dtype is None and torch._C._is_any_autocast_enabled():
        dtype = _autocast_dtype(x)
    try:
        # Torch parses sizes sooner one by one than as a tuple.
        sizes = [*x.shape]
        sizes[-1] = packed[2][0]
        out = x.new_empty(*sizes) if dtype is None else x.new_empty(*sizes, dtype=dtype)
        handle = None if activations is None else activations._handle
        _core.matmul(packed, x, None, handle, bias, None, 0, out, None)
    except (BufferError, IndexError, RuntimeError):
        operands = x, packed, bias, activations, dtype or x.dtype
        on_gpu = (bias is None or is_eager(bias)) and packed_cuda.can_multiply(*operands)
        return packed_cuda.linear(*operands) if on_gpu else None
    return out


def linear(
    x: Tensor,
    weights: Weights,
    bias: Tensor | None = None,
    activations: str | Scheme | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`x @ weights.T + bias`, by default in the dtype of `x` or of autocast."""
    if is_eager(x) and (bias is None or is_eager(bias)):
        packed = weights.scheme._handle, LAYOUTS.index(weights.layout), *weights[2:]
        scheme = None if activations is None else resolve(activations, None)
        if (out := linear_directly(x, packed, bias, scheme, dtype)) is not None:
            return out
    check_floats(x, "x")
    text = None if activations is None else describe(activations)[0]
    return _linear(x, *_flat(weights), bias, text, dtype or _autocast_dtype(x))


def linear_transposed(x: Tensor, weights: Weights, bias: Tensor | None = None) -> Tensor:
    """`x @ weights + bias`, by torch's product on a slice of the weights at a time."""
    check_floats(x, "x")
    product = _transposed(x, *_flat(weights))
    return (product if bias is None else product + bias).to(_autocast_dtype(x))


def embedding(indices: Tensor, weights: Weights, dtype: torch.dtype) -> Tensor:
    """The rows of `weights` that `indices` name."""
    if is_eager(indices) and indices.is_cpu and weights.codes.is_cpu:
        return _embedding_kernel(indices, *weights[3:], *weights[:3], dtype)
    return _embedding(indices, *_flat(weights), dtype)


def _packed(
    arguments: tuple[Any, ...], move: Callable[[Tensor], Tensor] = Tensor.detach
) -> "_core._Packed":
    scheme, layout, shape = arguments[len(PARTS) : _WEIGHT_ARGUMENTS]
    parts = (part if part is None else move(part).contiguous() for part in arguments[:4])
    return resolve(scheme, None)._handle, layout_code(layout), tuple(shape), *parts


def _linear_fake(x: Tensor, *arguments: Any) -> Tensor:
    *_, shape, bias, _, dtype = arguments
    check_floats(x, "x")
    if bias is not None:
        check_floats(bias, "bias")
    out = x.new_empty(result_shape(x.shape, shape), dtype=dtype)
    check_floats(out, "the result")
    _check_loaded(x, arguments[0])
    return out


def _check_loaded(x: Tensor, codes: Tensor) -> None:
    if codes.device.type == "meta" and x.device.type != "meta":
        raise ValueError("the weights are on the meta device, and hold no values: load them first")


def _linear_kernel(x: Tensor, *arguments: Any) -> Tensor:
    bias, activations, dtype = arguments[_WEIGHT_ARGUMENTS:]
    scheme = None if activations is None else resolve(activations, None)
    if cuda.is_gpu(x.device):
        operands = x, _packed(arguments), bias, scheme, dtype
        if packed_cuda.can_multiply(*operands):
            return packed_cuda.linear(*operands)
    host = to_host(x)
    out = _linear_fake(host, *arguments)
    handle = None if scheme is None else scheme._handle
    bias = None if bias is None else to_host(bias)
    _core.matmul(_packed(arguments, to_host), host, None, handle, bias, None, 0, out, None)
    return out.to(x.device)


def _transposed_fake(x: Tensor, *arguments: Any) -> Tensor:
    _check_loaded(x, arguments[0])
    return x.new_empty(result_shape(x.shape, arguments[-1][::-1]))


def _transposed_kernel(x: Tensor, *arguments: Any) -> Tensor:
    if cuda.is_gpu(x.device) and packed_cuda.can_decode(x, packed := _packed(arguments), x.dtype):
        return packed_cuda.transposed(x, packed, _transposed_fake(x, *arguments))
    packed = _packed(arguments, to_host)
    rows, columns = packed[2]
    shape = result_shape(x.shape, (columns, rows))
    wide = torch.promote_types(x.dtype, torch.float32)
    matrix = x.reshape(x.shape[:-1].numel(), rows).to(wide)
    total = matrix.new_zeros(len(matrix), columns)
    step = max(1, _SLICE_VALUES // max(1, columns))
    scratch = torch.empty(min(step, rows), columns, dtype=wide, device="cpu")
    for start in range(0, rows, step):
        chosen = torch.arange(start, min(start + step, rows), device="cpu")
        values = scratch[: len(chosen)]
        _core.dequantize_rows(packed, chosen, values, None)
        total.addmm_(matrix[:, start : start + step], values.to(x.device))
    return total.to(x.dtype).view(shape)


def _embedding_fake(indices: Tensor, *arguments: Any) -> Tensor:
    *_, shape, dtype = arguments
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"indices has dtype {indices.dtype}, but must be int32 or int64")
    _check_loaded(indices, arguments[0])
    return indices.new_empty((*indices.shape, shape[1]), dtype=dtype)


def _embedding_kernel(indices: Tensor, *arguments: Any) -> Tensor:
    if cuda.is_gpu(indices.device):
        packed, scheme = _packed(arguments), resolve(arguments[len(PARTS)], None)
        if packed_cuda.can_decode(indices, packed, arguments[-1]):
            out = _embedding_fake(indices, *arguments)
            return packed_cuda.embedding(indices, packed, scheme, out)
    host = to_host(indices)
    out = _embedding_fake(host, *arguments)
    rows = host.long().contiguous()
    try:
        matrix = out.view(rows.numel(), out.shape[-1])
        _core.dequantize_rows(_packed(arguments, to_host), rows, matrix, None)
    except ValueError as error:
        count = arguments[-2][0]
        if len(strays := rows[(rows < 0) | (rows >= count)]):
            raise IndexError(f"index {int(strays[0])} must be in 0..{count - 1}") from error
        raise
    return out.to(indices.device)


def _remember(ctx: Any, inputs: tuple[Any, ...]) -> None:
    """Keep the weights, which are all that a derivative needs: the input is not held."""
    ctx.save_for_backward(*inputs[1:5])
    ctx.save_for_forward(*inputs[1:5])
    ctx.description, ctx.dtype = inputs[5:8], inputs[0].dtype


class _LinearDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, modes: tuple[bool, bool], *inputs: Any) -> Any:
        _remember(ctx, inputs)
        ctx.result_dtype = inputs[-1]
        return below_autograd(_linear, modes, *inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        gradient = gradients[0].to(torch.promote_types(gradients[0].dtype, ctx.dtype))
        results: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if ctx.needs_input_grad[1]:
            results[1] = _transposed(gradient, *ctx.saved_tensors, *ctx.description)
        if ctx.needs_input_grad[-3]:
            results[-3] = gradient.sum_to_size(gradient.shape[-1])
        return tuple(results)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        weights = *ctx.saved_tensors, *ctx.description
        return _linear(tangents[1], *weights, tangents[-3], None, ctx.result_dtype)


class _TransposedDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, modes: tuple[bool, bool], *inputs: Any) -> Any:
        _remember(ctx, inputs)
        return below_autograd(_transposed, modes, *inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        result = _linear(gradients[0], *ctx.saved_tensors, *ctx.description, None, None, ctx.dtype)
        return None, result, *[None] * _WEIGHT_ARGUMENTS

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return _transposed(tangents[1], *ctx.saved_tensors, *ctx.description)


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
        apart = operator is _linear and inputs[-2] is not None and info.batch_size
        if mapped == [0] and not apart:
            return operator(inputs[0].movedim(axes[0], 0), *inputs[1:]), 0
        results, sample = [], list(inputs)
        for number in range(info.batch_size):
            for index in mapped:
                sample[index] = inputs[index].select(axes[index], number)
            results.append(operator(*sample))
        return torch.stack(results), 0

    return rule


register("quantized_linear", _linear_kernel, _linear_fake, _LinearDerivative, _batched(_linear))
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
