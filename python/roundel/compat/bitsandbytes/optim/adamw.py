"""AdamW, by the width of its state."""

from collections.abc import Sequence
from typing import Any

from torch.optim.optimizer import ParamsT

from roundel.compat.bitsandbytes.optim._rules import refuse
from roundel.compat.bitsandbytes.optim._widths import fixed_width
from roundel.compat.bitsandbytes.optim.optimizer import Optimizer2State


class AdamW(Optimizer2State):
    """Adam with a weight decay of 0.01 by default."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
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
class AdamW8bit(AdamW):
    """AdamW with 8-bit state."""


@fixed_width(32, shown=32)
class AdamW32bit(AdamW):
    """AdamW with 32-bit state."""


PagedAdamW = AdamW
PagedAdamW8bit = AdamW8bit
PagedAdamW32bit = AdamW32bit
