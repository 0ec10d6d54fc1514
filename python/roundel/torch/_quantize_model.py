"""Turning a model's layers into packed ones, in place."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NoReturn, TypeAlias, TypeVar

import torch
from torch import nn

from roundel._round import quantize
from roundel._scheme import Scheme
from roundel._tensors import check_floats
from roundel.io.entries import naming
from roundel.torch._bypasses import read_by_parents
from roundel.torch._lowered import lowering_of
from roundel.torch._packed import Weights
from roundel.torch._packed_layers import (
    PackedLayer,
    QuantizedEmbedding,
    QuantizedLinear,
    activation_scheme,
    layer_weights,
    meta_weights,
)

Model = TypeVar("Model", bound=nn.Module)
Rules: TypeAlias = list[tuple[str, Scheme | None]]
# The layers that share one weight, under each of their names.
Tie: TypeAlias = dict[str, Any]


def quantize_model(
    model: Model,
    weights: str | Scheme | Mapping[str, str | Scheme | None],
    activations: str | Scheme | None = None,
    *,
    skip: str | Iterable[str] = (),
) -> Model:
    """Pack each Linear, Embedding and transformers Conv1D of `model` in place, and return it.

    Layers that share a weight still do, under the first pattern that matches any of them.
    Subclasses, and layers whose weight another module uses, stay as they are.

    Args:
        model: Any module. One on the meta device gets empty buffers, for a state_dict to fill.
        weights: A scheme, or a dictionary from fnmatch patterns on module names to a scheme or
            None. The first match wins; None, or no match, leaves a layer as it is.
        activations: A scheme for the inputs of the linear layers, such as "int8:group=row".
        skip: Patterns of layers to leave, whatever `weights` says.

    Raises:
        TypeError, ValueError: An argument is bad, a pattern matches no layer, or a weight cannot
            be stored. The model has not been changed.
    """
    check_module(model)
    rules = _rules(weights, skip)
    ties = packable_ties(model)
    _check_patterns(rules, model, ties)
    activations = None if activations is None else Scheme(activations)
    planned = []
    for tie in ties:
        scheme = next((scheme for pattern, scheme in rules if _matches(tie, pattern)), None)
        if scheme is not None:
            name, layer = next(iter(tie.items()))
            with naming(f"layer {name!r}"):
                planned.append((tie, _pack(layer, name, scheme), layer.weight.dtype))
                if not all(isinstance(layer, nn.Embedding) for layer in tie.values()):
                    activation_scheme(activations, planned[-1][1].shape[1])
    if not planned:
        raise ValueError("the patterns leave no layer to quantize")
    for tie, packed, dtype in planned:
        for layer in tie.values():
            convert(layer, packed, dtype, activations)
    adapt_parents(model)
    return model


def check_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def _rules(weights: object, skip: str | Iterable[str]) -> Rules:
    if not isinstance(skip, Iterable):
        raise TypeError(f"skip must be a pattern or a list of them, not {skip!r:.60}")
    rules: Rules = [(pattern, None) for pattern in ([skip] if isinstance(skip, str) else skip)]
    if isinstance(weights, Mapping):
        rules += [(key, None if text is None else Scheme(text)) for key, text in weights.items()]
    elif isinstance(weights, str | Scheme):
        rules.append(("*", Scheme(weights)))
    else:
        raise TypeError(f"weights must be a scheme or a dictionary of them, not {weights!r:.60}")
    for pattern, _ in rules:
        if not isinstance(pattern, str):
            raise TypeError(f"a pattern must be a str, not {pattern!r:.60}")
    return rules


def _matches(names: Iterable[str], pattern: str) -> bool:
    # A name that holds brackets is not a pattern for itself.
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def _check_patterns(rules: Rules, model: nn.Module, ties: list[Tie]) -> None:
    packable = [name for tie in ties for name in tie]
    if not packable:
        raise ValueError("the model has no float Linear, Embedding or Conv1D that can be quantized")
    layers = [
        name
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, nn.Linear | nn.Embedding) or is_conv1d(module)
    ]
    for pattern, scheme in rules:
        if _matches(layers if scheme is None else packable, pattern):
            continue
        if _matches(layers, pattern):
            hint = "those it names are packed already, are subclasses, or lend their weight"
        elif _matches(packable, wider := f"*{pattern.strip('*')}*"):
            hint = f"a pattern covers the whole name, so try {wider!r}"
        else:
            hint = f"names look like {packable[-1]!r}"
        raise ValueError(f"pattern {pattern!r} matches no layer that can be quantized; {hint}")


def is_conv1d(module: nn.Module) -> bool:
    """Whether this is transformers' linear layer whose weight is [K, N]."""
    return type(module) is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def _is_plain(module: nn.Module) -> bool:
    """Whether the module does with its weight just what its packed form would."""
    lookup = type(module) is nn.Embedding and module.max_norm is None
    known = lookup or type(module) is nn.Linear or is_conv1d(module)
    return known and "forward" not in vars(module) and lowering_of(module) is None


