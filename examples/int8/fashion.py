"""A residual network and a depthwise one, in float32 and in int8.

PTQ is calibrated only. QAT then trains for one more epoch, and so does "float32, tuned".
"all signed" leaves out the unsigned rule, so a tensor that cannot be negative has half the codes.
Every int8 figure is that of a converted model, which runs on integers.
"""

import copy
import sys
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).parents[1] / "recipes"))

import small_networks
from common.command import main
from common.data import Data
from common.training import BATCH, Models, train_in_float32
from roundel.torch import PreparedModel, calibrate, convert, prepare

EPOCHS = 6
RATE = 0.1
TUNING_RATE = 0.002
CALIBRATION_IMAGES = 1024

Model = TypeVar("Model", bound=nn.Module)


def tune(model: Model, data: Data) -> Model:
    train_in_float32(model.train(), data, 1, TUNING_RATE)
    return model.eval()


def calibrated(model: nn.Module, data: Data, *, unsigned: bool = True) -> PreparedModel:
    batches = torch.split(data.train.images[:CALIBRATION_IMAGES], BATCH)
    prepared = prepare(model, batches[0], unsigned=unsigned)
    calibrate(prepared, batches, method="minmax")
    return prepared


@torch.no_grad()
def sqnr(model: nn.Module, others: Models, images: Tensor) -> dict[str, float]:
    """Of each other model's logits against those of `model`, in dB."""
    reference, *answers = (
        torch.cat([each(batch) for batch in torch.split(images, BATCH)])
        for each in (model, *others.values())
    )
    ratios = (torch.linalg.norm(reference) / torch.dist(answer, reference) for answer in answers)
    return {name: 20 * float(ratio.log10()) for name, ratio in zip(others, ratios, strict=True)}


def compare(network: str, model: nn.Module, data: Data) -> Models:
    prepared = calibrated(model, data)
    ptq: Models = {
        "PTQ": convert(prepared),
        "PTQ, all signed": convert(calibrated(model, data, unsigned=False)),
    }
    for name, decibels in sqnr(model, ptq, data.test.images).items():
        print(f"{network}: {name}: logits have an SQNR of {decibels:.2f} dB", flush=True)
    models = {
        "float32": model,
        **ptq,
        "float32, tuned": tune(copy.deepcopy(model), data),
        "QAT": convert(tune(prepared, data)),
    }
    return {f"{network}: {name}": each for name, each in models.items()}


def trained(model: nn.Module, data: Data, epochs: int) -> nn.Module:
    train_in_float32(model, data, epochs, RATE)
    return model.eval()


def residual(data: Data, epochs: int) -> Models:
    return compare("residual", trained(small_networks.residual(), data, epochs), data)


def depthwise(data: Data, epochs: int) -> Models:
    return compare("depthwise", trained(small_networks.depthwise(), data, epochs), data)


if __name__ == "__main__":
    main(__doc__, [residual, depthwise], EPOCHS)
