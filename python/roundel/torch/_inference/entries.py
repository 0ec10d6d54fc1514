"""A file's entries as a model's tensors, and back."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from roundel._arrays import float_dtype
from roundel._bridge.tensors import numpy_dtype, to_array, torch_dtype
from roundel.io.entries import Entry
from roundel.torch._inference.storage import empty_weights, weights_of
from roundel.torch._inference.tensor import QuantizedTensor, as_weight


def is_packed(entry: Entry) -> bool:
    """Whether it can become a QuantizedTensor."""
    return entry.scheme is not None and len(entry.shape) == 2 and entry.size > 0


def read(entry: Entry, device: str = "cpu") -> Tensor:
    """The tensor as the model holds it, packed if it can be. Nothing is read for "meta"."""
    dtype = torch_dtype(entry.dtype)
    if not is_packed(entry):
        if device == "meta":
            return torch.empty(entry.model_shape, dtype=dtype, device=device)
        return _as_tensor(entry.decoded().read()).to(device)
    if device != "meta":
        return as_weight(weights_of(entry.read(), device), dtype, entry.fold)
    assert entry.scheme is not None
    weights = empty_weights(entry.scheme, (entry.shape[0], entry.shape[1]), entry.layout)
    return as_weight(weights, dtype, entry.fold)


def describe(name: str, like: Tensor, fetch: Any = None) -> Entry:
    """The entry of a tensor, or of the one like it that `fetch` will give."""
    fetch = fetch or (lambda: like)
    if not isinstance(like, QuantizedTensor) or (fold := like._fold()) is None:
        dtype = numpy_dtype(like.dtype)
        return Entry(name, tuple(like.shape), dtype, lambda: to_array(fetch(), f"tensor {name!r}"))
    weights, dtype = like._storage.held, float_dtype(like.dtype)
    form = weights.scheme, like._storage.layout, None if fold.is_plain else fold
    return Entry(name, weights.shape, dtype, lambda: fetch().quantized, *form)


def _as_tensor(array: Any) -> Tensor:
    """Torch takes no bfloat16 or float8 from NumPy, but it does take their bytes."""
    array = np.require(array, requirements=["C", "W"])
    if not array.size:
        return torch.empty(array.shape, dtype=torch_dtype(array.dtype), device="cpu")
    raw = torch.from_numpy(array.reshape(-1).view(np.uint8))
    return raw.view(torch_dtype(array.dtype)).view(array.shape)
