"""Moving and casting a module that has packed weights."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from roundel._bridge import private
from roundel._bridge.tensors import check_floats
from roundel.torch._inference.tensor import QuantizedTensor


class OwnMethod:
    """A method for one module's `__dict__`. It follows a copy, and keeps no module alive."""

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self.function, self.module = function, weakref.ref(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.module(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return OwnMethod, (self.function, self.module())


def apply(module: Any, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
    """`Module._apply`, whose swap of a tensor subclass fails while any graph refers to it."""
    own = module._parameters
    weights = {key: weight for key, weight in own.items() if isinstance(weight, QuantizedTensor)}
    with torch.no_grad():
        moved = {key: fn(weight) for key, weight in weights.items()}
    for each in moved.values():
        check_floats(each, "a quantized weight")
    own.update(dict.fromkeys(weights))
    try:
        type(module)._apply(module, fn, recurse)
        for key, weight in weights.items():
            if not private.can_share_data(weight, moved[key]):
                weights[key] = nn.Parameter(moved[key], weight.requires_grad)  # type: ignore[assignment]
            elif moved[key] is not weight:
                weight.data = moved[key]
    finally:
        own.update(weights)
    if isinstance(module, nn.RNNBase):
        private.refresh_flat_weights(module)
    return module
