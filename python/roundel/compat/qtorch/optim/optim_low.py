"""LowPrecision, with QPyTorch's names and its order of work."""

import math
from collections.abc import Callable

from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from roundel._bridge import private
from roundel.compat.qtorch._checks import ArgumentError
from roundel.torch._operators.rounding import Observer
from roundel.torch.optim._low_precision import LowPrecision
from roundel.torch.optim._slots import Slot

__all__ = ["OptimLP"]

_Function = Callable[[Tensor], Tensor] | None


class OptimLP(LowPrecision):
    """Wrap an SGD or an Adam. Each `_quant` is a function from a tensor to a tensor, or None.

    Args:
        optim: The optimizer, whose `param_groups` and `state` the wrapper shares.
        weight_quant: Rounds every parameter after each step, frozen ones too.
        grad_scaling: Multiplies each gradient before it is rounded.
        grad_quant: Rounds each gradient before the step.
        momentum_quant: Rounds the state named in `momentum_keys` after the step.
        acc_quant: Keeps a copy of each parameter in `weight_acc`, which takes the updates, is
            rounded by this function, and is what the weights are rounded from.
    """

    # GradScaler then removes its scale before the step, which is this class's order.
    _step_supports_amp_scaling = False

    def __init__(
        self,
        optim: Optimizer,
        weight_quant: _Function = None,
        grad_scaling: float = 1.0,
        grad_quant: _Function = None,
        momentum_quant: _Function = None,
        acc_quant: _Function = None,
    ) -> None:
        if not isinstance(optim, SGD | Adam):
            raise ArgumentError(
                f"optim must be an SGD or an Adam, not {type(optim).__name__}: "
                "roundel.torch.optim.LowPrecision wraps any optimizer"
            )
        if not 0 < grad_scaling < math.inf:
            raise ArgumentError(f"grad_scaling is {grad_scaling}, but must be positive and finite")
        self.grad_scaling = grad_scaling
        self.weight_quant = weight_quant
        self.grad_quant = grad_quant
        self.momentum_quant = momentum_quant
        self.acc_quant = acc_quant
        for name, function in vars(self).items():
            if name.endswith("_quant") and not (function is None or callable(function)):
                raise ArgumentError(f"{name} is {function!r:.60}, but must be a function or None")
        is_sgd = isinstance(optim, SGD)
        self.momentum_keys = ["momentum_buffer"] if is_sgd else ["exp_avg", "exp_avg_sq"]
        # Functions need no seed, and drawing one would shift the script's other random numbers.
        super().__init__(optim, seed=0)

    @property
    def optim(self) -> Optimizer:
        return self.optimizer

    @optim.setter
    def optim(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    @property
    def weight_acc(self) -> dict[Tensor, Tensor]:
        return self._masters

    @weight_acc.setter
    def weight_acc(self, accumulators: dict[Tensor, Tensor]) -> None:
        self._masters = accumulators

    def _slots(self) -> list[Slot]:
        rounds_state = self.momentum_quant is not None and any(
            group.get("momentum") != 0 for group in self.param_groups
        )
        # Scripts change precision in the middle of a run by assigning to these attributes.
        self._rules = {
            "weights": self.weight_quant,
            "gradients": self.grad_quant,
            "state": dict.fromkeys(self.momentum_keys if rounds_state else (), self.momentum_quant),
            "master": self.acc_quant,
        }
        return super()._slots()

    def _adopt(self, slots: list[Slot]) -> None:
        """Copy the accumulators now, and leave the weights unrounded until the first step."""
        self._masters_of(slots)

    def _round_gradients(
        self, slots: list[Slot], evaluation: int = 0, watch: Observer | None = None
    ) -> None:
        gradients = [slot.parameter.grad for slot in slots if slot.parameter.grad is not None]
        if gradients and self.grad_scaling != 1.0:
            private.foreach_mul_(gradients, self.grad_scaling)
        super()._round_gradients(slots, evaluation, watch)

    def _round_weights(self, slots: list[Slot]) -> None:
        every = self._slots()
        self._masters_of(every)
        super()._round_weights(every)

    def __repr__(self) -> str:
        return f"LP Optimizer: {self.optimizer!r}"
