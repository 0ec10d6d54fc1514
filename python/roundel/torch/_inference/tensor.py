"""A quantized weight as a torch tensor.

Its sizes, strides and offset are those of a view of the dense matrix that its storage stands for.
So a transposed weight, a convolution's kernel and one expert of a stack need no code of their own,
and a write through any view reaches the weight.
"""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from roundel._bridge import private
from roundel._bridge.tensors import Decodable, is_float_dtype, torch_dtype
from roundel._fold import Fold
from roundel._plan.guard import quantize_weight
from roundel._quantized import Quantized
from roundel._scheme import Scheme
from roundel._storage import PARTS, Packed, buffer_shapes, check_stored_layout
from roundel.torch._inference import writes
from roundel.torch._inference.storage import (
    Storage,
    as_quantized,
    decode,
    flat_bytes,
    weights_of,
)

PICKLE_VERSION = 1

aten = torch.ops.aten
# Each may return NotImplemented, and then gets floats as any other operator does.
OPERATORS: dict[object, Callable[..., Any]] = {}

_BASE: Any = Tensor.__base__
_NO_ADDRESS = 1 << 62  # No processor maps an address with this bit.


def implements(*operators: object) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Put a function in the table."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        OPERATORS.update(dict.fromkeys(operators, function))
        return function

    return register


def _part(name: str) -> Any:
    return property(lambda self: getattr(self._storage.shown, name))


