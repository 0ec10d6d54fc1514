"""Repacking a matrix for the matmul kernel, and back."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from roundel import _core
from roundel._bridge import private
from roundel._scheme import Scheme
from roundel._storage import Packed, buffer_shapes
from roundel.torch._inference.pages import new_bytes


@contextmanager
def _unwatched() -> Iterator[None]:
    """The buffers outlive whatever mode, tracer or transform happened to ask for them."""
    with torch.inference_mode(False), private.without_dispatch_modes(), private.without_functorch():
        yield


def is_worthwhile(weights: Packed[Tensor], activations: Scheme | None) -> bool:
    """Whether matmuls with such activations would be faster."""
    is_here = type(weights.codes) is Tensor and weights.codes.is_cpu
    description = weights.scheme, weights.layout, weights.shape
    return is_here and _core.is_worth_preparing(*description, activations)


def convert(weights: Packed[Tensor], layout: str) -> Packed[Tensor]:
    """A copy in `layout`."""
    shapes = buffer_shapes(weights.scheme, weights.shape, layout)
    with _unwatched():
        parts = {
            name: torch.from_numpy(new_bytes(math.prod(size))) for name, size in shapes.items()
        }
    result = Packed(weights.scheme, layout, weights.shape, **parts)
    _core.convert_layout(weights, result)
    return result


def alone(part: Tensor) -> Tensor:
    """Another tensor over the same bytes, which unlike a view keeps no other tensor alive."""
    with _unwatched():
        return part.new_empty(0).set_(
            part.untyped_storage(), part.storage_offset(), part.shape, (1,)
        )


def is_lent(weights: Packed[Tensor]) -> bool:
    """Whether anything else may read or write these buffers, each of which came from `alone`."""
    storages = [part.untyped_storage() for part in weights.parts().values()]
    # One user is the tensor, and one the storage's Python object.
    return any(s.is_shared() or private.storage_users(s) > 2 for s in storages)
