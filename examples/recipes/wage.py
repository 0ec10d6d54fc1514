"""WAGE 2-8-8-8: ternary weights, with 8-bit integer activations and gradients.

After Wu et al., "Training and Inference with Integers in Deep Neural Networks" (2018).
There is no momentum or weight decay, and the loss is the squared error against one-hot labels.

Unlike QPyTorch's example of it:
- The rate falls linearly from 16 steps, rounded to a power of two, in place of 8, 1 and 1/8.
- Weights start within 0.4, not 0.75, and the loss halves the logits. Both helped short runs.
- As in the authors' code, output gradients round to nearest, and weight gradients shift by the
  nearest power of two. QPyTorch rounds the first stochastically, and takes the power above.
- Stored weights may use their whole range; QPyTorch clips them to 1/2.
"""

import math

import torch
from torch import Tensor, nn

import roundel
from common.command import main
from common.data import CLASSES, Data
from common.training import Models, batches, network, step, train_in_float32
from roundel.torch import Quantizer, lower
from roundel.torch.optim import LowPrecision

TERNARY = "fixed:wl=2,fl=1,symmetric=true"  # -1/2, 0 and 1/2.
ACTIVATIONS = "fixed:wl=8,fl=7,symmetric=true"
# The paper shifts output gradients to a largest magnitude near 1 and then rounds them. A shared
# exponent keeps the same bits, and `shift` removes it from the weight gradients.
ERRORS = "bfp:wl=8"
# These weights lie on the grid already, so to round their new values is to round the updates.
STORED_WEIGHTS = "fixed:wl=8,fl=7,symmetric=true,rounding=stochastic"
GRID_STEP = 2**-7

EPOCHS = 12
RATE = 16  # In steps of the grid, for the largest gradient of a layer.
INITIAL_LIMIT = 0.4
LAST_SCALE = 2
FLOAT32_RATE = 0.05


def nearest_power_of_two(value: float) -> float:
    return math.ldexp(1, round(math.log2(value))) if value else 1.0


def shift(gradient: Tensor) -> Tensor:
    return gradient / nearest_power_of_two(float(gradient.abs().max()))


def ternarize(weight: Tensor) -> Tensor:
    """Ternary weights, over a constant power of two that stands in for batch norm."""
    usual_limit = math.sqrt(3 / weight[0].numel())
    scale = max(1, nearest_power_of_two(0.75 / usual_limit))
    return roundel.round(weight, TERNARY) / scale


def squared_error(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits / LAST_SCALE - nn.functional.one_hot(labels, CLASSES)).square().sum()


def float32(data: Data, epochs: int) -> Models:
    return train_in_float32(network(data), data, epochs, FLOAT32_RATE)


def wage(data: Data, epochs: int) -> Models:
    model = network(data)
    for weight in model.parameters():
        nn.init.uniform_(weight, -INITIAL_LIMIT, INITIAL_LIMIT)
    lower(model, types=nn.ReLU, outputs=Quantizer(ACTIVATIONS, ERRORS, zero_clipped_gradient=True))
    lower(model, names="first", inputs=ACTIVATIONS)
    lower(model, names="last", errors=ERRORS)
    optimizer = LowPrecision(
        torch.optim.SGD(model.parameters()),
        gradients=shift,
        master=STORED_WEIGHTS,
        weights=ternarize,
    )
    for batch in batches(data.train, epochs):
        rate = nearest_power_of_two(RATE * (1 - batch.progress))
        step(model, optimizer, batch, rate * GRID_STEP, squared_error)
    return {"WAGE": model}


if __name__ == "__main__":
    main(__doc__, [float32, wage], EPOCHS)