class QuantizedTensor(Decodable):
    """A frozen parameter that has the shape and dtype of floats, and holds packed bytes.

    Matmuls and look-ups read the bytes, any other read decodes them, and a write requantizes. A
    parameter becomes an ordinary one when it is asked for a gradient or given another shape.

    Args:
        weight: A `Quantized` matrix or a QuantizedTensor, whose storage this shares.
        requires_grad: Must be False.
    """

    __module__ = "roundel.torch"
    __torch_function__ = torch.nn.Parameter.__torch_function__  # Which is no override at all.

    _storage: Storage
    _is_matrix: bool  # Whether this is all of the stored matrix,
    _is_transpose: bool  # or all of its transpose.

    def __new__(cls, weight: "Quantized | QuantizedTensor", requires_grad: bool = False) -> Any:
        if requires_grad:
            raise ValueError("requires_grad is True, but a quantized weight is frozen")
        if isinstance(weight, QuantizedTensor):
            return _as_parameter(weight._like(weight._storage))
        return as_weight(weights_of(weight), torch_dtype(weight._dtype))

    def __init__(self, weight: "Quantized | QuantizedTensor", requires_grad: bool = False) -> None:
        pass

    def _like(self, storage: Storage, dtype: torch.dtype | None = None) -> "QuantizedTensor":
        return view_of(storage, dtype or self.dtype, self.shape, self.stride(), self._offset)

    @property
    def _offset(self) -> Any:
        return self.storage_offset()

    @property
    def scheme(self) -> Scheme:
        """That of the packed bytes."""
        return self._storage.held.scheme

    @property
    def activations(self) -> Scheme | None:
        """What the other operand of a matmul is quantized to, if anything."""
        return self._storage.activations

    @property
    def quantized(self) -> Quantized:
        """The stored matrix, with a row for each output. On the CPU it shares the bytes."""
        return as_quantized(self._storage.weights, self.dtype)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The packed bytes."""
        return sum(part.nbytes for part in self._storage.held.parts().values())

    def dequantize(self) -> Tensor:
        """The values, in an ordinary contiguous tensor."""
        floats: Tensor = aten.dequantize.self(self)
        return floats

    def _requantize(self, scheme: Scheme) -> None:
        values = decode(self._storage.held, self.dtype)
        self._storage.hold(weights_of(quantize_weight(values, scheme)))

    def _fold(self) -> Fold | None:
        """None unless this shows each value of the matrix once, as a weight does."""
        shape, strides = tuple(self.shape), self.stride()
        order = sorted(range(self.ndim), key=lambda axis: -strides[axis])
        tails = (tuple(sorted(order[count:])) for count in range(1, self.ndim))
        for summed in (tuple(range(1, self.ndim)), (0,), *tails):
            fold = Fold(shape, summed)
            pairs = zip(shape, strides, fold.strides, strict=True)
            is_same = all(size == 1 or own == theirs for size, own, theirs in pairs)
            if is_same and fold.matrix == self._storage.held.shape:
                return fold
        return None

    def _floats(self) -> Tensor:
        """Only the rows that this view reaches are decoded."""
        weights = self._storage.held
        if not self.numel():
            return weights.codes.new_empty(self.shape, dtype=self.dtype)
        width, strides = weights.shape[1], self.stride()
        reach = sum((size - 1) * stride for size, stride in zip(self.shape, strides, strict=True))
        start, stop = self._offset // width, (self._offset + reach) // width + 1
        rows = decode(weights, self.dtype, start, stop)
        return rows.as_strided(self.shape, strides, self._offset - start * width)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # In inference mode, operators such as linear and reshape come here whole.
        result = OPERATORS.get(func, func.decompose)(*args, **kwargs)
        if result is not NotImplemented:
            return result
        if private.schema(func).is_mutable:
            return _write(func, args, kwargs)
        if func.is_view and isinstance(args[0], cls) and func is not aten.view.dtype:
            return _view(func, args, kwargs)
        args, kwargs = private.tree_map_only(cls, cls._floats, (args, kwargs))
        return func(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        names, meaning = self._storage.flatten()
        return [*names], (*meaning, self.dtype, self.storage_offset())

    @staticmethod
    def __tensor_unflatten__(parts: Any, context: Any, shape: Any, strides: Any) -> Any:
        scheme, activations, layout, matrix, dtype, offset = context
        named = {name.removeprefix("_"): part for name, part in parts.items()}
        weights = Packed(Scheme(scheme), layout, matrix, **named)
        storage = Storage(weights, activations and Scheme(activations))
        return view_of(storage, dtype, shape, strides, offset)

    def _stable_hash_for_caching(self) -> str:
        """torch.compile's key on disk. Its default lacks strides, so it takes `w.T` for `w`."""
        names, context = self.__tensor_flatten__()
        tensors = [self, *(getattr(self, name) for name in names)]
        forms = [(t.shape, t.stride(), t.device, t.requires_grad) for t in tensors]
        return repr((context, forms))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        weights = self._storage.weights
        state = {
            "version": PICKLE_VERSION,
            "parts": {f"_{name}": part for name, part in weights.parts().items()},
            "context": (*self._storage.describe(weights)[1], self.dtype, self._offset),
            "prepares": self._storage.prepares,
            "view": (tuple(self.shape), self.stride()),
            "is_parameter": isinstance(self, nn.Parameter),
        }
        return _rebuild_quantized_tensor, (state,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedTensor":
        if id(self._storage) not in memo:
            memo[id(self._storage)] = self._storage.copy(
                lambda part: flat_bytes(part.clone()), stays=True
            )
        result = self._like(memo[id(self._storage)])
        vars(result).update({k: copy.deepcopy(v, memo) for k, v in vars(self).items()})
        return result

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return (
            f"QuantizedTensor(scheme={str(self.scheme)!r}, shape={tuple(self.shape)}, "
            f"dtype={self.dtype}, device={str(self.device)!r})"
        )

    def tolist(self) -> Any:
        """Of the decoded values."""
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """The decoded values, read-only, since a write to them could not reach the weight."""
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False
        return array

    def data_ptr(self) -> int:
        """Tells weights apart, as accelerate needs, but is no address: there are no floats."""
        if self.is_meta:
            return 0
        # On torch 2.10, transformers decodes experts that do not seem aligned to 16 bytes.
        return 16 * int(self._storage.address + self._offset) | _NO_ADDRESS

    def share_memory_(self) -> Self:
        """Move the packed bytes to shared memory."""
        for part in self._storage.weights.parts().values():
            part.share_memory_()  # type: ignore[no-untyped-call]
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """A parameter that is to be trained is decoded for good."""
        if requires_grad and isinstance(self, nn.Parameter):
            self._become(self.dequantize())
        _BASE.requires_grad_(self, requires_grad)
        return self

    def _set_data(self, value: Tensor) -> None:
        if isinstance(value, QuantizedTensor):
            _BASE.data.__set__(self, value)
            vars(self).update({name: getattr(value, name) for name in _VIEW_FIELDS})
        elif (value.shape, value.device) == (self.shape, self.device) and value.is_floating_point():
            other = self._like(self._storage.copy(Tensor.detach, stays=True), value.dtype)
            self._set_data(other.copy_(value.detach()))
        else:
            self._become(value.detach())

    def _become(self, floats: Tensor) -> None:
        """In place, so that ties and other references follow."""
        plain = nn.Parameter(floats, False) if isinstance(self, nn.Parameter) else floats
        vars(plain).update({k: v for k, v in vars(self).items() if k not in _OWN_FIELDS})
        # As swap_tensors, which refuses while a graph or a weak reference holds the weight.
        self.__class__, plain.__class__ = plain.__class__, self.__class__  # type: ignore[assignment]
        self.__dict__, plain.__dict__ = plain.__dict__, self.__dict__
        private.swap_tensor_impl(self, plain)

    data = property(_BASE.data.__get__, _set_data)
    requires_grad = property(_BASE.requires_grad.__get__, requires_grad_)


_VIEW_FIELDS = ("_storage", "_is_matrix", "_is_transpose")
_OWN_FIELDS = (*_VIEW_FIELDS, "_is_param")


for _name in PARTS:  # What `__tensor_flatten__` names.
    setattr(QuantizedTensor, f"_{_name}", _part(_name))


def view_of(
    storage: Storage, dtype: torch.dtype, shape: Any, strides: Any, offset: Any = 0
) -> QuantizedTensor:
    """A tensor that shows the storage's matrix as `Tensor.as_strided` would."""
    codes, (rows, width) = storage.held.codes, storage.held.shape
    result: QuantizedTensor = private.make_wrapper_subclass(
        QuantizedTensor, shape, strides, offset, dtype=dtype, device=codes.device
    )
    form = tuple(shape), tuple(strides)
    result._storage = storage
    result._is_matrix = form == ((rows, width), (width, 1))
    result._is_transpose = form == ((width, rows), (1, width))
    return result


def as_weight(
    weights: Packed[Tensor],
    dtype: torch.dtype,
    fold: Fold | None = None,
    activations: Scheme | None = None,
) -> QuantizedTensor:
    """A parameter for a model."""
    fold = fold or Fold(weights.shape, (1,))
    with torch.inference_mode(False):
        storage = Storage(weights, activations)
        return _as_parameter(view_of(storage, dtype, fold.shape, fold.strides))


def _as_parameter(tensor: QuantizedTensor) -> QuantizedTensor:
    vars(tensor)["_is_param"] = True  # What nn.Parameter does to a subclass.
    return tensor


def _rebuild_quantized_tensor(state: dict[str, Any]) -> QuantizedTensor:
    if (version := state.get("version")) != PICKLE_VERSION:
        raise ValueError(
            f"this QuantizedTensor was pickled in version {version!r:.20} of the format, but this "
            f"Roundel reads version {PICKLE_VERSION}: upgrade it"
        )
    parts = {name: flat_bytes(part) for name, part in state["parts"].items()}
    result = QuantizedTensor.__tensor_unflatten__(parts, state["context"], *state["view"])
    check_parts(result._storage.held)
    if state.get("prepares"):
        result._storage.prepare()
    return _as_parameter(result) if state["is_parameter"] else result


_rebuild_quantized_tensor.__module__ = "roundel.torch"  # Pickles name the public path.
torch.serialization.add_safe_globals([_rebuild_quantized_tensor])


def check_parts(weights: Packed[Tensor]) -> None:
    """Check buffers that came from outside."""
    check_stored_layout(weights.layout)
    shapes = buffer_shapes(weights.scheme, weights.shape, weights.layout)
    needed = {name: torch.Size(shape).numel() for name, shape in shapes.items()}
    if (found := {name: len(part) for name, part in weights.parts().items()}) != needed:
        raise ValueError(f"its buffers have {found} bytes, but {weights.scheme} needs {needed}")


def _view(func: Any, args: Any, kwargs: Any) -> Any:
    base: QuantizedTensor = args[0]
    dense = torch.empty(base._storage.held.shape, dtype=base.dtype, device="meta")
    views = func(dense.as_strided(base.shape, base.stride(), base._offset), *args[1:], **kwargs)

    def wrap(view: Tensor) -> Tensor:
        return view_of(base._storage, base.dtype, view.shape, view.stride(), view.storage_offset())

    with torch.inference_mode(base.is_inference()):
        return wrap(views) if isinstance(views, Tensor) else [wrap(view) for view in views]


def _write(func: Any, args: Any, kwargs: Any) -> Any:
    """Run an operator that changes some of its arguments, on their decoded matrices."""
    arguments = private.schema(func).arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    changed = [given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write]
    targets = {id(t): t for t in private.tree_leaves(changed) if isinstance(t, QuantizedTensor)}
    if targets and torch.Tag.inplace_view in func.tags:
        raise TypeError(f"{func} cannot reshape a quantized weight in place: dequantize it first")
    olds = {t._storage: decode(t._storage.held, t.dtype) for t in targets.values()}
    news = {storage: old.clone() for storage, old in olds.items()}
    views = {
        key: news[t._storage].as_strided(t.shape, t.stride(), t._offset)
        for key, t in targets.items()
    }

    def floats(tensor: QuantizedTensor) -> Tensor:
        return views[id(tensor)] if id(tensor) in views else tensor._floats()

    args, kwargs = private.tree_map_only(QuantizedTensor, floats, (args, kwargs))
    result = func(*args, **kwargs)
    for storage, new in news.items():
        if not new.is_meta:
            writes.write(storage, olds[storage], new)
    originals = {id(view): targets[key] for key, view in views.items()}
    return private.tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


@implements(aten.dequantize.self)
def _dequantize(tensor: QuantizedTensor) -> Tensor:
    return tensor._floats().contiguous()


@implements(aten.detach.default, aten.alias.default)
def _alias(tensor: QuantizedTensor) -> Tensor:
    with torch.inference_mode(tensor.is_inference()):
        return tensor._like(tensor._storage)


def _stays_packed(tensor: QuantizedTensor, dtype: Any, memory_format: Any) -> bool:
    is_dense = memory_format is torch.contiguous_format and tensor.is_contiguous()
    return is_float_dtype(dtype or tensor.dtype) and (
        is_dense or memory_format in (None, torch.preserve_format)
    )


@implements(aten.clone.default)
def _clone(tensor: QuantizedTensor, memory_format: Any = None) -> Any:
    if not _stays_packed(tensor, None, memory_format) or tensor._fold() is None:
        return NotImplemented
    return tensor._like(tensor._storage.copy(Tensor.clone, stays=True))


@implements(aten._to_copy.default)
def _to_copy(tensor: QuantizedTensor, dtype: Any = None, device: Any = None, **more: Any) -> Any:
    device = device or tensor.device
    is_cheap = device == tensor.device or tensor._fold() is not None
    if not (is_cheap and _stays_packed(tensor, dtype, more.get("memory_format"))):
        return NotImplemented
    moved = tensor._storage.copy(lambda part: part.to(device), stays=device == tensor.device)
    return tensor._like(moved, dtype)


@implements(aten.empty_like.default)
def _empty_like(tensor: QuantizedTensor, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    """For Module.to_empty. Anything else wants floats to fill."""
    if not tensor.is_meta or device is None or dtype not in (None, tensor.dtype):
        return NotImplemented
    return tensor._like(tensor._storage.copy(lambda part: torch.zeros_like(part, device=device)))


@implements(aten.copy_.default)
def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    """From one whole weight to another, the bytes and their scheme are copied."""
    if not (isinstance(target, QuantizedTensor) and isinstance(source, QuantizedTensor)):
        return NotImplemented
    if (fold := target._fold()) is None or fold != source._fold():
        return NotImplemented
    if source._storage is not target._storage:
        other = source._storage.copy(lambda part: flat_bytes(part.to(target.device, copy=True)))
        target._storage.hold(other.weights, other.undo)
    return target
