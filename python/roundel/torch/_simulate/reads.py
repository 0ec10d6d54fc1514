"""Rounding a lowered weight where a module above its own reads it."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from roundel._bridge import private
from roundel._bridge.tensors import TransparentMode

Rounders: TypeAlias = list[tuple[Tensor, Callable[[Tensor], Tensor]]]

# A parameter can be written to through these, and through the views if no gradient is recorded.
_DETACHES = frozenset({"data", "detach"})
_VIEWS = frozenset(
    (
        *("H", "T", "__getitem__", "diagonal", "flatten", "mH", "mT", "narrow", "permute"),
        *("reshape", "select", "t", "transpose", "view"),
    )
)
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
    if is_dynamo_compiling() or torch.overrides.has_torch_function_unary(weight):
        alias: Tensor = torch.ops.aten.alias.default(weight)
        return alias
    return weight


class RoundedReads(TransparentMode):
    """While it is entered, each operation on one of the weights gets that weight rounded.

    It belongs to its thread and changes no module, and compilers trace it.
    """

    def __init__(self, rounders: Rounders, kind: type[Tensor] = Tensor) -> None:
        super().__init__()
        self.rounders = {id(weight): each for weight, each in rounders}
        self.kind = kind  # Nothing else can be one of the weights.
        self.views: list[Tensor] = []  # They are held so that their ids stay theirs.
        self.region: object = None  # That of the innermost forward, if it records gradients.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not ((self._holds(args) or self._holds(list(kwargs.values()))) and _reads(func)):
            return func(*args, **kwargs)
        if not is_dynamo_compiling():
            name = _name(func)
            if name in _DETACHES or (name in _VIEWS and not torch.is_grad_enabled()):
                return self._view(func, args, kwargs)
            if self.region is not None and self.region != _region():
                raise RuntimeError(
                    "a lowered weight is read inside a checkpointed function or an autograd "
                    "Function, whose backward pass would not round it: call its layer there, or "
                    "make the code that reads it the forward of a module above that layer"
                )
        elif _name(func) == "data":
            return func(*args, **kwargs)
        rounded = {k: v if k == "out" else self._rounded(v) for k, v in kwargs.items()}
        return func(*self._rounded(args), **rounded)

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        """A view of the parameter itself, which may be written to, and is rounded if it is read."""
        view = func(*args, **kwargs)
        if view is not args[0]:
            self.views.append(view)
            self.rounders[id(view)] = lambda _: func(*self._rounded(args), **kwargs)
        return view

    def _visit(self) -> None:
        with self:
            pass

    def _holds(self, values: Any) -> bool:
        for value in values:
            if isinstance(value, self.kind):
                if id(value) in self.rounders:
                    return True
            elif type(value) in (list, tuple) and self._holds(value):
                return True
        return False

    def _rounded(self, value: Any) -> Any:
        if isinstance(value, self.kind) and id(value) in self.rounders:
            return self.rounders[id(value)](value)
        if type(value) in (list, tuple):
            return type(value)([self._rounded(each) for each in value])
        return value


@private.constant_result
def _name(func: Any) -> str:
    name: str = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", "") if name == "__get__" else name


@private.constant_result
def _reads(func: Any) -> bool:
    name = _name(func)
    if getattr(func, "__name__", "") == "__get__":
        return name in _VIEWS | _DETACHES
    is_write = name.endswith("_") and not name.endswith("__")
    return not (is_write or name in _NOT_READS or func is torch.ops.aten.alias.default)


def _region() -> object:
    """Differs inside torch.utils.checkpoint, of either kind."""
    hooks = private.saved_tensors_hooks(True)
    is_checkpoint = hooks is not None and "checkpoint" in getattr(hooks[0], "__module__", "")
    return private.is_forward_grad_enabled(), hooks[0] if is_checkpoint else None


def _entered() -> RoundedReads | None:
    top = private.function_mode()
    return top if isinstance(top, RoundedReads) else None


def run_watched(rounders: Rounders, run: Callable[..., Any], *arguments: Any) -> Any:
    """Call `run` with reads of these weights rounded. Nested calls share the outermost mode."""
    if is_dynamo_compiling():
        # torch 2.10 cannot trace the id of a tensor that the graph has computed.
        are_parameters = all(isinstance(weight, nn.Parameter) for weight, _ in rounders)
        reads = RoundedReads(rounders, nn.Parameter if are_parameters else Tensor)
        # In a checkpoint, Dynamo takes the first change to the stack of modes for a side effect.
        private.allow_side_effects(reads._visit)
        with reads:
            return run(*arguments)
    outer = _entered()
    reads = outer or RoundedReads([])
    reads.rounders |= {id(weight): each for weight, each in rounders}
    before, reads.region = reads.region, _region() if torch.is_grad_enabled() else None
    try:
        with contextlib.nullcontext() if outer else reads:
            return run(*arguments)
    finally:
        reads.region = before
        if outer is None:
            reads.rounders.clear()  # Those of views refer back to the mode.


def run_unwatched(run: Callable[..., Any], *arguments: Any) -> Any:
    """Call a stock layer, which reads no other's weights, without the mode's cost."""
    if is_dynamo_compiling() or _entered() is None:
        return run(*arguments)
    with private.pop_function_mode():
        return run(*arguments)
