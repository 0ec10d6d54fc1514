"""Adam, by the width of its state."""

from collections.abc import Sequence
from typing import Any

from torch.optim.optimizer import ParamsT

from roundel.compat.bitsandbytes.optim._rules import refuse
from roundel.compat.bitsandbytes.optim._widths import fixed_width
from roundel.compat.bitsandbytes.optim.optimizer import Optimizer2State


class Adam(Optimizer2State):
    """Adam. As in bitsandbytes, and unlike torch's, its weight decay is decoupled."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
    ) -> None:
        refuse(amsgrad=amsgrad)
        width = optim_bits, args, min_8bit_size
        super().__init__("adam", params, lr, betas, eps, weight_decay, *width, is_paged=is_paged)


@fixed_width(8, shown=32)
class Adam8bit(Adam):
    """Adam with 8-bit state."""


@fixed_width(32, shown=32)
class Adam32bit(Adam):
    """Adam with 32-bit state."""


PagedAdam = Adam
PagedAdam8bit = Adam8bit
PagedAdam32bit = Adam32bit
