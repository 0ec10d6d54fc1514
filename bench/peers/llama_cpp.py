"""All of llama.cpp, through ctypes, from the folder that holds ggml's libraries.

It gets a GGUF file with the very blocks of a quantized Llama model, and keeps its own defaults.
"""

import ctypes
import functools
import os
import tempfile
import weakref
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int32, c_uint32, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.agreement import Array
from bench.model import BenchError
from bench.peers import ggml
from roundel.torch import QuantizedTensor

NAME = "llama.cpp"
_BATCH = 2048  # The most tokens that it takes at once.


class _Struct(ctypes.Structure):
    """More than any of the structs that it passes by value. A context's starts with its length."""

    _fields_ = (("context", c_uint32), ("rest", c_void_p * 63))


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "llama_model_default_params": (_Struct,),
    "llama_context_default_params": (_Struct,),
    "llama_model_load_from_file": (c_void_p, c_char_p, _Struct),
    "llama_init_from_model": (c_void_p, c_void_p, _Struct),
    "llama_set_n_threads": (None, c_void_p, c_int32, c_int32),
    "llama_get_memory": (c_void_p, c_void_p),
    "llama_memory_clear": (None, c_void_p, c_bool),
    "llama_batch_get_one": (_Struct, c_void_p, c_int32),
    "llama_decode": (c_int32, c_void_p, _Struct),
    "llama_get_logits_ith": (POINTER(c_float), c_void_p, c_int32),
    "llama_free": (None, c_void_p),
    "llama_model_free": (None, c_void_p),
}


@functools.cache
def _library() -> Any:
    library = ggml.load(Path(os.environ[ggml.VARIABLE], "libllama.so"), _SIGNATURES)
    library.llama_log_set(ggml.SILENCE, None)
    library.llama_backend_init()
    return library


def _interleave(rows: Array, heads: int) -> Array:
    """Its rotary embedding pairs neighbouring rows, where transformers pairs a head's halves."""
    return rows.reshape(heads, 2, -1, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def _write(path: Path, model: Any) -> None:
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    rotated = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for own, weight in model.named_parameters():
        name = str(names.get_name(own, try_suffixes=(".weight",)))
        if not isinstance(weight, QuantizedTensor):
            writer.add_tensor(name, weight.detach().float().numpy())
            continue
        blocks = np.asarray(weight.quantized.to_layout("gguf").data).reshape(len(weight), -1)
        if heads := rotated.get(own.split(".")[-2]):
            blocks = _interleave(blocks, heads)
        kind = gguf.GGMLQuantizationType[str(weight.scheme).upper()]
        writer.add_tensor(name, blocks, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _set_cache_type(parameters: _Struct, name: str) -> None:
    """Its two fields move between versions, but follow a null callback and its argument."""
    import gguf

    kinds = gguf.GGMLQuantizationType
    defaults = np.array([0, 0, 0, 0, kinds.F16, kinds.F16], np.int32)
    if (place := bytes(parameters).find(defaults.tobytes())) < 0:
        raise BenchError("this llama.cpp has no type_k and type_v where they were expected")
    (c_int32 * 2).from_buffer(parameters, place + 16)[:] = [kinds[name.upper()]] * 2


class Model:
    """One sequence at a time, on as many threads as torch."""

    def __init__(self, model: Any, context: int = 1024, cache: str | None = None) -> None:
        llama, threads = _library(), torch.get_num_threads()
        with tempfile.TemporaryDirectory() as folder:
            _write(path := Path(folder, "model.gguf"), model)
            weights = llama.llama_model_load_from_file(
                bytes(path), llama.llama_model_default_params()
            )
        if not weights:
            raise BenchError("llama.cpp cannot load the model")
        weakref.finalize(self, llama.llama_model_free, weights)
        parameters = llama.llama_context_default_params()
        parameters.context = context
        if cache:
            _set_cache_type(parameters, cache)
        self._context = llama.llama_init_from_model(weights, parameters)
        weakref.finalize(self, llama.llama_free, self._context)
        llama.llama_set_n_threads(self._context, threads, threads)
        self._words: int = model.config.vocab_size

    def extend(self, tokens: list[int]) -> Array:
        """The logits of the token after these further ones, which last until the next call."""
        llama = _library()
        for first in range(0, len(tokens), _BATCH):
            ids = np.array(tokens[first : first + _BATCH], np.int32)
            batch = llama.llama_batch_get_one(ids.ctypes.data, len(ids))
            if llama.llama_decode(self._context, batch):
                raise BenchError("llama.cpp cannot run the model")
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(self._context, -1), (self._words,))

    def read(self, prompt: list[int]) -> Array:
        """The same for a new sequence."""
        _library().llama_memory_clear(_library().llama_get_memory(self._context), False)
        return self.extend(prompt)

    def generate(self, prompt: list[int], count: int) -> list[int]:
        """Greedily."""
        tokens = [int(self.read(prompt).argmax())]
        while len(tokens) < count:
            tokens.append(int(self.extend(tokens[-1:]).argmax()))
        return tokens
