"""The one place that patches torch: `GradScaler.scale` and `step`, once something needs them.

GradScaler has no hooks, and keeps to itself what rounded gradients depend on:

- Whether a backward pass is scaled, and by how much. To autograd, the scale is a multiplication
  like any other, and the scaler looks only for infinities in the parameters' gradients.
- Which scaler is stepping. An optimizer gets copies of the scale and of the overflow flag, and no
  scale after `unscale_`, so it cannot report an overflow that rounding made. Asking for the scaler
  as an argument of `step` is deprecated, and warns.

Neither wrapper changes what its method does.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from roundel._bridge import private


class _Pass:
    """Only autograd holds it, so it also ends with a backward pass that raises."""

    def __init__(self, scale: Tensor) -> None:
        self.scale = scale
        _running.add(self)

    def end(self) -> None:
        _running.discard(self)


_running: weakref.WeakSet[_Pass] = weakref.WeakSet()


class WantsScaler:
    """An optimizer whose `_scaler` is the GradScaler that is stepping it, if any is."""

    _scaler: GradScaler | None = None


@functools.cache
def install() -> None:
    """Have `current_scale` and `WantsScaler` answer from now on."""
    for name, argument in ("scale", "outputs"), ("step", "optimizer"):
        method = vars(GradScaler).get(name)
        if method is None or [*inspect.signature(method).parameters][1:2] != [argument]:
            raise RuntimeError(
                f"torch {torch.__version__} has changed GradScaler.{name}, which Roundel follows "
                "to report overflows: upgrade Roundel, or install an older torch (2.10 or later)"
            )
    _patch(GradScaler)
    # FSDP's scaler has a `scale` of its own, and may not have been imported yet.
    GradScaler.__init_subclass__ = classmethod(_patch)  # type: ignore[assignment, method-assign]


def _patch(kind: type[GradScaler]) -> None:
    for subclass in kind.__subclasses__():
        _patch(subclass)
    for name, wrap in ("scale", _wrap_scale), ("step", _wrap_step):
        if (original := vars(kind).get(name)) is not None:
            setattr(kind, name, functools.wraps(original)(wrap(original)))


def _wrap_scale(original: Callable[..., Any]) -> Callable[..., Any]:
    def scale(self: GradScaler, outputs: Any) -> Any:
        scaled = original(self, outputs)
        if self.is_enabled():
            _mark(self, scaled)
        return scaled

    return scale


def _wrap_step(original: Callable[..., Any]) -> Callable[..., Any]:
    def step(self: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(optimizer, WantsScaler) or optimizer._scaler is self:
            return original(self, optimizer, *args, **kwargs)
        optimizer._scaler = self
        try:
            return original(self, optimizer, *args, **kwargs)
        finally:
            optimizer._scaler = None

    return step


@private.disable_dynamo
def _mark(scaler: GradScaler, scaled: Any) -> None:
    if (latest := private.loss_scale(scaler)) is None:
        return
    scale = latest.clone()

    def begin(_: Tensor) -> None:
        private.queue_callback(_Pass(scale).end)

    for each in private.tree_leaves(scaled):
        if isinstance(each, Tensor) and each.requires_grad:
            each.register_hook(begin)  # type: ignore[no-untyped-call]


def current_scale() -> Tensor | None:
    """The scale of the backward pass that this is called in, if GradScaler gave it one."""
    if not _running or private.graph_task_id() == -1:
        return None
    return next((each.scale for each in _running), None)
