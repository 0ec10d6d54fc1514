"""A small sharded checkpoint, and a GGUF file, for the tests of writing."""

import json
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy

# The fused layers lie in different files, though they share a scale under nvfp4.
ROWS = {"self_attn.k_proj": 32, "self_attn.v_proj": 32, "self_attn.q_proj": 64, "mlp.up_proj": 96}
LAYERS = tuple(ROWS)
CONFIG = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 96, "vocab_size": 8}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
CONFIG |= {"architectures": ["LlamaForCausalLM"], "attention_bias": True, "mlp_bias": True}


def write_sharded(path, layers=LAYERS, seed=0):
    """One layer a file, none smaller than the one before. Returns the files."""
    path, rng, weight_map = Path(path), np.random.default_rng(seed), {}
    path.mkdir(exist_ok=True)
    for at, layer in enumerate(layers, 1):
        name = f"model-{at:05}-of-{len(layers):05}.safetensors"
        rows = ROWS[layer]
        tensors = {
            f"model.layers.0.{layer}.weight": at * rng.standard_normal((rows, 64), np.float32),
            f"model.layers.0.{layer}.bias": rng.standard_normal(rows, np.float32),
        }
        safetensors.numpy.save_file(tensors, path / name, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, name)
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (path / "config.json").write_text(json.dumps(CONFIG))
    return sorted(path.glob("*.safetensors"))


def write_gguf(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("a.weight", np.random.default_rng(0).standard_normal((64, 64), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
