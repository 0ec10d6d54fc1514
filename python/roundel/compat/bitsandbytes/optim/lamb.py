"""LAMB, by the width of its state."""

from collections.abc import Sequence
from typing import Any

from torch.optim.optimizer import ParamsT

from roundel.compat.bitsandbytes.optim._rules import refuse
from roundel.compat.bitsandbytes.optim._widths import fixed_width
from roundel.compat.bitsandbytes.optim.optimizer import Optimizer2State


class LAMB(Optimizer2State):
    """Adam, with the update's norm held to `max_unorm` times the weight's."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Sequence[float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        optim_bits: int = 32,
        args: Any = None,
        min_8bit_size: int = 4096,
        max_unorm: float = 1.0,
    ) -> None:
        refuse(amsgrad=amsgrad)
        if not bias_correction:
            raise NotImplementedError("bias_correction=False is not implemented")
        self.adam_w_mode = adam_w_mode
        width = optim_bits, args, min_8bit_size
        super().__init__("lamb", params, lr, betas, eps, weight_decay, *width, max_unorm)


@fixed_width(8)
class LAMB8bit(LAMB):
    """LAMB with 8-bit state."""


@fixed_width(32)
class LAMB32bit(LAMB):
    """LAMB with 32-bit state."""
