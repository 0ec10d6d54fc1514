"""A module that rounds values on the way forward and gradients on the way back."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from roundel._bridge import private
from roundel._bridge.tensors import check_floats, is_eager, refuse_script
from roundel._scheme import Scheme
from roundel.torch import _grad_scaler_patch, _loss_scale
from roundel.torch._operators.registry import (
    BACKWARD_STREAM,
    FORWARD_STREAM,
    bare_apply,
    quantizer_operator,
    seed_tensor,
)
from roundel.torch._operators.rounding import (
    Observer,
    draw_eager_seed,
    round_by_operator,
    round_directly,
    round_tensor,
    round_with_mask,
)

Hook: TypeAlias = Callable[[Tensor], Tensor]


class Quantizer(torch.nn.Module):
    """Round the input to one scheme, and its gradient to another.

    It has no parameters or buffers, and acts in training and evaluation alike. The output is always
    a new tensor. The gradient goes through the hooks, is rounded, and is then zeroed where the
    input was clipped, if that was asked for.

    If either scheme is stochastic, each call takes one seed from torch's generator. The values use
    its stream 0 and the gradient its stream 1. Under GradScaler, a gradient that overflows a scheme
    with no computed scale becomes infinite, so that the scaler backs off.

    The arguments become the attributes `forward_scheme`, `backward_scheme`,
    `zero_clipped_gradient` and `backward_hooks`. Changing one affects later calls only.

    Args:
        forward: The scheme for the values, or None to leave them as they are.
        backward: The scheme for the gradient, or None to pass it straight through.
        zero_clipped_gradient: Give no gradient to a value that overflowed the forward scheme. One
            that only rounds down to the largest value keeps its gradient.
        backward_hooks: Functions from gradient to gradient, applied in order. The module can be
            pickled if they can.
    """

    __module__ = "roundel.torch"  # Pickles name the public path.
    __prepare_scriptable__ = staticmethod(refuse_script)

    forward_scheme: Scheme | None
    backward_scheme: Scheme | None
    _observers: dict[str, Observer] | None = None

    def __init__(
        self,
        forward: str | Scheme | None = None,
        backward: str | Scheme | None = None,
        *,
        zero_clipped_gradient: bool = False,
        backward_hooks: Iterable[Hook] = (),
    ) -> None:
        super().__init__()
        self.forward_scheme = forward  # type: ignore[assignment]
        self.backward_scheme = backward  # type: ignore[assignment]
        self.zero_clipped_gradient = bool(zero_clipped_gradient)
        if not isinstance(backward_hooks, Iterable):
            raise TypeError(f"backward_hooks must be a list, not {backward_hooks!r:.60}")
        self.backward_hooks = list(backward_hooks)
        for hook in self.backward_hooks:
            if not callable(hook):
                raise TypeError(f"a backward hook must be callable, not {hook!r:.60}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("forward_scheme", "backward_scheme") and value is not None:
            value = Scheme(value)
            if name == "backward_scheme" and _loss_scale.depends_on_scale(value):
                _grad_scaler_patch.install()
        super().__setattr__(name, value)

    def forward(self, x: Tensor) -> Tensor:
        """Round `x`, a float tensor on any device."""
        if is_eager(x):
            if x.requires_grad and is_grad_enabled():
                return _record(x, self)
            return _Direct.forward(None, x, self)
        if self._observers is not None and is_dynamo_compiling() and not private.is_exporting():
            return _call_outside_graph(self, x)
        return self._call_operator(x)

    def _call_operator(self, x: Tensor) -> Tensor:
        schemes = self.forward_scheme, self.backward_scheme
        if schemes[0] is not None or not isinstance(x, Tensor):
            check_floats(x, "x")
        if torch.onnx.is_in_onnx_export():  # The graph has no backward pass, and needs no seed.
            forward = self.forward_scheme
            return x.clone() if forward is None else round_by_operator(x, forward, None, None, 0, 0)
        texts = [None if scheme is None else scheme.expansion for scheme in schemes]
        stochastic = any(scheme is not None and scheme._stochastic for scheme in schemes)
        seed = seed_tensor(None, x) if stochastic else None
        rounded = quantizer_operator(x, *texts, seed, self.zero_clipped_gradient)[0]
        if not self.backward_hooks or not is_grad_enabled():
            return rounded
        if private.is_exporting() or (not is_dynamo_compiling() and private.is_tracing()):
            raise RuntimeError(
                "an exported or traced program cannot hold a Quantizer's backward hooks: remove "
                "them, or capture it under torch.no_grad() if the gradient does not matter"
            )
        function: Any = _Hooks if is_dynamo_compiling() else _HooksWithTangent
        hooked: Tensor = function.apply(rounded, tuple(self.backward_hooks))
        return hooked

    def _sides(self) -> dict[str, Scheme]:
        """The directions that round, each with its scheme."""
        schemes = {"forward": self.forward_scheme, "backward": self.backward_scheme}
        return {side: scheme for side, scheme in schemes.items() if scheme is not None}

    def extra_repr(self) -> str:
        """The arguments that differ from their defaults."""
        parts = [f"{side}={str(scheme)!r}" for side, scheme in self._sides().items()]
        if self.zero_clipped_gradient:
            parts.append("zero_clipped_gradient=True")
        if self.backward_hooks:
            parts.append(f"backward_hooks={self.backward_hooks!r}")
        return ", ".join(parts)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        state.pop("_observers", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.backward_scheme = self.backward_scheme  # This process too must follow GradScaler.


@private.disable_dynamo
def _call_outside_graph(quantizer: Quantizer, x: Tensor) -> Tensor:
    """Observers need real values, so an observed quantizer breaks a compiled graph."""
    return Quantizer.forward(quantizer, x)


def _run_hooks(hooks: Iterable[Hook], gradient: Tensor) -> Tensor:
    for hook in hooks:
        gradient = hook(gradient)
        if not isinstance(gradient, Tensor):
            raise TypeError(f"the hook {hook!r:.60} must return a tensor, not {gradient!r:.60}")
    return gradient


class _Direct(torch.autograd.Function):
    """An eager call. Its gradient follows the settings that the quantizer had at the time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, quantizer: Quantizer) -> Tensor:
        """`ctx` is None if no gradient is being recorded."""
        forward, backward = quantizer.forward_scheme, quantizer.backward_scheme
        observers = quantizer._observers
        stochastic = (forward is not None and forward._stochastic) or (
            backward is not None and backward._stochastic
        )
        seed = draw_eager_seed(x) if stochastic else 0
        masked = False
        if ctx is not None:
            masked = quantizer.zero_clipped_gradient and forward is not None
            ctx.settings = tuple(quantizer.backward_hooks), backward, seed, masked, observers
        if forward is None:
            return x.clone()
        observer = None if observers is None else observers.get("forward")
        if not masked and observer is None:
            return round_directly(x, forward, seed, FORWARD_STREAM, 0)
        rounded, clipped = round_with_mask(x, forward, seed, FORWARD_STREAM, observer)
        if masked:
            ctx.save_for_backward(clipped)
        return rounded

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        hooks, scheme, seed, masked, observers = ctx.settings
        gradient = _run_hooks(hooks, gradients[0]) if hooks else gradients[0]
        if scheme is not None:
            observer = None if observers is None else observers.get("backward")
            shows, overflowed = _loss_scale.must_show_overflow(scheme), None
            wanted = shows or observer is not None
            if wanted and is_eager(gradient) and private.has_storage(gradient):
                overflowed = round_with_mask(gradient, scheme, seed, BACKWARD_STREAM, observer)[1]
            gradient = round_tensor(gradient, scheme, None, seed, BACKWARD_STREAM, 0, None)
            if shows and overflowed is not None:
                gradient = _loss_scale.show_overflow(gradient, overflowed)
        if masked:
            gradient = torch.where(ctx.saved_tensors[0], 0.0, gradient)
        return gradient, None


_record: Callable[..., Tensor] = bare_apply(_Direct)


class _Hooks(torch.autograd.Function):
    """A copy whose gradient goes through hooks, which an operator cannot take as arguments."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, hooks: tuple[Hook, ...]) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.hooks = inputs[1]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _run_hooks(ctx.hooks, gradients[0]), None


class _HooksWithTangent(_Hooks):
    """Apart from its base because Dynamo refuses a Function that has a forward derivative."""

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return tangents[0].clone()
