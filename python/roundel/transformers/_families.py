"""The decoder layers of transformers that compute what rdl_transformer_layer does."""

import inspect
import sys
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import nn
from transformers.activations import SiLUActivation
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.utils import output_capturing

from roundel._bridge import private
from roundel._bridge.tensors import PLAIN_TYPES
from roundel.torch._inference.layers import QuantizedLinear
from roundel.torch._inference.tensor import QuantizedTensor

_NAMES = {
    f"transformers.models.{name.lower()}.modeling_{name.lower()}": name
    for name in ("Llama", "Mistral", "Qwen2", "Qwen3")
}
_GRAIN = 16  # Of every width.

Place: TypeAlias = tuple[int, int, int]
"""A layer's index in the cache, its number of key heads, and their width."""


class Family(NamedTuple):
    """The stock classes, and each function that a program could patch, by owner and name."""

    layer: Any
    attention: type
    mlp: type
    norm: type
    functions: tuple[tuple[object, str, object], ...]
    model_forward: object


def is_known(kind: type, part: str) -> bool:
    """Whether this is a part, such as "Model", of one of them."""
    return kind.__name__ == f"{_NAMES.get(kind.__module__)}{part}"


def describe(layer: type) -> Family:
    """For a known class."""
    source, name = sys.modules[layer.__module__], _NAMES[layer.__module__]
    attention, mlp, norm = (
        getattr(source, name + part) for part in ("Attention", "MLP", "RMSNorm")
    )
    places: list[tuple[object, str]] = [(kind, "forward") for kind in (layer, attention, mlp, norm)]
    places += (source, "apply_rotary_pos_emb"), (source, "rotate_half")
    functions = tuple((*place, if_stock(getattr(*place))) for place in places)
    return Family(
        layer, attention, mlp, norm, functions, if_stock(getattr(source, f"{name}Model").forward)
    )


def if_stock(function: Any) -> Any:
    """None if a program has replaced or wrapped one of transformers' functions."""

    def is_foreign(link: Any) -> bool:
        home = (
            link.__globals__.get("__name__") if inspect.isfunction(link) else type(link).__module__
        )
        return str(home).partition(".")[0] not in ("transformers", "kernels")

    return None if is_foreign(inspect.unwrap(function, stop=is_foreign)) else function


def is_like(tensor: Any, dtype: torch.dtype) -> bool:
    """Whether it is an ordinary tensor of that dtype on the CPU."""
    return type(tensor) in PLAIN_TYPES and tensor.dtype == dtype and tensor.is_cpu


def read(module: Any, dtype: torch.dtype) -> tuple[tuple[Any, ...], Place] | None:
    """The layer as the extension takes it, or None if a part is hooked, patched or not packed."""
    family = module._family
    parts = module._modules  # Module.__getattr__ would cost as much as all the rest.
    try:
        attention, mlp = parts["self_attn"], parts["mlp"]
        if type(attention) is not family.attention or type(mlp) is not family.mlp:
            return None
        a, m = attention._modules, mlp._modules
        linears = [a["q_proj"], a["k_proj"], a["v_proj"], a["o_proj"]]
        linears += m["gate_proj"], m["up_proj"], m["down_proj"]
        norms = [parts["input_layernorm"], parts["post_attention_layernorm"]]
        if "q_norm" in a:
            norms += a["q_norm"], a["k_norm"]
    except KeyError:  # A patched `forward` may do without a part.
        return None
    if (
        type(activation := m.get("act_fn")) not in (SiLUActivation, nn.SiLU)
        or private.intercepts_forward((mlp, activation, *linears, *norms))
        or not _is_stock_attention(attention)
    ):
        return None
    for owner, name, function in family.functions:
        if getattr(owner, name) is not function:
            return None
    if (matmuls := _read_linears(linears, dtype)) is None:
        return None
    factors, epsilons = [None] * 4, [0.0] * 4
    for index, norm in enumerate(norms):
        if type(norm) is not family.norm or not is_like(norm._parameters.get("weight"), dtype):
            return None
        factors[index], epsilons[index] = norm._parameters["weight"], norm.variance_epsilon
    (keys, hidden), inner, head = matmuls[0][1].shape, matmuls[0][-1].shape[1], attention.head_dim
    if (hidden | inner | head) % _GRAIN:
        return None
    place = attention.layer_idx, keys // head, head
    return (*matmuls, factors, epsilons, attention.scaling), place


def declared_place(module: Any) -> Place:
    """For a layer that `read` takes. This touches no parameter."""
    attention = module._modules["self_attn"]
    keys, head = attention._modules["k_proj"].out_features, attention.head_dim
    return attention.layer_idx, keys // head, head


def _is_stock_attention(attention: Any) -> bool:
    """transformers' own hook collects attention weights, which sdpa does not give either."""
    return (
        attention.is_causal
        and not attention.training
        and attention.config._attn_implementation == "sdpa"
        and ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward
        and not private.intercepts_forward((attention,), harmless=output_capturing.__name__)
    )


def _read_linears(linears: list[Any], dtype: torch.dtype) -> tuple[list[Any], ...] | None:
    weights, activations, biases = [], [], []
    for linear in linears:
        own = linear._parameters
        weight, bias = own.get("weight"), own.get("bias", linear)
        is_packed = type(linear) is QuantizedLinear and type(weight) is QuantizedTensor
        if not (is_packed and weight._is_matrix and (bias is None or is_like(bias, dtype))):
            return None
        if (storage := weight._storage).is_pending:
            storage.settle()
        weights.append(storage.held)
        activations.append(storage._activations)
        biases.append(bias)
    return weights, activations, biases
