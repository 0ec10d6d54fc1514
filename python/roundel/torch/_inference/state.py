"""Packed weights in a state_dict: ordinary tensors of bytes, which any checkpoint format holds."""

import json
from typing import Any

import torch
from torch import Tensor, nn

from roundel._bridge import private
from roundel._plan.roles import EIGHT_BITS
from roundel._scheme import Scheme
from roundel._storage import PARTS, Packed
from roundel.torch._inference.casting import OwnMethod, apply
from roundel.torch._inference.storage import Storage, flat_bytes
from roundel.torch._inference.tensor import QuantizedTensor, as_weight, check_parts, view_of
from roundel.torch._survey import is_conv1d

STATE_VERSION = 1

_ASKED = "_roundel_asked"
_DESCRIPTION = "_extra_state"


def track(module: nn.Module, key: str, asked: Scheme | None = None) -> None:
    """Save and load a parameter packed, whenever it is.

    A state may also be under `asked`, the scheme that the user gave before the plan's defaults.
    """
    if _ASKED not in vars(module):
        vars(module).update({_ASKED: {}, "_apply": OwnMethod(apply, module)})
        module.register_state_dict_post_hook(_flatten)  # type: ignore[no-untyped-call]
        module.register_load_state_dict_pre_hook(_assemble)  # type: ignore[no-untyped-call]
    vars(module)[_ASKED][key] = asked or vars(module)[_ASKED].get(key)


def untrack(module: nn.Module) -> None:
    """Leave no trace of `track`."""
    if vars(module).pop(_ASKED, None) is not None:
        del vars(module)["_apply"]
    for hooks in private.state_dict_hooks(module):
        for key, hook in list(hooks.items()):
            if getattr(hook, "hook", hook) in (_flatten, _assemble):
                del hooks[key]


def own_keys(module: nn.Module) -> set[str]:
    """What `track` adds to the module's part of a state_dict."""
    return {name for key in vars(module).get(_ASKED, ()) for name in names_of(module, key).values()}


def _is_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("roundel.") and hasattr(type(module), "quantized")


def names_of(module: nn.Module, key: str) -> dict[str, str]:
    """The key of each part. Any module but a stock layer may have other uses for short ones."""
    is_stock = _is_layer(module) or type(module) in (nn.Linear, nn.Embedding)
    stem = "" if is_stock and key == "weight" else f"{key}_"
    names = {name: stem + name for name in PARTS[1:]}
    return {"codes": key, **names, _DESCRIPTION: stem.removesuffix("_") + _DESCRIPTION}


def _fields(module: nn.Module, weight: QuantizedTensor) -> dict[str, Any]:
    weights, activations = weight._storage.held, weight.activations
    fields = {
        "version": STATE_VERSION,
        "scheme": weights.scheme.expansion,
        "layout": weight._storage.layout,
        "shape": list(weights.shape),
    }
    if isinstance(module, nn.Embedding):
        return fields
    return fields | {
        "activations": None if activations is None else activations.expansion,
        # Whether the stored rows lie along the layer's outputs, and not along its sum.
        "transposed": is_conv1d(module) and not weight._is_transpose,
    }


def describe(module: nn.Module, weight: QuantizedTensor) -> Tensor:
    """What the bytes mean, as JSON in a tensor."""
    text = json.dumps(_fields(module, weight))
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def _flatten(module: Any, state: dict[str, Any], prefix: str, _: object) -> None:
    for key in vars(module)[_ASKED]:
        names, weight = names_of(module, key), state.get(prefix + key)
        state.pop(prefix + names[_DESCRIPTION], None)
        # With keep_vars, the caller wants the parameter itself.
        if not isinstance(weight, QuantizedTensor) or weight is module._parameters.get(key):
            continue
        parts = weight._storage.weights.parts()
        codes, rows = parts["codes"].view(torch.int8), weight._storage.held.shape[0]
        # The last axis makes a float layer refuse 8-bit codes.
        parts["codes"] = codes.view(rows, -1, 1) if rows and not len(codes) % rows else codes
        parts[_DESCRIPTION] = describe(module, weight)
        state.update({prefix + names[name]: part for name, part in parts.items()})


def _assemble(module: Any, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
    for key, asked in vars(module)[_ASKED].items():
        own, keys = module._parameters.get(key), names_of(module, key).items()
        parts = {name: state.pop(prefix + stored, None) for name, stored in keys}
        if _is_layer(module):
            state[prefix + _DESCRIPTION] = None  # torch looks for it.
        if own is None or (value := parts["codes"]) is None:
            continue
        is_float = parts[_DESCRIPTION] is None and not isinstance(value, QuantizedTensor)
        if is_float and isinstance(own, QuantizedTensor) and not _is_layer(module):
            if value.shape == own.shape:  # The saved model left this weight in floats.
                own._become(own.dequantize())
        elif parts[_DESCRIPTION] is not None or (is_float and isinstance(own, QuantizedTensor)):
            try:
                value = _from_parts(module, own, asked, parts)
            except ValueError as error:
                arguments[-1].append(f"{prefix}{key}: {error}")
                # So that torch copies nothing into this module.
                state.update({prefix + name: p for name, p in module.named_parameters("", False)})
                continue
            if not isinstance(own, QuantizedTensor):
                module._parameters[key] = nn.Parameter(value.clone().to(own.device), False)
        state[prefix + key] = value


def _from_parts(
    module: nn.Module, own: Tensor, asked: Scheme | None, parts: dict[str, Any]
) -> QuantizedTensor:
    saved = _read_description(own, parts.pop(_DESCRIPTION))
    accepted: tuple[Scheme | None, ...]
    if isinstance(own, QuantizedTensor):
        expected, undo = _fields(module, own), own._storage.undo
        # A write may have widened either side.
        accepted = own.scheme, asked, EIGHT_BITS, undo and undo.weights.scheme
    else:
        expected, accepted = {"version": STATE_VERSION, "shape": list(own.shape)}, (asked,)
    known = {scheme.expansion: scheme for scheme in accepted if scheme is not None}
    for field, value in expected.items():
        if field != "scheme" and saved.get(field) != value:
            found = saved.get(field)
            raise ValueError(f"the state has {field} {found!r:.300}, but the layer has {value!r}")
    if (scheme := known.get(str(saved.get("scheme")))) is None:
        held = expected.get("scheme", "floats")
        raise ValueError(
            f"the state has scheme {saved.get('scheme')!r:.300}, but the layer has {held!r}"
        )
    given = {name: flat_bytes(part) for name, part in parts.items() if isinstance(part, Tensor)}
    rows, width = expected["shape"]
    weights = Packed(scheme, str(saved.get("layout")), (rows, width), **given)
    check_parts(weights)
    if isinstance(own, QuantizedTensor):
        storage = Storage(weights, own.activations)
        if own._storage.prepares:  # For `assign`. It waits until the state has been let go of.
            storage.prepare()
        return view_of(storage, own.dtype, own.shape, own.stride())
    activations = saved.get("activations")
    return as_weight(weights, own.dtype, None, activations and Scheme(activations))


def _read_description(own: Tensor, description: Tensor | None) -> dict[str, Any]:
    if description is None:
        scheme = getattr(own, "scheme", None)
        raise ValueError(f"the layer holds {scheme}, but the state is not a quantized layer's")
    try:
        return dict(json.loads(bytes(description.tolist())))
    except (AttributeError, TypeError, ValueError):
        raise ValueError(f"its {_DESCRIPTION} is damaged") from None
