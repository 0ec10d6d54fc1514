"""Whether the running backward pass carries GradScaler's scale.

The scaler looks only for infinities in the parameters' gradients, and tells no one what it scales.
So once something needs to know, `GradScaler.scale` is wrapped to put a hook on its result.
"""

import functools
import math
import weakref
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from roundel._bridge import private
from roundel._scheme import Scheme


class _Pass:
    """Only autograd holds it, so it also ends with a backward pass that raises."""

    def __init__(self, scale: Tensor) -> None:
        self.scale = scale
        _running.add(self)

    def end(self) -> None:
        _running.discard(self)


_running: weakref.WeakSet[_Pass] = weakref.WeakSet()


@functools.cache
def follow_scalers() -> None:
    """Have `current_scale` answer from now on."""
    _follow(GradScaler)
    # FSDP's scaler has a `scale` of its own, and may not have been imported yet.
    GradScaler.__init_subclass__ = classmethod(_follow)  # type: ignore[assignment, method-assign]


def _follow(kind: type[GradScaler]) -> None:
    for subclass in kind.__subclasses__():
        _follow(subclass)
    if (original := vars(kind).get("scale")) is None:
        return

    @functools.wraps(original)
    def scale(self: GradScaler, outputs: Any) -> Any:
        scaled = original(self, outputs)
        if self.is_enabled():
            _mark(self, scaled)
        return scaled

    kind.scale = scale  # type: ignore[method-assign]


@private.disable_dynamo
def _mark(scaler: GradScaler, scaled: Any) -> None:
    if scaler._scale is None:
        return
    scale = scaler._scale.clone()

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


def depends_on_scale(scheme: Scheme) -> bool:
    """Whether a lower loss scale would clip less. Under a computed scale it would not."""
    return scheme.scale_format is None


def must_show_overflow(scheme: Scheme) -> bool:
    return current_scale() is not None and depends_on_scale(scheme)


def show_overflow(rounded: Tensor, clipped: Tensor) -> Tensor:
    return rounded.masked_fill_(clipped, math.inf)
