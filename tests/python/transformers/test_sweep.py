"""Each architecture through every way to quantize, save and load it, to the same outputs."""

import copy

import pytest
import torch

import roundel
from roundel.cli import main
from roundel.torch import (
    QuantizedTensor,
    dequantize_model,
    load_model,
    lower,
    quantize_model,
    save_model,
)
from roundel.transformers import RoundelConfig
from support.architectures import ARCHITECTURES, QUICK
from support.sweeps import swept

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

# Equal weights, whose float32 sums run in another order. Four bits move an output by over 1e-2.
ORDER_OF_SUMS = 1e-4


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


def packed_of(model):
    named = model.named_parameters(remove_duplicate=False)
    return {name: p.quantized for name, p in named if isinstance(p, QuantizedTensor)}


def opened(kind, path, **options):
    model, report = kind.from_pretrained(path, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize("scheme", swept(["nf4", "nvfp4"], keep=["nf4"]))
@pytest.mark.parametrize("name", swept(ARCHITECTURES, keep=QUICK))
def test_every_way_gives_the_same_model(name, scheme, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run, built = ARCHITECTURES[name].run, ARCHITECTURES[name].build()
    built.save_pretrained("float", max_shard_size="200KB")
    kind = type(built)
    floats = opened(kind, "float")
    model = quantize_model(copy.deepcopy(floats), scheme)
    expected, weights = run(model), packed_of(model)
    assert distance(expected, run(floats)) > 10 * ORDER_OF_SUMS
    matrices = [p for p in model.parameters() if p.ndim > 1]
    share = sum(p.numel() for p in matrices if isinstance(p, QuantizedTensor))
    assert share > 0.5 * sum(p.numel() for p in matrices)

    assert main(["quantize", "float", "-s", scheme, "-o", "command"]) == 0
    model.save_pretrained("pretrained", max_shard_size="20KB")
    save_model(model, "saved")
    others = {"on loading": opened(kind, "float", quantization_config=RoundelConfig(scheme))}
    for path in ("command", "pretrained", "saved"):
        others |= {f"load_model {path}": load_model(path), path: opened(kind, path)}
    for way, other in others.items():
        assert packed_of(other) == weights, way
        # torch's own kernels sum by the alignment of the floats, which a file changes.
        assert distance(run(other), expected) < ORDER_OF_SUMS, way

    assert main(["dequantize", "command", "-o", "restored"]) == 0
    assert roundel.load("restored").keys() == roundel.load("float").keys()
    assert distance(run(opened(kind, "restored")), expected) < ORDER_OF_SUMS
    assert distance(run(lower(floats, weights=scheme)), expected) < ORDER_OF_SUMS
    assert distance(run(dequantize_model(model)), expected) < ORDER_OF_SUMS
    assert all(map(torch.equal, model.parameters(), others["command"].parameters()))


def test_the_sweep_is_wide():
    assert len(ARCHITECTURES) >= 40
    assert {each.kind for each in ARCHITECTURES.values()} == {ARCHITECTURES[n].kind for n in QUICK}
