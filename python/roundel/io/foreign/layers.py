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
    "embed_out",
    "output_projection",
    "proj_out",
    "vocab_projector",
)
_EMBEDDING = re.compile(
    r"[^.]*emb[^.]*(\.\d+)?$|(^|\.)(w|wte|wpe|shared|[^.]*(_bias|_token|_tokens|codebook))$"
)
_HEAD = re.compile(r"(^|\.)(lm_head|cls)(\.|$)|(head|classifier|score|qa_outputs)$|^output$")
# transformers fuses experts into one tensor, and their routers are classes of their own.
_MIXTURE = re.compile(r"(^|\.)(experts|router)(\.|$)|(^|\.)gate$")
_NORM = re.compile(r"[^.]*norm[^.]*$", re.IGNORECASE)

_CONV1D_MODELS = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp")
_CONV1D_LAYERS = ("c_attn", "q_attn", "c_proj", "c_fc")


def layer_of(entry: Entry) -> str:
    """Return the name of the layer whose weight this is."""
    return entry.name.removesuffix(".weight")


def is_embedding(layer: str) -> bool:
    """Whether a layer is a table of vectors."""
    return bool(_EMBEDDING.search(layer))


def is_linear(entry: Entry) -> bool:
    """Whether this is the weight of a Linear or Conv1D layer in the body of a model."""
    layer = layer_of(entry)
    is_other = any(kind.search(layer) for kind in (_EMBEDDING, _HEAD, _MIXTURE, _NORM))
    return _is_matrix(entry) and not is_other and layer not in _TIED_HEADS


def is_conv1d(layer: str, config: Mapping[str, Any]) -> bool:
    """Whether a layer's float weight is [inputs, outputs], as in GPT-2."""
    if layer.rpartition(".")[2] not in _CONV1D_LAYERS:
        return False
    # Half of an encoder-decoder model has a configuration of its own.
    half = config.get(layer.partition(".")[0])
    return (half if isinstance(half, dict) else config).get("model_type") in _CONV1D_MODELS


def kept(model: Model) -> list[str]:
    """List the layers that a reader might take for linear ones, but that hold floats."""
    floats = (entry for entry in model.entries if entry.scheme is None and _is_matrix(entry))
    return sorted({*map(layer_of, floats), *_TIED_HEADS})


def _is_matrix(entry: Entry) -> bool:
    return len(entry.shape) == 2 and entry.name.endswith(".weight")
