"""The int8 example's two networks, on scikit-learn's digits."""

import re
import sys
from pathlib import Path

import pytest
import torch

from support.sweeps import swept

EXAMPLES = Path(__file__).parents[3] / "examples"
sys.path[:0] = [str(EXAMPLES / "int8"), str(EXAMPLES / "recipes")]

import fashion  # noqa: E402
from common import data, training  # noqa: E402

EPOCHS = 5
# Chance is 10. These runs score about 95, with a few points' spread between seeds and processors.
LEARNED = 80

pytestmark = pytest.mark.usefixtures("one_seeded_thread")


@pytest.mark.parametrize("network", swept(["residual", "depthwise"], keep=["residual"]))
def test_every_model_learns_and_the_unsigned_rule_gains(network, capsys):
    digits, run = data.digits(), getattr(fashion, network)
    models = {name.partition(": ")[2]: model for name, model in run(digits, EPOCHS).items()}
    for name, model in models.items():
        assert training.accuracy(model, digits.test) > LEARNED, name

    images = digits.test.images
    ptq, qat = models["PTQ"].model, models["QAT"].model
    assert not torch.equal(ptq(images), qat(images))

    printed = re.findall(r": (.*): logits have an SQNR of (.*) dB", capsys.readouterr().out)
    sqnr = {name: float(decibels) for name, decibels in printed}
    assert sqnr["PTQ"] > sqnr["PTQ, all signed"]
