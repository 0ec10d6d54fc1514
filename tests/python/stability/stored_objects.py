"""Layers, models and optimizers that are pickled whole. The first release wrote the sample."""

import torch
from torch import nn

import roundel
import roundel.torch as rt
from roundel.compat.bitsandbytes import nn as bnb_nn
from roundel.torch import optim

from .inputs import values

_COARSE = "fixed:wl=4,fl=2"  # Torch's own matmul of such values is exact on every machine.


def _data(*shape, key=1):
    return torch.from_numpy(values(shape, key)).float()


def _filled(model):
    for index, parameter in enumerate(model.parameters()):
        parameter.detach().copy_(_data(*parameter.shape, key=2 + index))
    return model


def _objects():
    tied = _filled(nn.Sequential(nn.Embedding(3, 32), nn.Linear(32, 3, bias=False)))
    tied[1].weight = tied[0].weight
    weight = nn.Parameter(_data(4))
    inner = optim.Adam([weight], lr=0.25)
    return {
        "lowered": rt.lower(_filled(nn.Linear(32, 2, bias=False)), weights=_COARSE, inputs=_COARSE),
        "quantizer": rt.Quantizer("e4m3", "e5m2"),
        "rounded": _filled(rt.RoundedLinear(32, 2, accumulator="bf16")),
        "packed": rt.QuantizedLinear(roundel.quantize(_data(2, 32), "nvfp4"), _data(2)),
        "bitsandbytes": _filled(bnb_nn.Linear8bitLt(32, 2, False, False)).to("cpu"),
        "tied": rt.quantize_model(tied, "q8_0", "int8:group=row"),
        "optimizer": optim.LowPrecision(inner, weights="e4m3", seed=1),
    }


def _results(objects):
    optimizer, tied = objects.pop("optimizer"), objects.pop("tied")
    (weight,) = optimizer.param_groups[0]["params"]
    weight.grad = _data(4, key=9)
    optimizer.step()
    assert tied[0].weight is tied[1].weight
    # A float matmul sums in no promised order, which cannot show with one term.
    inputs = dict.fromkeys(("packed", "bitsandbytes"), torch.eye(32))
    results = {name: layer(inputs.get(name, _data(2, 32))) for name, layer in objects.items()}
    keys = sorted(objects["packed"].state_dict())
    return results | {"optimizer": weight, "tied": tied(torch.tensor([2, 0])), "keys": keys}


def write(folder):
    torch.save(objects := _objects(), folder / "objects.pt")
    return _results(objects)


def read(folder):
    return _results(torch.load(folder / "objects.pt", weights_only=False))
