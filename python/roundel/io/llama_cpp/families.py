"""The families of models that can be converted, and what their tensors are called on each side."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

EMBEDDING, HEAD, POSITIONS = "token_embd.weight", "output.weight", "position_embd.weight"
ROPE_FACTORS = "rope_freqs.weight"
WAY_ROUND = (
    "make a GGUF file with llama.cpp's convert_hf_to_gguf.py, and run roundel quantize on that"
)

_NAMED = "Llama, Mistral, Qwen2, Qwen3 and GPT-2"


@dataclass(frozen=True)
class Names:
    """ggml's name for each layer of transformers, outside the blocks and within one."""

    blocks: str
    outer: Mapping[str, str]
    inner: Mapping[str, str]

    def to_ggml(self, name: str) -> str | None:
        """None for a tensor that such a model does not have."""
        return _translate(name, self.blocks, "blk", self.outer, self.inner)

    def from_ggml(self, name: str) -> str | None:
        """The inverse."""
        outer, inner = ({v: k for k, v in some.items()} for some in (self.outer, self.inner))
        return _translate(name, "blk", self.blocks, outer, inner)


def _translate(
    name: str, old: str, new: str, outer: Mapping[str, str], inner: Mapping[str, str]
) -> str | None:
    layer, _, key = name.rpartition(".")
    if key not in ("weight", "bias"):
        return None
    if (block := re.fullmatch(rf"{re.escape(old)}\.(\d+)\.(.*)", layer)) and block[2] in inner:
        return f"{new}.{block[1]}.{inner[block[2]]}.{key}"
    return f"{outer[layer]}.{key}" if layer in outer else None


_LLAMA = Names(
    "model.layers",
    {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"},
    {
        "input_layernorm": "attn_norm",
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
        "self_attn.o_proj": "attn_output",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "ffn_gate",
        "mlp.up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
    },
)
_GPT2 = Names(
    "transformer.h",
    {
        "transformer.wte": "token_embd",
        "transformer.wpe": "position_embd",
        "transformer.ln_f": "output_norm",
        "lm_head": "output",
    },
    {
        "ln_1": "attn_norm",
        "attn.c_attn": "attn_qkv",
        "attn.c_proj": "attn_output",
        "ln_2": "ffn_norm",
        "mlp.c_fc": "ffn_up",
        "mlp.c_proj": "ffn_down",
    },
)


@dataclass(frozen=True)
class Family:
    """A kind of model of transformers, and llama.cpp's architecture that computes the same."""

    model_class: str
    architecture: str
    names: Names

    def is_transposed(self, ggml_name: str, rank: int) -> bool:
        """Whether transformers holds the transpose of ggml's matrix, as a Conv1D does."""
        return self.names is _GPT2 and rank == 2 and ggml_name.startswith("blk.")

    def is_interleaved(self, ggml_name: str) -> bool:
        """Whether ggml's RoPE pairs neighbouring rows of it, and transformers' a head's halves."""
        return self.architecture == "llama" and ggml_name.split(".")[-2] in ("attn_q", "attn_k")


FAMILIES = {
    "llama": Family("LlamaForCausalLM", "llama", _LLAMA),
    "mistral": Family("MistralForCausalLM", "llama", _LLAMA),
    "qwen2": Family("Qwen2ForCausalLM", "qwen2", _LLAMA),
    "qwen3": Family("Qwen3ForCausalLM", "qwen3", _LLAMA),
    "gpt2": Family("GPT2LMHeadModel", "gpt2", _GPT2),
}


def of_type(model_type: object) -> Family:
    """By transformers' `model_type`, or by `general.architecture`, which is one too."""
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ValueError(
            f"only {_NAMED} models are converted to and from GGUF, not {model_type!r:.60}"
        )
    return FAMILIES[model_type]


def of_config(config: Mapping[str, Any]) -> Family:
    """That of the model which a config.json describes."""
    try:
        family = of_type(config.get("model_type"))
    except ValueError as error:
        raise ValueError(f"{error}; {WAY_ROUND}") from None
    if (named := config.get("architectures")) != [family.model_class]:
        raise ValueError(
            f"its architectures are {named!r:.100}, but only a {family.model_class} is converted "
            f"to GGUF; {WAY_ROUND}"
        )
    return family


def ggml_name(name: str) -> str | None:
    """ggml's name for a tensor of a model of any family."""
    return _LLAMA.to_ggml(name) or _GPT2.to_ggml(name)
