"""The registered operators, and what other operators of the library share with them."""

import functools
import operator
from collections.abc import Callable
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from roundel import _core
from roundel._bridge import cuda, private
from roundel._bridge.tensors import SEED_LIMIT, check_floats, check_seed, to_host
from roundel._scheme import Scheme, resolve
from roundel.torch import _loss_scale
from roundel.torch._operators.onnx.exporters import make_exportable

# A Quantizer draws one seed, and gives each direction a stream of it.
FORWARD_STREAM, BACKWARD_STREAM = 0, 1

LIBRARY = torch.library.Library("roundel", "DEF")  # type: ignore[no-untyped-call]
_define: Callable[..., str] = LIBRARY.define
_implement: Callable[..., None] = LIBRARY.impl

# Saved programs hold these schemas. A scheme is its expansion; seed, stream and offset are unsigned
# numbers in two's complement. Randomness enters only by the seed, so the operators are pure.
_define(
    "round(Tensor x, str scheme, Tensor? seed=None, SymInt stream=0, SymInt offset=0) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
_define(
    "quantizer(Tensor x, str? forward, str? backward, Tensor? seed, bool zero_clipped_gradient)"
    " -> (Tensor, Tensor)",
    tags=torch.Tag.pt2_compliant_tag,
)
round_operator: Callable[..., Tensor] = torch.ops.roundel.round.default
quantizer_operator: Callable[..., tuple[Tensor, Tensor]] = torch.ops.roundel.quantizer.default


@private.constant_result
def _describe_text(text: str, rounding: str | None) -> tuple[str, bool]:
    scheme = resolve(text, rounding)
    return scheme.expansion, scheme._stochastic


def describe(scheme: str | Scheme, rounding: str | None = None) -> tuple[str, bool]:
    """A scheme's text for an operator, and whether it needs a seed. Dynamo can trace this."""
    return _describe_text(scheme.expansion if isinstance(scheme, Scheme) else scheme, rounding)


def signed_key(value: SupportsIndex, name: str) -> int:
    """A seed, stream or offset as an operator takes it."""
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt | SupportsIndex):
        raise TypeError(f"{name} must be an integer, not {value!r:.60}")
    key: Any = value if isinstance(value, int | torch.SymInt) else operator.index(value)
    if not 0 <= key < 2**64:
        raise ValueError(f"{name} must be in 0..{2**64 - 1}, not {key}")
    signed: int = key if key < 2**63 else key - 2**64
    return signed


def seed_tensor(seed: SupportsIndex | None = None, x: Tensor | None = None) -> Tensor:
    """`seed` as an operator takes it. None draws one, on the GPU of `x`, as tracers can record."""
    if seed is None and torch.onnx.is_in_onnx_export() and private.is_tracing():
        seed = 0  # The exporter would fail on the draw before it reached the operator's refusal.
    if seed is None:
        device = x.device if x is not None and cuda.is_gpu(x.device) else "cpu"
        return torch.randint(SEED_LIMIT, (), dtype=torch.int64, device=device)
    if isinstance(seed, Tensor):
        return seed
    return torch.full((), signed_key(seed, "seed"), dtype=torch.int64, device="cpu")


def read_seed(seed: Tensor | None, scheme: Scheme) -> int:
    """Inside a kernel, the number that a seed tensor holds."""
    if seed is None:
        if scheme._stochastic:
            raise ValueError(f"{scheme} is stochastic, so the operator needs a seed")
        return 0
    check_seed(seed)
    return int(seed.item()) % 2**64


def new_mask(x: Tensor) -> Tensor:
    """An unwritten clip mask for `x`."""
    return torch.empty(x.shape, dtype=torch.bool, device=x.device)


def round_anywhere(
    x: Tensor, scheme: Scheme, seed: cuda.Seed, stream: int, offset: int, masked: bool
) -> tuple[Tensor, Tensor]:
    """The rounded values of a real tensor on any device, and the clip mask or an empty tensor."""
    check_floats(x, "x")
    if cuda.takes(x, scheme):
        clipped = new_mask(x) if masked else None
        key = read_seed(None, scheme) if seed is None else seed
        out = cuda.round_into(x, torch.empty_like(x), scheme, key, stream, offset, clipped)
        return out, _no_mask(x) if clipped is None else clipped
    if seed is None or isinstance(seed, Tensor):
        seed = read_seed(seed, scheme)
    host = to_host(x)
    clipped = new_mask(host) if masked else None
    out = torch.empty_like(host)
    _core.round(scheme._handle, host, out, None, seed, stream, offset, clipped, True)
    if host is not x:
        out = torch.empty_like(x).copy_(out)
    return out, _no_mask(x) if clipped is None else clipped.to(x.device)


def _no_mask(x: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.bool, device=x.device)


def _round_kernel(
    x: Tensor, text: str, seed: Tensor | None = None, stream: int = 0, offset: int = 0
) -> Tensor:
    scheme = resolve(text, None)
    # In a compiled backward pass, this call is all that is left of a Quantizer.
    shows = stream == BACKWARD_STREAM and _loss_scale.must_show_overflow(scheme)
    rounded, clipped = round_anywhere(x, scheme, seed, stream % 2**64, offset % 2**64, shows)
    return _loss_scale.show_overflow(rounded, clipped) if shows else rounded


def _quantizer_kernel(
    x: Tensor, forward: str | None, backward: str | None, seed: Tensor | None, masked: bool
) -> tuple[Tensor, Tensor]:
    if forward is None:
        return x.clone(), new_mask(x).zero_() if masked else _no_mask(x)
    return round_anywhere(x, resolve(forward, None), seed, FORWARD_STREAM, 0, masked)


