"""Decoder layers that run in C when nothing needs to see their parts.

Between its matmuls, a layer of transformers makes some 60 calls to torch, each from caches that the
weights have just flushed. For a small model that is most of the time of a token. For the same
reason, where nothing sees what passes between layers either, the first one runs them all.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from roundel._bridge import private
from roundel.transformers import _families, _running

_STACK = "roundel_stack"


def fuse(root: nn.Module) -> None:
    """Give each layer of a known family a subclass. It keeps its identity and its name."""
    for module in root.modules():
        kind: Any = type(module)
        if _families.is_known(kind, "DecoderLayer"):
            module.__class__ = _fused_class(kind)
            _running.enroll(module)
        elif _families.is_known(kind, "Model") and not private.pre_hook_keys(module, _offer_stack):
            module.register_forward_pre_hook(_offer_stack, with_kwargs=True)


def unfuse(root: nn.Module) -> None:
    """Undo `fuse`."""
    for module in root.modules():
        for key in private.pre_hook_keys(module, _offer_stack):
            private.remove_forward_pre_hook(module, key)
        if isinstance(module, _Fused):
            module.__class__ = module._family.layer
            del module._handle


@functools.cache
def _fused_class(stock: Any) -> Any:
    members = {"__module__": __name__, "_family": _families.describe(stock)}
    return type(stock.__name__, (_Fused, stock), members)


def _rebuild_fused_layer(stock: Any) -> Any:
    return object.__new__(_fused_class(stock))


def _offer_stack(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The model hands its keyword arguments to each layer in turn."""
    if torch.is_grad_enabled() or getattr(model, "has_sliding_layers", False):
        return None
    layers = list(model.layers)[: model.config.num_hidden_layers]
    if not layers or private.intercepts_forward(layers) or "forward" in model.__dict__:
        return None
    for layer in layers:
        if (
            type(layer).forward is not _Fused.forward
            or type(model).forward is not layer._family.model_forward
        ):
            return None
    return args, {**kwargs, _STACK: {"layers": layers}}


class _Fused(nn.Module):
    _family: _families.Family
    _handle: Tensor

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.__getstate__()  # type: ignore[no-untyped-call]
        del state["_handle"]
        return _rebuild_fused_layer, (self._family.layer,), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _running.enroll(self)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        stack = kwargs.pop(_STACK, {})
        # A flag would outlive this call, in arguments that a hook keeps and passes in again.
        if "result" in stack and stack["result"] is hidden_states:
            return hidden_states
        out = None
        # transformers adds the hooks that collect hidden states after the stack is offered.
        if (layers := stack.pop("layers", None)) and not private.intercepts_forward(layers):
            out = _running.run(layers, hidden_states, args, kwargs)
            if out is not None:
                stack["result"] = out
        if out is None:
            out = _running.run([self], hidden_states, args, kwargs)
        if out is None:
            out = self._family.layer.forward(self, hidden_states, *args, **kwargs)
        return out
