"""Appending to a tensor in amortized constant time."""

import torch
from torch import Tensor

# Only the newest view of a buffer has this, and loses it when it is extended. So copies of a cache
# never write over each other's tokens, and no tensor that a user holds ever changes.
_MAY_GROW = "_roundel_room"


def extend(held: Tensor, axis: int, count: int, spare: int) -> Tensor:
    """`held`, then `count` entries to be written. If it moves, it gets room for `spare` more."""
    shape = list(held.shape)
    length = shape[axis]
    owner, capacity = vars(held).pop(_MAY_GROW, (None, 0))
    if (
        owner != id(held)
        or capacity < length + count
        or held.is_inference() != torch.is_inference_mode_enabled()
    ):
        shape[axis] = capacity = length + count + spare
        moved = held.new_zeros(shape)  # A pickle holds the spare room too.
        moved.narrow(axis, 0, length).copy_(held)
        held = moved
    shape[axis] = length + count
    longer = held.as_strided(shape, held.stride())
    vars(longer)[_MAY_GROW] = id(longer), capacity
    return longer
