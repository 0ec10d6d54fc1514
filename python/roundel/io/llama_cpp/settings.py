"""A model's config as GGUF metadata, and back. Keys here lack the architecture's prefix.

llama.cpp ignores what it does not know, so a setting that it would not follow is refused.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from roundel.io.llama_cpp import families
from roundel.io.llama_cpp.families import Family

Shapes = Mapping[str, tuple[int, ...]]

_LLAMA_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_GPT2_KEYS = {
    "block_count": "n_layer",
    "context_length": "n_positions",
    "embedding_length": "n_embd",
    "feed_forward_length": "n_inner",
    "attention.head_count": "n_head",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
}
_HEAD_SIZES = ("attention.key_length", "attention.value_length", "rope.dimension_count")
# All that llama.cpp computes for each setting. The first is the default.
_LLAMA_FIXED = {"hidden_act": ("silu", "swish"), "is_causal": (True,)}
_GPT2_FIXED = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
    "is_causal": (True,),
}
_YARN_FIXED = {"beta_fast": (32, None), "beta_slow": (1, None), "truncate": (True,)}
# Keys that a file may have and that change nothing, whatever their value or with this one.
_IDLE = (
    *("vocab_size", "tensor_data_layout", "pooling_type", "rope.scaling.finetuned"),
    *(
        f"rope.scaling.yarn_{key}"
        for key in ("ext_factor", "attn_factor", "beta_fast", "beta_slow")
    ),
)
_NEUTRAL = {"expert_count": 0, "expert_used_count": 0, "attention.causal": True}
_USUAL_LLAMA3_CONTEXT = 8192


class Settings(NamedTuple):
    """What a GGUF file says of a model, besides its weights and tokenizer."""

    values: dict[str, Any]
    head_size: int
    rope_factors: NDArray[np.float32] | None = None
    remarks: tuple[str, ...] = ()


def from_config(family: Family, config: Mapping[str, Any]) -> Settings:
    """`config` has transformers' defaults filled in."""
    if family.architecture == "gpt2":
        _require(config, _GPT2_FIXED)
        config = {**config, "n_inner": config["n_inner"] or 4 * config["n_embd"]}
        return Settings(_renamed(config, _GPT2_KEYS), config["n_embd"] // config["n_head"])
    _require(config, _LLAMA_FIXED)
    values, remarks = _renamed(config, _LLAMA_KEYS), []
    usual = config["hidden_size"] // config["num_attention_heads"]
    size = config.get("head_dim") or usual
    if family.architecture == "qwen2":
        _require({"head_dim": size}, {"head_dim": (usual,)})
    if family.architecture == "qwen3":
        _require(config, {"attention_bias": (False,)})
    values |= {"vocab_size": config["vocab_size"], **dict.fromkeys(_HEAD_SIZES, size)}
    if (window := _window(family, config)) and window < values["context_length"]:
        values["context_length"] = window
        remarks.append(
            f"llama.cpp has no sliding window for this model, so the file's context is one window "
            f"of {window:,} tokens."
        )
    rope, factors = config["rope_parameters"], None
    values |= _rope(family, rope, config["max_position_embeddings"])
    if rope["rope_type"] == "llama3":
        factors = _llama3_factors(rope, size)
    return Settings(values, size, factors, tuple(remarks))


def _renamed(config: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    return {key: (float if "epsilon" in key else int)(config[own]) for key, own in keys.items()}


def _require(config: Mapping[str, Any], fixed: Mapping[str, tuple[Any, ...]]) -> None:
    for key, allowed in fixed.items():
        if (value := config.get(key, allowed[0])) not in allowed:
            choices = " or ".join(repr(each) for each in allowed if each is not None)
            raise ValueError(
                f"its {key} is {value!r:.60}, but llama.cpp computes such a model only with "
                f"{choices}"
            )


def _window(family: Family, config: Mapping[str, Any]) -> int | None:
    is_mistral = family is families.FAMILIES["mistral"]
    is_sliding = is_mistral or "sliding_attention" in (config.get("layer_types") or ())
    return config.get("sliding_window") if is_sliding else None


def _rope(family: Family, rope: Mapping[str, Any], context: int) -> dict[str, Any]:
    # Dynamic scaling begins only past the model's context.
    kinds = ("default", "linear", "yarn", "dynamic", *["llama3"] * (family.architecture == "llama"))
    _require(rope, {"rope_type": kinds, "partial_rotary_factor": (1, None)})
    kind, values = rope["rope_type"], dict[str, Any]()
    values["rope.freq_base"] = float(rope["rope_theta"])
    if kind not in ("linear", "yarn"):
        return values
    factor = float(rope["factor"] or context / rope["original_max_position_embeddings"])
    values |= {"rope.scaling.type": kind, "rope.scaling.factor": factor}
    if kind == "yarn":
        _require(rope, _YARN_FIXED)
        values["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        gain = usual = _yarn_gain(factor)
        if rope.get("attention_factor") is not None:
            gain = rope["attention_factor"]
        elif rope.get("mscale") and rope.get("mscale_all_dim"):
            gain = _yarn_gain(factor, rope["mscale"]) / _yarn_gain(factor, rope["mscale_all_dim"])
        if gain != usual:  # llama.cpp multiplies the two.
            values["rope.scaling.attn_factor"] = gain / usual
    return values


def _yarn_gain(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _turns(base: float, size: int) -> NDArray[np.float64]:
    """The turns that each pair of a head makes from one token to the next."""
    return np.power(float(base), -np.arange(0, size, 2) / size) / (2 * math.pi)


def _llama3_factors(rope: Mapping[str, Any], size: int) -> NDArray[np.float32]:
    """What each frequency is divided by."""
    turns = rope["original_max_position_embeddings"] * _turns(rope["rope_theta"], size)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.interp(turns, [low, high], [0, 1])
    return np.asarray(1 / ((1 - kept) / rope["factor"] + kept), np.float32)


def to_config(
    family: Family, stored: Mapping[str, Any], shapes: Shapes, factors: NDArray[Any] | None
) -> dict[str, Any]:
    """The inverse of `from_config`. `shapes` are the tensors', by ggml's names."""
    values = _Unread(family.architecture, stored)
    is_gpt2 = family.architecture == "gpt2"
    heads = values.number("attention.head_count")
    usual = {"attention.head_count": heads, "attention.head_count_kv": heads}
    config: dict[str, Any] = {
        "architectures": [family.model_class],
        "model_type": family.architecture,
        "vocab_size": shapes[families.EMBEDDING][0],
        "tie_word_embeddings": families.HEAD not in shapes,
    }
    for key, own in (_GPT2_KEYS if is_gpt2 else _LLAMA_KEYS).items():
        config[own] = values.number(key, usual.get(key), float if "epsilon" in key else int)
    neutral = _NEUTRAL | {"attention.head_count_kv": heads, "rope.scaling.attn_factor": 1}
    if not is_gpt2:
        size = config["head_dim"] = values.number(_HEAD_SIZES[0], config["hidden_size"] // heads)
        neutral |= dict.fromkeys(_HEAD_SIZES, size)
        config["rope_parameters"] = _rope_of(values, config, factors)
    if family.architecture == "llama":
        config["attention_bias"] = "blk.0.attn_q.bias" in shapes
        config["mlp_bias"] = "blk.0.ffn_up.bias" in shapes
    for key, value in values.rest.items():
        if key not in _IDLE and (key not in neutral or value != neutral[key]):
            raise ValueError(
                f"its {family.architecture}.{key} is {value!r:.60}, for which transformers' "
                f"{family.model_class} has no setting"
            )
    return config


class _Unread:
    """Values that are taken one by one, so that what is left can be refused."""

    def __init__(self, prefix: str, values: Mapping[str, Any]) -> None:
        self.prefix, self.rest = prefix, dict(values)

    def number(self, key: str, default: float | None = None, kind: type = int) -> Any:
        value = self.rest.pop(key, default)
        if type(value) not in (int, kind) or not 0 < value < math.inf:
            shown = "missing" if value is None else f"{value!r:.60}"
            raise ValueError(f"its {self.prefix}.{key} is {shown}, but must be a positive number")
        return kind(value)


def _rope_of(
    values: _Unread, config: Mapping[str, Any], factors: NDArray[Any] | None
) -> dict[str, Any]:
    base, context = values.number("rope.freq_base", 1e4, float), config["max_position_embeddings"]
    kind = values.rest.pop("rope.scaling.type", "linear")
    factor = values.number("rope.scaling.factor", values.rest.pop("rope.scale_linear", 1), float)
    original = values.number("rope.scaling.original_context_length", context)
    rope = {"rope_type": "default", "rope_theta": base}
    if kind not in ("none", "linear", "yarn"):
        raise ValueError(f"its RoPE scaling is {kind!r:.60}, but must be linear or yarn")
    if kind != "none" and factor != 1:
        rope |= {"rope_type": kind, "factor": factor}
    if rope["rope_type"] == "yarn":
        rope["original_max_position_embeddings"] = original
        if (gain := values.number("rope.scaling.attn_factor", 1, float)) != 1:
            rope["attention_factor"] = gain * _yarn_gain(factor)
    if factors is None or np.all(factors == 1):
        return rope
    size = config["head_dim"]
    is_ramp = factors.shape == (size // 2,) and size > 2 and 1 <= factors[0] < factors[-1]
    if is_ramp and rope["rope_type"] == "default":
        rope |= _fitted_llama3(factors, base, min(_USUAL_LLAMA3_CONTEXT, context // 2))
        # The file's factors were computed in float32, and the fit is rounded to five digits.
        if np.allclose(_llama3_factors(rope, size), factors, rtol=1e-3, atol=0):
            return rope
    raise ValueError(f"its {families.ROPE_FACTORS} is no RoPE scaling that transformers has")


def _fitted_llama3(factors: NDArray[Any], base: float, context: int) -> dict[str, Any]:
    """A file has only the factors. They give a ramp, which is steepest where it is not clamped."""
    factor, turns = float(factors.max()), context * _turns(base, 2 * len(factors))
    kept = (factor / factors.astype(np.float64) - 1) / (factor - 1)
    slopes = np.diff(kept) / np.diff(turns)
    at = slopes.argmax()
    low = turns[at] - kept[at] / slopes[at]
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": float(f"{low:.5g}"),
        "high_freq_factor": float(f"{low + 1 / slopes[at]:.5g}"),
        "original_max_position_embeddings": context,
    }
