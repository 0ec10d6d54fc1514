"""SGD, by the width of its state."""

from typing import Any

from torch.optim.optimizer import ParamsT

from roundel.compat.bitsandbytes.optim._rules import check_momentum
from roundel.compat.bitsandbytes.optim._widths import fixed_width
from roundel.compat.bitsandbytes.optim.optimizer import Optimizer1State


class SGD(Optimizer1State):
    """SGD with momentum. A group's `betas` are the momentum and the dampening."""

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
    ) -> None:
        check_momentum(momentum, dampening, nesterov)
        self.nesterov = nesterov
        width = optim_bits, args, min_8bit_size
        super().__init__("momentum", params, lr, (momentum, dampening), 0.0, weight_decay, *width)


@fixed_width(8)
class SGD8bit(SGD):
    """SGD with 8-bit state."""


@fixed_width(32)
class SGD32bit(SGD):
    """SGD with 32-bit state."""
