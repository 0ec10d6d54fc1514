"""transformers and peft on `roundel.compat.bitsandbytes`, in a process of their own."""

import importlib.util

import pytest

from support.children import TORCH, python

SCRIPT = """
import os, sys
import roundel.compat
roundel.compat.install()
import peft, torch
from transformers import BitsAndBytesConfig, LlamaConfig, LlamaForCausalLM as Model

os.chdir(sys.argv[1])
torch.manual_seed(0)
sizes = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2)
plain = Model(LlamaConfig(vocab_size=50, **sizes)).eval()
plain.save_pretrained("plain")
ids = torch.randint(50, (2, 8))

def error(a, b):
    with torch.no_grad():
        a, b = a.eval()(ids).logits, b.eval()(ids).logits
    return float((a - b).norm() / b.norm())

four = dict(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
# The limits are twice the error of rounding normal weights to each format.
for options, limit in (four, 0.2), (dict(load_in_8bit=True), 0.02):
    config = BitsAndBytesConfig(**options)
    model = Model.from_pretrained("plain", quantization_config=config, device_map="cpu")
    weight = model.model.layers[0].mlp.up_proj.weight
    assert type(weight).__module__.startswith("roundel.") and weight.element_size() == 1
    assert 0 < error(model, plain) < limit
    model.save_pretrained("packed")
    again = Model.from_pretrained("packed", device_map="cpu")
    assert error(again, model) == 0
    assert error(again.dequantize(), model) < 0.02  # Only the rounding of activations is left.

    model = peft.prepare_model_for_kbit_training(model)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).train()
    assert type(model.model.model.layers[0].mlp.up_proj).__module__ == "peft.tuners.lora.bnb"
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2)
    losses = []
    for _ in range(6):
        loss = model(ids, labels=ids).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.2, losses
    with torch.no_grad():
        before = model.eval()(ids).logits
        assert (model.merge_and_unload()(ids).logits - before).norm() < limit * before.norm()
"""


@pytest.mark.skipif(not importlib.util.find_spec("peft"), reason="it needs peft and transformers")
def test_loading_saving_and_lora(tmp_path):
    python("-c", SCRIPT, tmp_path, after=TORCH)
