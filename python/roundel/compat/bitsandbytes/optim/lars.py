"""LARS, by the width of its state."""

from typing import Any

from torch.optim.optimizer import ParamsT

from roundel.compat.bitsandbytes.optim._rules import check_momentum
from roundel.compat.bitsandbytes.optim._widths import fixed_width
from roundel.compat.bitsandbytes.optim.optimizer import Optimizer1State


class LARS(Optimizer1State):
    """SGD, with the update's norm held to `max_unorm` times the weight's."""

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        max_unorm: float = 0.02,
    ) -> None:
        check_momentum(momentum, dampening, nesterov)
        self.nesterov = nesterov
        width = optim_bits, args, min_8bit_size
        super().__init__(
            "lars", params, lr, (momentum, dampening), 0.0, weight_decay, *width, max_unorm
        )


@fixed_width(8)
class LARS8bit(LARS):
    """LARS with 8-bit state."""


@fixed_width(32)
class LARS32bit(LARS):
    """LARS with 32-bit state."""
