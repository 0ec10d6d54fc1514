"""Storing new values in a packed matrix.

A weight lies on its scheme's grid, so rounding to nearest would take back any change of under half
a step, which is all of a typical LoRA update. Such a change is stored at 8 bits, rounded
stochastically, which keeps it.
"""

import struct

import torch
from torch import Tensor

from roundel._plan.guard import quantize_weight
from roundel._plan.roles import EIGHT_BITS
from roundel._quantized import Quantized
from roundel._round import quantize
from roundel._scheme import Scheme
from roundel.torch._inference.storage import Storage, Undo, decode, weights_of
from roundel.torch._packed import Weights

# The most rounding error that a change may get under the weight's own scheme, as a share of it.
_SHARE = 1 / 4


def write(storage: Storage, old: Tensor, new: Tensor) -> None:
    """Make the matrix hold `new`, where it decoded to `old`."""
    change = _distance(new, old)
    if change == 0:
        return
    undo = storage.undo or Undo(storage.weights, 0.0)
    if storage.undo is not None and _goes_back(undo, old, new, change):
        storage.hold(undo.weights)
        return
    scheme = undo.weights.scheme
    weights, error = _stored(quantize_weight(new, scheme), new)
    if error > _SHARE * change:
        can_dither = scheme.bits >= 8 and scheme.scale != "mse"
        weights, error = _stored(_dither(new, scheme if can_dither else EIGHT_BITS, change), new)
    storage.hold(weights, Undo(undo.weights, (undo.noise**2 + error**2) ** 0.5))


def _goes_back(undo: Undo, old: Tensor, new: Tensor, change: float) -> bool:
    """Whether only rounding parts `new` from the first weights, as after unmerging an adapter."""
    first = decode(undo.weights, new.dtype)
    left, before = _distance(new, first), _distance(old, first)
    in_dtype = torch.finfo(new.dtype).eps / 2 * _distance(first, first.new_zeros(()))
    return left < before and left**2 <= undo.noise**2 + in_dtype**2 + (change / 2) ** 2


def _dither(values: Tensor, scheme: Scheme, change: float) -> Quantized:
    """The seed is the same on every rank, and another for each write."""
    seed = int.from_bytes(struct.pack(">d", change))
    noisy = quantize(values, scheme, rounding="stochastic", seed=seed)
    noisy._scheme = scheme  # The rounding mode is no part of what the bytes mean.
    return noisy


def _stored(matrix: Quantized, values: Tensor) -> tuple[Weights, float]:
    weights = weights_of(matrix)
    return weights, _distance(decode(weights, values.dtype), values)


def _distance(one: Tensor, other: Tensor) -> float:
    wide = torch.promote_types(one.dtype, torch.float32)
    return float(torch.linalg.vector_norm(one - other, dim=-1, dtype=wide).norm())
