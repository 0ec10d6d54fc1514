"""Lion, by the width of its state."""

from collections.abc import Sequence
from typing import Any

from torch.optim.optimizer import ParamsT

from roundel.compat.bitsandbytes.optim._widths import fixed_width
from roundel.compat.bitsandbytes.optim.optimizer import Optimizer1State


class Lion(Optimizer1State):
    """Lion, which moves each weight by the sign of a momentum."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: Sequence[float] = (0.9, 0.99),
        weight_decay: float = 0,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
    ) -> None:
        width = optim_bits, args, min_8bit_size
        super().__init__("lion", params, lr, betas, 0.0, weight_decay, *width, is_paged=is_paged)


@fixed_width(8)
class Lion8bit(Lion):
    """Lion with 8-bit state."""


@fixed_width(32)
class Lion32bit(Lion):
    """Lion with 32-bit state."""


PagedLion = Lion
PagedLion8bit = Lion8bit
PagedLion32bit = Lion32bit
