"""Training with 8-bit floats, whose products are summed in 16 bits, 64 at a time.

After Wang et al., "Training Deep Neural Networks with 8-bit Floating Point Numbers" (2018).

Unlike QPyTorch's example of it:
- The accumulation is simulated, which takes most of the time. QPyTorch sums in float32.
- Weight gradients stay the 16-bit sums that they are. QPyTorch rounds them to 8 bits.
- The last layer keeps 16-bit weights and inputs, which QPyTorch rounds to 8 bits.
"""

from functools import partial

from torch import Tensor, nn

from common.command import main
from common.data import Data
from common.training import Models, batches, momentum_sgd, network, step, train_in_float32
from roundel.torch import RoundedConv2d, RoundedLinear, lower
from roundel.torch.optim import LowPrecision

FP8 = "e5m2:overflow=saturate"
FP16 = "float:exp=6,man=9"
UPDATES = f"{FP16},rounding=stochastic"
CHUNK = 64
LOSS_SCALE = 1000.0

EPOCHS = 6
RATE = 0.05
WIDTH = 12


def scaled_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return LOSS_SCALE * nn.functional.cross_entropy(logits, labels)


def float32(data: Data, epochs: int) -> Models:
    return train_in_float32(network(data, WIDTH), data, epochs, RATE)


def fp8(data: Data, epochs: int) -> Models:
    conv = partial(RoundedConv2d, accumulator=FP16, chunk=CHUNK)
    linear = partial(RoundedLinear, accumulator=FP16, chunk=CHUNK)
    model = network(data, WIDTH, conv, linear)
    # The parameters are the 16-bit master weights; each layer rounds a copy as it runs.
    lower(model, weights=FP8, inputs=FP8, errors=FP8)
    lower(model, names="first", inputs=FP16)
    lower(model, names="last", weights=FP16, inputs=FP16, errors=FP16)
    optimizer = LowPrecision(
        momentum_sgd(model), weights=UPDATES, state=UPDATES, loss_scale=LOSS_SCALE
    )
    for batch in batches(data.train, epochs):
        step(model, optimizer, batch, RATE * (1 - batch.progress), scaled_loss)
    return {"FP8": model}


if __name__ == "__main__":
    main(__doc__, [float32, fp8], EPOCHS)