def _round_fake(x: Tensor, *_: object) -> Tensor:
    check_floats(x, "x")
    return torch.empty_like(x)


def _quantizer_fake(
    x: Tensor, forward: str | None, backward: str | None, seed: Tensor | None, masked: bool
) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), new_mask(x) if masked else _no_mask(x)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` for one level of autograd, without the wrapper that serves torch.func."""
    base: Any = super(torch.autograd.Function, function)
    apply: Callable[..., Any] = base.apply
    return apply


def below_autograd(operation: Callable[..., Any], modes: tuple[bool, bool], *inputs: Any) -> Any:
    """Run an operator from a derivative's forward, with the modes that torch.func needs back on."""
    with (
        torch.set_grad_enabled(modes[0]),
        private.set_forward_grad_enabled(modes[1]),
        private.BelowAutograd(),
    ):
        return operation(*inputs)


class _RoundDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, modes: tuple[bool, bool], *inputs: Any) -> Any:
        return below_autograd(round_operator, modes, *inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, gradients[0], *[None] * (len(ctx.needs_input_grad) - 2)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return tangents[1].clone()


class _QuantizerDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, modes: tuple[bool, bool], *inputs: Any) -> Any:
        _, _, ctx.backward_text, seed, masked = inputs
        rounded, clipped = below_autograd(quantizer_operator, modes, *inputs)
        ctx.mark_non_differentiable(clipped)
        ctx.save_for_backward(seed, clipped if masked else None)
        ctx.save_for_forward(seed, clipped if masked else None)
        return rounded, clipped

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        gradient = gradients[0]
        seed, clipped = ctx.saved_tensors
        if ctx.backward_text is not None:
            gradient = round_operator(gradient, ctx.backward_text, seed, BACKWARD_STREAM)
        if clipped is not None:
            gradient = torch.where(clipped, 0.0, gradient)
        return None, gradient, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor, None]:
        _, clipped = ctx.saved_tensors
        tangent = tangents[1]
        return tangent.clone() if clipped is None else torch.where(clipped, 0.0, tangent), None


def _register_derivative(name: str, derivative: Any, shortcut: Any) -> None:
    """Like torch.library.register_autograd, which drops tangents and fails under torch.func."""
    apply = bare_apply(derivative)
    one_level = functools.cache(lambda: private.single_level(derivative))

    def kernel(*inputs: Any) -> Any:
        if shortcut is not None and (result := shortcut(*inputs)) is not None:
            return result
        modes = torch.is_grad_enabled(), private.is_forward_grad_enabled()
        if not private.functorch_is_active():
            return apply(modes, *inputs)
        with private.allow_single_level():
            return one_level().apply(modes, *inputs)

    _implement(name, kernel, "Autograd")


def _samples(tensor: Tensor | None, axis: int | None, count: int) -> Any:
    return [tensor] * count if tensor is None or axis is None else tensor.unbind(axis)


def _is_pointwise(text: str | None) -> bool:
    """Whether each result depends on its own value alone, and not on a group or an index."""
    if text is None:
        return True
    scheme = resolve(text, None)
    return scheme.scale_format is None and not scheme._stochastic


def _batch_first(x: Tensor, axis: int | None, count: int) -> Tensor:
    return x.expand(count, *x.shape) if axis is None else x.movedim(axis, 0)


def _round_batched(
    info: Any, axes: Any, x: Tensor, text: str, seed: Tensor | None = None, *keys: int
) -> tuple[Tensor, int]:
    count = info.batch_size
    x = _batch_first(x, axes[0], count)
    if count == 0:
        return x.clone(), 0
    if _is_pointwise(text):
        return round_operator(x, text), 0
    pairs = zip(x.unbind(), _samples(seed, None if seed is None else axes[2], count), strict=True)
    return torch.stack([round_operator(sample, text, key, *keys) for sample, key in pairs]), 0


def _quantizer_batched(
    info: Any, axes: Any, x: Tensor, forward: Any, backward: Any, seed: Tensor | None, masked: bool
) -> tuple[tuple[Tensor, Tensor], tuple[int, int | None]]:
    count = info.batch_size
    x = _batch_first(x, axes[0], count)
    if count == 0:
        forward = backward = None
    if _is_pointwise(forward) and _is_pointwise(backward):
        return quantizer_operator(x, forward, backward, None, masked), (0, 0 if masked else None)
    pairs = zip(x.unbind(), _samples(seed, axes[3], count), strict=True)
    results = [quantizer_operator(sample, forward, backward, key, masked) for sample, key in pairs]
    rounded, clipped = map(torch.stack, zip(*results, strict=True))
    return (rounded, clipped), (0, 0)


def register(
    name: str, kernel: Any, fake: Any, derivative: Any, batched: Any = None, shortcut: Any = None
) -> None:
    """Give a defined operator all that the dispatcher, the tracers and the exporters ask for.

    `shortcut` gives the result if nothing need record the call, and otherwise None. Compiled graphs
    call operators, and would pay for an autograd node and a second dispatch even under no_grad.
    """
    _implement(name, kernel, "CompositeExplicitAutograd")
    if derivative is not None:
        _register_derivative(name, derivative, shortcut)
    torch.library.register_fake(f"roundel::{name}", make_exportable(name, fake), lib=LIBRARY)
    if batched is not None:
        torch.library.register_vmap(f"roundel::{name}", batched, lib=LIBRARY)


register("round", _round_kernel, _round_fake, _RoundDerivative, _round_batched)
register("quantizer", _quantizer_kernel, _quantizer_fake, _QuantizerDerivative, _quantizer_batched)
