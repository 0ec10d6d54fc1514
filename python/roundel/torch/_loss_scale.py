"""Showing GradScaler that a gradient overflowed its scheme, so that it lowers the loss scale."""

import math

from torch import Tensor

from roundel._scheme import Scheme
from roundel.torch._grad_scaler_patch import current_scale


def depends_on_scale(scheme: Scheme) -> bool:
    """Whether a lower loss scale would clip less. Under a computed scale it would not."""
    return scheme.scale_format is None


def must_show_overflow(scheme: Scheme) -> bool:
    return current_scale() is not None and depends_on_scale(scheme)


def show_overflow(rounded: Tensor, clipped: Tensor) -> Tensor:
    return rounded.masked_fill_(clipped, math.inf)
