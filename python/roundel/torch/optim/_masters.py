"""Let an optimizer step master copies in place of its parameters."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

MASTER = "master_weights"  # In a parameter's saved state.


def master_of(weights: Tensor) -> Tensor:
    """A copy in the same memory format, and in float32 at the least."""
    return weights.detach().to(torch.promote_types(weights.dtype, torch.float32), copy=True)


def take_edits(master: Tensor, weights: Tensor, low: Tensor, high: Tensor) -> bool:
    """Give `master` each weight outside the bounds, which the user wrote. False if none is."""
    if low is high and weights.is_cpu and torch.equal(weights, low):
        return False
    torch.where((low <= weights) & (weights <= high), master, weights.to(master), out=master)
    return True


def widen_state(state: dict[str, object]) -> None:
    """State made before its parameter had a master, as Adagrad's is, takes the master's dtype."""
    for key, value in state.items():
        if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16):
            state[key] = value.float()


def lend_gradients(masters: dict[Tensor, Tensor]) -> None:
    for parameter, master in masters.items():
        gradient = parameter.grad
        if gradient is not None and gradient.dtype != master.dtype:
            gradient = gradient.to(master.dtype)
        master.grad = gradient


@contextlib.contextmanager
def substituted(
    optimizer: torch.optim.Optimizer, replacements: dict[Tensor, Tensor]
) -> Iterator[None]:
    """For a while, have `optimizer` hold each value of `replacements` in place of its key.

    Swapping a parameter's `.data` would be shorter, but a change of dtype drops the hooks that
    DistributedDataParallel has put on its gradient.
    """
    _replace(optimizer, replacements)
    try:
        yield
    finally:
        _replace(optimizer, {new: old for old, new in replacements.items()})


def _replace(optimizer: torch.optim.Optimizer, replacements: dict[Tensor, Tensor]) -> None:
    if not replacements:
        return
    for group in optimizer.param_groups:
        # In place, because LBFGS keeps a second reference to the list.
        group["params"][:] = [replacements.get(tensor, tensor) for tensor in group["params"]]
    for old, new in replacements.items():
        if old in optimizer.state:
            optimizer.state[new] = optimizer.state.pop(old)
