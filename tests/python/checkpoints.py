"""A small sharded checkpoint, and a GGUF file, for the tests of writing."""

import json
from pathlib import Path

import gguf
import numpy as np
import safetensors.numpy

# The fused layers lie in different files, though they share a scale under nvfp4.
LAYERS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.down_proj")


def write_sharded(path, layers=LAYERS, seed=0):
    """One layer a file, each larger than the one before. Returns the files."""
    path, rng, weight_map = Path(path), np.random.default_rng(seed), {}
    path.mkdir(exist_ok=True)
    for at, layer in enumerate(layers, 1):
        name = f"model-{at:05}-of-{len(layers):05}.safetensors"
        tensors = {
            f"model.layers.0.{layer}.weight": at * rng.standard_normal((16 * at, 64), np.float32),
            f"model.layers.0.{layer}.bias": rng.standard_normal(16 * at, np.float32),
        }
        safetensors.numpy.save_file(tensors, path / name, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, name)
    (path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (path / "config.json").write_text('{"model_type": "llama"}')
    return sorted(path.glob("*.safetensors"))


def write_gguf(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("a.weight", np.random.default_rng(0).standard_normal((64, 64), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
