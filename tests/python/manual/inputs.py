"""Small stand-ins for the files and models that the manual's examples take as given."""

import contextlib
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers

import roundel
from roundel.cli import main
from support.byte_tokenizer import save_tokenizer
from support.checkpoints import write_gguf
from support.onnx_models import Net
from support.small_int8 import classifier, images

# A local path wins over a hub name, so these directories keep the hub from being asked.
_MODELS = (
    "my-model",
    "model",
    "sentence-transformers/all-MiniLM-L6-v2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
)


def write_files(folder):
    with contextlib.chdir(folder), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = transformers.LlamaConfig(
            vocab_size=257,
            hidden_size=64,
            intermediate_size=64,
            num_attention_heads=2,
            num_hidden_layers=1,
            tie_word_embeddings=True,
        )
        transformers.LlamaForCausalLM(config).save_pretrained(_MODELS[0])
        save_tokenizer(_MODELS[0])
        for name in _MODELS[1:]:
            shutil.copytree(_MODELS[0], name)
        config = transformers.GPT2Config(
            vocab_size=257, n_embd=32, n_head=1, n_layer=1, bos_token_id=256, eos_token_id=256
        )
        transformers.GPT2LMHeadModel(config).save_pretrained("distilbert/distilgpt2")
        save_tokenizer("distilbert/distilgpt2")
        config = transformers.ResNetConfig(
            embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic", num_labels=10
        )
        transformers.ResNetForImageClassification(config).save_pretrained("microsoft/resnet-50")
        shutil.copy("my-model/model.safetensors", ".")
        assert not main(["quantize", "model.safetensors", "-s", "nf4", "-o", "small.safetensors"])
        assert not main(["quantize", "my-model", "-s", "int4:group=32", "-o", "my-int4"])
        assert not main(["quantize", "my-model", "-s", "q4_0", "-o", "my-q4_0.gguf"])
        write_gguf("model-f16.gguf")
        Path("book.txt").write_text("Round the prices up, and then round them down again.\n")

        classifier().save("model.rdl")
        shutil.copy("model.rdl", "resnet.rdl")
        np.save("images.npy", images(4))
        np.savez("images.npz", image=images(4))
        np.savez("inputs.npz", image=images(4))
        net = Net(np.random.default_rng(0), images(1).shape[1:])
        net.save("float.onnx", net.Conv("x", net.random(2, 3, 3, 3)))
        roundel.Int8Model.from_onnx("float.onnx", images(4)).export_onnx("qdq.onnx")


def provide(names, folder):
    """Copy in those of the files that `write_files` put in `folder`, unless they are here."""
    for name in names:
        source = folder / name
        if name.strip("./") and source.is_relative_to(folder) and not Path(name).exists():
            if source.is_dir():
                shutil.copytree(source, name)
            elif source.exists():
                shutil.copy(source, name)
