"""peft and Trainer over packed weights, against the same over their decoded floats."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn

from roundel.torch import QuantizedTensor, dequantize_model, load_model, quantize_model, save_model
from support.architectures import ARCHITECTURES
from support.tensors import same

TOKENS = torch.tensor([[3, 5, 9, 4], [9, 11, 6, 7]])
Causal = transformers.AutoModelForCausalLM

pytestmark = pytest.mark.filterwarnings("ignore:::peft", "ignore:.*pin_memory")

METHODS = {
    "lora": lambda: peft.LoraConfig(target_modules="all-linear"),
    "dora": lambda: peft.LoraConfig(use_dora=True),
    "ia3": peft.IA3Config,
    "head": lambda: peft.LoraConfig(modules_to_save=["lm_head"]),
    "tokens": lambda: peft.LoraConfig(trainable_token_indices=[5]),
}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def base(name="llama"):
    return quantize_model(ARCHITECTURES[name].build(), "nf4")


@torch.no_grad()
def logits(model):
    return model.eval()(TOKENS).logits


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


def tuned(model, method):
    torch.manual_seed(1)
    model = peft.get_peft_model(model, METHODS[method]()).eval()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.05)
    for _ in range(3):
        optimizer.zero_grad()
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("method", METHODS)
def test_a_method_trains_saves_merges_and_unmerges(method, name):
    start = logits(base(name))
    model = tuned(base(name), method)
    trained = logits(model)
    # Equal weights, summed in another order.
    assert distance(trained, logits(tuned(dequantize_model(base(name)), method))) < 1e-4
    assert distance(trained, start) > 2e-3

    model.save_pretrained("adapter")
    loaded = peft.PeftModel.from_pretrained(base(name), "adapter")
    assert same(logits(loaded), trained)
    loaded.load_adapter("adapter", "second")
    loaded.set_adapter("second")
    assert same(logits(loaded), trained)

    if method in ("lora", "dora", "ia3"):
        model.merge_adapter()
        model.unmerge_adapter()
        assert distance(logits(model), trained) < 1e-5  # Biases and IA3's scales move by an ulp.
    for safe in (False, True):
        merged = copy.deepcopy(model).merge_and_unload(safe_merge=safe)
        # Rounding to 8 bits moves these logits by about 2%, and to 4 bits by over 20%.
        assert distance(logits(merged), trained) < 0.04
    assert sum(isinstance(p, QuantizedTensor) for p in merged.parameters()) >= 4
    merged.save_pretrained("merged")
    assert same(logits(Causal.from_pretrained("merged")), logits(merged))


def test_adapters_stay_floats_when_the_model_is_quantized_under_them():
    model = tuned(ARCHITECTURES["llama"].build(), "lora")
    trainable = [name for name, p in model.named_parameters() if p.requires_grad]
    quantize_model(model, {"*proj*": "nf4"})
    assert [name for name, p in model.named_parameters() if p.requires_grad] == trainable
    assert sum(isinstance(p, QuantizedTensor) for p in model.parameters()) == len(trainable) // 2


def test_a_peft_model_is_no_directory_but_may_be_a_file(tmp_path):
    model = tuned(base(), "lora")
    with pytest.raises(ValueError, match="call merge_and_unload first"):
        save_model(model, "folder")
    assert not list(tmp_path.iterdir())
    save_model(model, "model.safetensors")
    other = peft.get_peft_model(ARCHITECTURES["llama"].build(), METHODS["lora"]())
    assert same(logits(load_model("model.safetensors", other)), logits(model))


def test_transformers_own_adapter_methods():
    model = tuned(base(), "lora")
    model.save_pretrained("adapter")
    (other := base()).load_adapter("adapter")
    assert same(logits(other), logits(model))
    other.save_pretrained("again")
    assert same(logits(peft.PeftModel.from_pretrained(base(), "again")), logits(model))


def test_trainer_takes_it_only_with_adapters_and_resumes():
    def trainer(model, steps):
        arguments = transformers.TrainingArguments(
            "run", max_steps=steps, save_steps=2, learning_rate=1e-2, lr_scheduler_type="constant"
        )
        rows = [{"input_ids": row, "labels": row} for row in TOKENS]
        return transformers.Trainer(model, arguments, train_dataset=rows)

    def adapted():
        model = peft.prepare_model_for_kbit_training(base())
        assert model.is_activation_checkpointing
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))

    with pytest.raises(ValueError, match="purely quantized"):
        trainer(base(), 1)
    trainer(model := adapted(), 4).train()
    assert model(TOKENS, labels=TOKENS).loss < base()(TOKENS, labels=TOKENS).loss
    assert type(model.get_input_embeddings().weight) is not nn.Parameter
    trainer(resumed := adapted(), 4).train(resume_from_checkpoint="run/checkpoint-2")
    assert same(logits(resumed), logits(model))
