"""What an optimizer needs around the engine, wherever its parameters are."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim.optimizer import Optimizer

from roundel.torch.optim import _engine


class Stepper(Optimizer):
    """Takes steps, and counts the values that they skip without waiting for a GPU."""

    _skipped_on_host: int
    _gpus: _engine.Gpus

    @property
    def skipped(self) -> int:
        """How many updates of a value were not finite so far, and so left its state as it was.

        Reading it waits for the steps that a GPU has yet to finish.
        """
        return self._skipped_on_host + self._gpus.skipped()

    @skipped.setter
    def skipped(self, count: int) -> None:
        self._skipped_on_host, self._gpus = count, _engine.Gpus()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "skipped" in state:
            self.skipped = vars(self).pop("skipped")

    def _take_step(self, groups: Sequence[_engine.Group]) -> None:
        self._skipped_on_host += _engine.step_groups(groups, self._gpus)
        if self._gpus.state_was_elsewhere:
            self._gpus.state_was_elsewhere = False
            for parameter, state in self.state.items():
                if parameter.device == _engine.home(parameter):
                    state.update(at_home(state, parameter))


def at_home(state: dict[str, Any], parameter: Tensor) -> dict[str, Any]:
    """`state` with its tensors where the steps of `parameter` run."""
    home = _engine.home(parameter)
    return {key: v.to(home) if isinstance(v, Tensor) else v for key, v in state.items()}
