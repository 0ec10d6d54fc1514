"""Adagrad, by the width of its state."""

from typing import Any

from torch.optim.optimizer import ParamsT

from roundel.compat.bitsandbytes.optim._rules import refuse
from roundel.compat.bitsandbytes.optim._widths import fixed_width
from roundel.compat.bitsandbytes.optim.optimizer import Optimizer1State


class Adagrad(Optimizer1State):
    """Adagrad at a constant rate, with sums that start from zero."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
    ) -> None:
        refuse(lr_decay=lr_decay, initial_accumulator_value=initial_accumulator_value)
        width = optim_bits, args, min_8bit_size
        super().__init__("adagrad", params, lr, (0.0, 0.0), eps, weight_decay, *width)


@fixed_width(8, shown=8)
class Adagrad8bit(Adagrad):
    """Adagrad with 8-bit state."""


@fixed_width(32, shown=32)
class Adagrad32bit(Adagrad):
    """Adagrad with 32-bit state."""
