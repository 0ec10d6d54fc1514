"""SWALP: SGD wholly in 8-bit block floating point, with a float32 average of the weights.

After Yang et al., "SWALP: Stochastic Weight Averaging in Low-Precision Training" (2019).
There are no master weights. The average is evaluated with no rounding, and its rate is not tuned.

Unlike QPyTorch's example of it:
- Plain SGD and the average get the same number of steps. QPyTorch averages over 100 more epochs.
- The average takes in every step, not one an epoch.
- Activations are rounded after each ReLU, not before it. The images and the gradient of the logits
  are rounded too.
"""

import copy

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from common.command import main
from common.data import Data
from common.training import Models, batches, momentum_sgd, network, step
from roundel.torch import lower, restore
from roundel.torch.optim import LowPrecision

# One exponent for each output channel of a weight, and for each sample of an activation.
BLOCKS = "bfp:wl=8,group=axis0,rounding=stochastic"

EPOCHS = 9
RATE = 0.05
AVERAGING_START = 0.75
AVERAGING_RATE = 0.02


def train(
    model: nn.Module, optimizer: torch.optim.Optimizer, data: Data, epochs: int
) -> tuple[nn.Module, nn.Module]:
    """The model after plain SGD, and the average of a branch that leaves it at a constant rate.

    Both see the same batches, so that averaging gains nothing from a longer run.
    """
    branch = None
    average = AveragedModel(model)
    for batch in batches(data.train, epochs):
        step(model, optimizer, batch, RATE * (1 - batch.progress))
        if branch is not None:
            step(*branch, batch, AVERAGING_RATE)
            average.update_parameters(branch[0])
        elif batch.progress >= AVERAGING_START:
            branch = copy.deepcopy((model, optimizer))
    return model, restore(average.module)


def float32(data: Data, epochs: int) -> Models:
    model = network(data)
    plain, averaged = train(model, momentum_sgd(model), data, epochs)
    return {"float32 SGD": plain, "float32 SWA": averaged}


def swalp(data: Data, epochs: int) -> Models:
    model = network(data)
    lower(model, types=nn.ReLU, outputs=BLOCKS, errors=BLOCKS)
    lower(model, names="first", inputs=BLOCKS)
    lower(model, names="last", errors=BLOCKS)
    optimizer = LowPrecision(momentum_sgd(model), weights=BLOCKS, gradients=BLOCKS, state=BLOCKS)
    plain, averaged = train(model, optimizer, data, epochs)
    return {"8-bit SGD": plain, "SWALP": averaged}


if __name__ == "__main__":
    main(__doc__, [float32, swalp], EPOCHS)
