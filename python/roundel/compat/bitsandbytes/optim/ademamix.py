"""AdEMAMix, by the width of its state."""

from collections.abc import Sequence

from torch.optim.optimizer import ParamsT

from roundel.compat.bitsandbytes.optim._widths import fixed_width
from roundel.compat.bitsandbytes.optim.optimizer import Optimizer2State


class AdEMAMix(Optimizer2State):
    """Adam with a second, slow momentum. `state1` stacks the two."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: Sequence[float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        optim_bits: int = 32,
        min_8bit_size: int = 4096,
        is_paged: bool = False,
    ) -> None:
        common = params, lr, betas, eps, weight_decay, optim_bits, None, min_8bit_size
        super().__init__(
            "ademamix", *common, is_paged=is_paged, alpha=alpha, t_alpha=t_alpha, t_beta3=t_beta3
        )


@fixed_width(8)
class AdEMAMix8bit(AdEMAMix):
    """AdEMAMix with 8-bit state."""


@fixed_width(32)
class AdEMAMix32bit(AdEMAMix):
    """AdEMAMix with 32-bit state."""


PagedAdEMAMix = AdEMAMix
PagedAdEMAMix8bit = AdEMAMix8bit
PagedAdEMAMix32bit = AdEMAMix32bit
