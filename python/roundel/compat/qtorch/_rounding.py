"""Roundel's Quantizer, driven by QPyTorch's formats."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor

import roundel.torch
from roundel import Scheme
from roundel._bridge import private
from roundel._bridge.tensors import is_eager
from roundel.compat.qtorch._checks import ArgumentError, check_rounding
from roundel.compat.qtorch._formats import Format, contiguous, format_of
from roundel.compat.qtorch.number import FixedPoint, Number
from roundel.torch._operators.rounding import Observer

_PARAMETERS = ("wl", "fl", "clamp", "symmetric", "exp", "man", "dim")


class _Side:
    """One direction's arguments. Scripts change precision by assigning to a number's attributes."""

    def __init__(self, name: str, number: Number | None, rounding: str) -> None:
        check_rounding(f"{name}_rounding", rounding)
        self.name, self.number, self.rounding = f"{name}_number", number, rounding
        self.read()

    def read(self) -> None:
        self.format = format_of(self.name, self.number, self.rounding)
        self.seen = self.parameters()

    def parameters(self) -> list[object]:
        # Not vars(), which Dynamo cannot read in torch 2.10.
        number = self.number
        return [] if number is None else [getattr(number, name, None) for name in _PARAMETERS]

    def changed(self) -> bool:
        return self.parameters() != self.seen

    def __deepcopy__(self, memo: object) -> Self:
        """A copy follows the same number."""
        copied = object.__new__(type(self))
        vars(copied).update(vars(self))
        return copied


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        return function(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


def _straight_through(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if x.requires_grad and torch.is_grad_enabled():
        return _StraightThrough.apply(x, function)  # type: ignore[no-untyped-call, no-any-return]
    return function(x)


@private.disable_dynamo
def _observed(format: Format, observer: Observer, x: Tensor) -> Tensor:
    shown = format.is_block and is_eager(x) and not x.is_meta
    return _straight_through(functools.partial(format.show_block, observer) if shown else format, x)


class Rounding(roundel.torch.Quantizer):
    """A format that is more than a scheme is applied ahead of the base, or as its last hook."""

    def __init__(
        self,
        forward_number: Number | None,
        backward_number: Number | None,
        forward_rounding: str,
        backward_rounding: str,
        clamping_grad_zero: bool = False,
        backward_hooks: Iterable[Callable[[Tensor], Tensor]] = (),
    ) -> None:
        super().__init__(zero_clipped_gradient=clamping_grad_zero, backward_hooks=backward_hooks)
        self._forward = _Side("forward", forward_number, forward_rounding)
        self._backward = _Side("backward", backward_number, backward_rounding)
        clamps = isinstance(forward_number, FixedPoint) and forward_number.clamp
        if clamping_grad_zero and not (clamps or forward_number is None):
            raise ArgumentError(
                f"forward_number is {forward_number}, but clamping_grad_zero needs a FixedPoint "
                "with clamp=True, or None"
            )
        self._hooks = self.backward_hooks
        self._configure()

    def _configure(self) -> None:
        forward, backward = self._forward.format, self._backward.format
        self.forward_scheme = forward.scheme if forward and forward.is_scheme else None
        self.backward_scheme = backward.scheme if backward and backward.is_scheme else None
        self.backward_hooks = list(self._hooks)
        if backward and not backward.is_scheme:
            self.backward_hooks.append(functools.partial(self._round_by, "backward", backward))

    def _sides(self) -> dict[str, Scheme]:
        formats = {"forward": self._forward.format, "backward": self._backward.format}
        return {side: each.scheme for side, each in formats.items() if each and not each.bounds}

    def _round_by(self, side: str, format: Format, x: Tensor) -> Tensor:
        if self._observers is None or side not in self._observers or private.is_exporting():
            return _straight_through(format, x)
        return _observed(format, self._observers[side], x)

    def quantize(self, x: Tensor) -> Tensor:
        """What `forward` calls. Another function can be assigned in its place."""
        if self._forward.changed() or self._backward.changed():
            self._forward.read()
            self._backward.read()
            self._configure()
        format = self._forward.format
        if format is None:
            return super().forward(x)
        x = contiguous(x)
        if format.is_scheme:
            return super().forward(x)
        if self.zero_clipped_gradient:
            # Not clamp's own gradient, which at a bound is 1 or 0.5 by the version of torch.
            rounded = roundel.round(x, format.scheme)
            clamped = format.clamp(rounded.detach())
            return super().forward(torch.where(clamped == rounded, rounded, clamped))
        return super().forward(self._round_by("forward", format, x))

    def forward(self, x: Tensor) -> Tensor:
        # A module assigned to `quantize` becomes a child, which the method would hide.
        return (self._modules.get("quantize") or self.quantize)(x)

    def extra_repr(self) -> str:
        return ""
