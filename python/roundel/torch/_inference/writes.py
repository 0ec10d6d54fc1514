"""Storing new values in a packed matrix.

A weight lies on its scheme's grid, so rounding to nearest would take back any change of under half
a step, which is all of a typical LoRA update. Such a change is stored at 8 bits, rounded
stochastically, which keeps it.
"""

import math
import struct

import torch
from torch import Tensor

from roundel._plan.guard import quantize_weight
from roundel._plan.roles import EIGHT_BITS
from roundel._quantized import Quantized
from roundel._round import quantize
from roundel._scheme import Scheme
from roundel._storage import Packed
from roundel.torch._inference.storage import Storage, Undo, decode, weights_of

# The most rounding error that a change may get under the weight's own scheme, as a share of it.
_SHARE = 1 / 4
_SLACK = 1.01  # The errors of several writes add up in squares only nearly.
_NEGLIGIBLE = 2**-9  # Of a weight's norm. A quarter of it is the error of a scale in fp16.


def write(storage: Storage, old: Tensor, new: Tensor) -> None:
    """Make the matrix hold `new`, where it decoded to `old`."""
    change = kept = _distance(new, old)
    if change == 0:
        return
    size = _distance(new, new.new_zeros(()))
    in_dtype = torch.finfo(new.dtype).eps / 4 * size  # A little over what its rounding has added.
    undo = storage.undo or Undo(storage.weights, 0.0)
    if storage.undo is not None:
        first = decode(undo.weights, new.dtype)
        left = _distance(new, first)
        if left < _distance(old, first) and left <= _SLACK * math.hypot(undo.noise, in_dtype):
            storage.hold(undo.weights)  # Only rounding is left, as after unmerging an adapter.
            return
        # What earlier writes have left must survive too.
        kept = min(change, max(left, _NEGLIGIBLE * size))
    scheme = undo.weights.scheme
    weights, error = _stored(quantize_weight(new, scheme), new)
    if error > _SHARE * kept:
        can_dither = scheme.bits >= 8 and scheme.scale != "mse"
        weights, error = _stored(_dither(new, scheme if can_dither else EIGHT_BITS, change), new)
    storage.hold(weights, Undo(undo.weights, math.hypot(undo.noise, error, in_dtype)))


def _dither(values: Tensor, scheme: Scheme, change: float) -> Quantized:
    """The seed is the same on every rank, and another for each write."""
    seed = int.from_bytes(struct.pack(">d", change))
    noisy = quantize(values, scheme, rounding="stochastic", seed=seed)
    noisy._scheme = scheme  # The rounding mode is no part of what the bytes mean.
    return noisy


def _stored(matrix: Quantized, values: Tensor) -> tuple[Packed[Tensor], float]:
    weights = weights_of(matrix)
    return weights, _distance(decode(weights, values.dtype), values)


def _distance(one: Tensor, other: Tensor) -> float:
    wide = torch.promote_types(one.dtype, torch.float32)
    return float(torch.linalg.vector_norm(one - other, dim=-1, dtype=wide).norm())
