"""Rounding a lowered weight where a module above its own reads it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from roundel._tensors import TransparentMode
from roundel.torch._ops import constant_result

_TRANSPOSES = frozenset({"T", "mT", "H", "mH"})
# These describe a tensor, or need the parameter itself.
_NOT_READS = frozenset(
    (
        *("__deepcopy__", "__hash__", "__len__", "__reduce_ex__", "__repr__", "__set__"),
        *("__iadd__", "__imul__", "__isub__", "__itruediv__", "__setitem__", "backward", "grad"),
        *("data_ptr", "dim", "element_size", "is_contiguous", "is_floating_point", "numel"),
        *("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros", "register_hook"),
        *("retain_grad", "size", "stride", "type_as", "untyped_storage"),
    )
)


def unwatched(weight: Tensor) -> Tensor:
    """The same values and gradient, in a tensor that no `RoundedReads` knows."""
    if torch.compiler.is_dynamo_compiling() or torch.overrides.has_torch_function_unary(weight):
        alias: Tensor = torch.ops.aten.alias.default(weight)
        return alias
    return weight


class RoundedReads(TransparentMode):
    """While it is entered, each operation on one of the weights gets that weight rounded.

    It belongs to its thread and changes no module, and compilers trace it.
    """

    def __init__(self, rounders: dict[int, Callable[[Tensor], Tensor]]) -> None:
        super().__init__()
        self.rounders = rounders  # By the weight's id.

    def allow_in_checkpoint(self) -> None:
        """Dynamo takes the first change to the stack of modes for a side effect. It is undone."""
        torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(self._visit)

    def _visit(self) -> None:
        with self:
            pass

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (self._holds(args) or self._holds(list(kwargs.values()))) and _reads(func):
            args = self._rounded(args)
            kwargs = {name: self._rounded(value) for name, value in kwargs.items()}
        return func(*args, **kwargs)

    def _holds(self, values: Any) -> bool:
        for value in values:
            if isinstance(value, Tensor):
                if id(value) in self.rounders:
                    return True
            elif type(value) in (list, tuple) and self._holds(value):
                return True
        return False

    def _rounded(self, value: Any) -> Any:
        if isinstance(value, Tensor) and id(value) in self.rounders:
            return self.rounders[id(value)](value)
        if type(value) in (list, tuple):
            return type(value)([self._rounded(each) for each in value])
        return value


@constant_result
def _reads(func: Any) -> bool:
    if func is torch.ops.aten.alias.default:
        return False
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return getattr(func.__self__, "__name__", "") in _TRANSPOSES
    return name not in _NOT_READS and (name.endswith("__") or not name.endswith("_"))
