"""Whatever --layout writes of any architecture, its real reader loads and runs."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from bitsandbytes.nn import Linear8bitLt

from roundel.cli import main
from support.architectures import ARCHITECTURES
from support.sweeps import swept

pytestmark = pytest.mark.filterwarnings("ignore")  # The readers', about their own casts.

BNB, CT = "bitsandbytes", "compressed-tensors"
# These models' initialization needs a `weight` on every linear layer.
NEED_WEIGHT = "falcon modernbert t5 switch_transformers rwkv dinov2_swiglu siglip"
# These checkpoints have a tensor for each expert, which transformers decodes and stacks.
STACKED = "mixtral qwen2_moe qwen3_moe phimoe deepseek_v3 jamba"
# Who is refused, besides those that a layout never takes. All others must load.
CASES = {
    (BNB, "nf4"): "",
    (BNB, "int8"): "convnext",
    (CT, "int8"): STACKED,
    (CT, "int4"): NEED_WEIGHT,
    (CT, "e4m3"): "",
    (CT, "mxfp4"): NEED_WEIGHT,
}
NEVER = {BNB: "resnet llama4_text falcon", CT: "resnet llama4_text gpt2 dinov2"}

ORDER_OF_SUMS = 1e-4
# The readers compute these in bfloat16: mxfp4 always, and nf4 on processors that have it. A layer
# that is lost or misread moves the outputs by more than 0.1.
IN_BFLOAT16 = {"nf4": 0.04, "mxfp4": 0.04}


def command(line):
    return main(shlex.split(line))


def opened(kind, path):
    model, report = kind.from_pretrained(path, output_loading_info=True)
    assert not any(report.values()), report
    return model


def distance_from_dequantized(architecture, kind, path):
    theirs = opened(kind, path)
    assert architecture.run(theirs).isfinite().all()
    # Rounded inputs may send a token to another expert, so only the weights are compared.
    for module in theirs.modules():
        module.quantization_enabled = False
        if isinstance(module, Linear8bitLt):
            module.state.threshold = 1e-30  # Every column is an outlier, and stays in floats.
    assert command(f"dequantize {path} -o restored") == 0
    found, expected = architecture.run(theirs), architecture.run(opened(kind, "restored"))
    return float((found - expected).norm() / expected.norm())


@pytest.fixture(
    scope="module", params=swept(ARCHITECTURES, keep=["gpt2", "t5", "mixtral", "llava"])
)
def saved(request, tmp_path_factory):
    model, path = ARCHITECTURES[request.param].build(), tmp_path_factory.mktemp(request.param)
    model.save_pretrained(path)
    return request.param, type(model), path


@pytest.mark.parametrize(("layout", "scheme"), CASES)
def test_a_layout_loads_or_is_refused(saved, layout, scheme, tmp_path, monkeypatch, capsys):
    name, kind, source = saved
    monkeypatch.chdir(tmp_path)
    is_refused = name in f"{CASES[layout, scheme]} {NEVER[layout]}".split()
    assert command(f"quantize {source} -s {scheme} --layout {layout} -o ours") == int(is_refused)
    if is_refused:
        assert not list(Path().iterdir())
        message = capsys.readouterr().err
        assert "leave out --layout" in message
        advice = re.search(r"use (-s (\S+) --layout [\w-]+)", message)
        assert command(f"quantize {source} {advice[1] if advice else '-s int8'} -o ours") == 0
        if advice is None:
            return
        scheme = advice[2]
    distance = distance_from_dequantized(ARCHITECTURES[name], kind, "ours")
    assert distance < IN_BFLOAT16.get(scheme, ORDER_OF_SUMS)


@torch.no_grad()
def test_a_model_that_generates_by_parts_is_sent_to_the_other_layout(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (model := ARCHITECTURES["bart"].build()).save_pretrained("float")
    assert command(f"quantize float -s int8 --layout {CT} -o {CT}") == 0
    assert f"use --layout {BNB}" in capsys.readouterr().out
    assert command(f"quantize float -s int8 --layout {BNB} -o {BNB}") == 0
    prompt = torch.tensor([[5, 6, 7]])
    assert opened(type(model), BNB).generate(prompt, max_new_tokens=2).numel()
    with pytest.raises(RuntimeError, match="same dtype"):
        opened(type(model), CT).generate(prompt, max_new_tokens=2)
