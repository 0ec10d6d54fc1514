"""What the readers must know of a layer, which only its name tells without a model."""

import re
from collections.abc import Mapping
from typing import Any

_EMBEDDING = re.compile(
    r"[^.]*emb[^.]*(\.\d+)?$|(^|\.)(w|wte|wpe|shared|[^.]*(_bias|_token|_tokens|codebook))$"
)
_CONV1D_MODELS = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D_LAYERS = ("c_attn", "q_attn", "c_proj", "c_fc")


def is_embedding(layer: str) -> bool:
    """Whether a layer is a table of vectors."""
    return bool(_EMBEDDING.search(layer))


def is_conv1d(layer: str, config: Mapping[str, Any]) -> bool:
    """Whether a layer's float weight is [inputs, outputs], as in GPT-2."""
    if layer.rpartition(".")[2] not in _CONV1D_LAYERS:
        return False
    # Half of an encoder-decoder model has a configuration of its own.
    half = config.get(layer.partition(".")[0])
    return (half if isinstance(half, dict) else config).get("model_type") in _CONV1D_MODELS
