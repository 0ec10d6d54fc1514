"""What kind of layer a tensor belongs to, going by the names that transformers gives.

A checkpoint does not record its layers' classes. A linear layer that is taken for something else
only stays in floats, so the rules lean that way.
"""

import re
from collections.abc import Mapping
from typing import Any

from roundel.io.entries import Entry, Model

# A head that is tied to the embedding is in no file, yet readers must be told to leave it alone.
_TIED_HEADS = (
    "lm_head",
    "lm_head.decoder",
    "cls.predictions.decoder",
    "predictions.decoder",
    "generator_lm_head",
    "embed_out",
    "output_projection",
    "proj_out",
    "vocab_projector",
)
# Elsewhere this name is that of half the model.
_OWN_TIED_HEADS = {"modernbert": ["decoder"], "modernbert-decoder": ["decoder"]}
_EMBEDDING = re.compile(
    r"[^.]*emb[^.]*(\.\d+)?$|(^|\.)(w|wte|wpe|shared|[^.]*(_bias|_token|_tokens|codebook))$"
)
_HEAD = re.compile(r"(^|\.)(lm_head|cls)(\.|$)|(head|classifier|score|qa_outputs)$|^output$")
_ROUTER = re.compile(r"(^|\.)(router(\.|$)|gate$)")
_EXPERT = re.compile(r"(^|\.)experts\.")
# transformers keeps these in float32, since their results pass float16's range.
_WIDE = re.compile(r"DenseReluDense\.wo$")
_NORM = re.compile(r"[^.]*norm[^.]*$", re.IGNORECASE)

_CONV1D_MODELS = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D_LAYERS = ("c_attn", "q_attn", "c_proj", "c_fc")


def layer_of(entry: Entry) -> str:
    """Return the name of the layer whose weight this is."""
    return entry.name.removesuffix(".weight")


def is_embedding(layer: str) -> bool:
    """Whether a layer is a table of vectors."""
    return bool(_EMBEDDING.search(layer))


def is_expert(layer: str) -> bool:
    """Whether a layer is part of one expert of a mixture."""
    return bool(_EXPERT.search(layer))


def linear(model: Model, config: Mapping[str, Any]) -> set[str]:
    """Name the weights of the Linear and Conv1D layers in the body of a model."""
    others = set(_tied_heads(config))
    for entry in model.entries:
        # torch's MultiheadAttention reads the weight of this layer, and never calls it.
        if entry.name.endswith(".in_proj_weight"):
            others.add(entry.name.removesuffix("in_proj_weight") + "out_proj")
    kinds = (_EMBEDDING, _HEAD, _ROUTER, _NORM, _WIDE)
    found = {layer_of(entry) for entry in model.entries if _is_matrix(entry)} - others
    return {f"{layer}.weight" for layer in found if not any(kind.search(layer) for kind in kinds)}


def is_conv1d(layer: str, config: Mapping[str, Any]) -> bool:
    """Whether a layer's float weight is [inputs, outputs], as in GPT-2."""
    if layer.rpartition(".")[2] not in _CONV1D_LAYERS:
        return False
    # Half of an encoder-decoder model has a configuration of its own.
    half = config.get(layer.partition(".")[0])
    return (half if isinstance(half, dict) else config).get("model_type") in _CONV1D_MODELS


def kept(model: Model, config: Mapping[str, Any]) -> list[str]:
    """List the layers that a reader might take for linear ones, but that hold floats."""
    floats = (entry for entry in model.entries if entry.scheme is None and _is_matrix(entry))
    return sorted({*map(layer_of, floats), *_tied_heads(config)})


def _tied_heads(config: Mapping[str, Any]) -> list[str]:
    return [*_TIED_HEADS, *_OWN_TIED_HEADS.get(str(config.get("model_type")), [])]


def _is_matrix(entry: Entry) -> bool:
    return len(entry.shape) == 2 and entry.name.endswith(".weight")