def packable_ties(model: nn.Module) -> list[Tie]:
    """The layers that can be packed, grouped by their weight."""
    lent = read_by_parents(model)
    holders: dict[int, Tie] = defaultdict(dict)
    barred = set()
    for name, module in model.named_modules(remove_duplicate=False):
        for key, parameter in module._parameters.items():
            plain = type(parameter) is nn.Parameter and parameter.is_floating_point()
            if key == "weight" and plain and _is_plain(module) and module not in lent:
                holders[id(parameter)][name] = module
            else:
                barred.add(id(parameter))
    ties = [tie for key, tie in holders.items() if key not in barred]
    # A Conv1D and a Linear would want one weight packed along different axes.
    return [tie for tie in ties if len(set(map(is_conv1d, tie.values()))) == 1]


def _pack(layer: Any, name: str, scheme: Scheme) -> Weights:
    check_floats(layer.weight, f"the weight of {name!r}")
    matrix = layer.weight.T if is_conv1d(layer) else layer.weight
    if matrix.is_meta:
        return meta_weights(scheme, tuple(matrix.shape))
    return layer_weights(quantize(matrix, scheme))


def convert(
    layer: Any,
    weights: Weights,
    dtype: torch.dtype,
    activations: Scheme | None,
    transposed: bool = False,
) -> None:
    """Change the layer's class, so that its hooks, its bias and all references to it survive."""
    if issubclass(layer.__class__, nn.Embedding):
        layer.__class__ = QuantizedEmbedding
        layer._hold(weights, dtype)
    else:
        if is_conv1d(layer):
            layer._was_conv1d = True
        layer.__class__ = QuantizedLinear
        layer._set_up(weights, dtype, activations, transposed)


def _refuse_resizing(*_: object, **__: object) -> NoReturn:
    raise ValueError(
        "the model's embeddings are packed, so they cannot be resized: call "
        "resize_token_embeddings on the float model, and quantize it afterwards"
    )


def _has_packed_embeddings(model: Any) -> bool:
    """Of a model of transformers, which may have none."""
    with contextlib.suppress(NotImplementedError):
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        return any(isinstance(layer, PackedLayer) for layer in ends)
    return False


def adapt_parents(model: nn.Module) -> None:
    """Stop what would read their layers' codes as floats: torch's fused encoders, and resizing."""
    encoders = nn.TransformerEncoder, nn.TransformerEncoderLayer
    pretrained: Any = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    for module in model.modules():
        if isinstance(module, pretrained) and _has_packed_embeddings(module):
            vars(module)["resize_token_embeddings"] = _refuse_resizing
        if isinstance(module, encoders) and any(
            isinstance(child, PackedLayer) for child in module.modules()
        ):
            whole = isinstance(module, nn.TransformerEncoder)
            vars(module)["use_nested_tensor" if whole else "activation_relu_or_gelu"] = False
