"""RMSprop, by the width of its state."""

from typing import Any

from torch.optim.optimizer import ParamsT

from roundel.compat.bitsandbytes.optim._rules import refuse
from roundel.compat.bitsandbytes.optim._widths import fixed_width
from roundel.compat.bitsandbytes.optim.optimizer import Optimizer1State


class RMSprop(Optimizer1State):
    """RMSprop without momentum. A group's `betas` begin with `alpha`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
    ) -> None:
        refuse(centered=centered)
        width = optim_bits, args, min_8bit_size
        super().__init__("rmsprop", params, lr, (alpha, momentum), eps, weight_decay, *width)


@fixed_width(8)
class RMSprop8bit(RMSprop):
    """RMSprop with 8-bit state."""


@fixed_width(32)
class RMSprop32bit(RMSprop):
    """RMSprop with 32-bit state."""
