"""Consecutive fused layers on one input: directly, or as one operator of a compiled graph."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from roundel import _core
from roundel._bridge import private
from roundel._bridge.tensors import is_eager
from roundel.torch._operators.registry import LIBRARY, register
from roundel.transformers import _cache, _families
from roundel.transformers._families import is_like
from roundel.transformers._quantized_cache import QuantizedCache
from roundel.transformers._quantized_layer import QuantizedLayer

_DTYPES = torch.float32, torch.bfloat16, torch.float16
# Any other might change what attention does.
_KNOWN_ARGUMENTS = frozenset(
    (
        *("attention_mask", "cache", "position_embeddings", "position_ids", "use_cache"),
        *("num_items_in_batch", "output_attentions", "output_hidden_states", "return_dict"),
        *("cache_position", "shift_labels", "token_type_ids"),
        *("cu_seq_lens_k", "cu_seq_lens_q", "max_length_k", "max_length_q", "seq_idx"),
    )
)

_layers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def enroll(module: nn.Module) -> None:
    """Give a layer the handle by which a compiled graph finds it."""
    _layers[id(module)] = module
    with torch.inference_mode(False):
        module._handle = torch.tensor(id(module), device="cpu")


def _is_plain(x: Tensor, arguments: dict[str, Any]) -> bool:
    if torch.is_grad_enabled() or not arguments.keys() <= _KNOWN_ARGUMENTS:
        return False
    if private.is_exporting() if is_dynamo_compiling() else not is_eager(x):
        return False
    if x.dtype not in _DTYPES or x.ndim != 3 or not x.is_cpu or x.numel() == 0:
        return False
    angles: Any = arguments.get("position_embeddings") or (None, None)
    cos, sin = angles
    mask = arguments.get("attention_mask")
    return (
        is_like(cos, x.dtype)
        and is_like(sin, x.dtype)
        and cos.shape == sin.shape
        and cos.shape[:-1] in ((1, x.shape[1]), x.shape[:2])
        and (mask is None or is_like(mask, torch.bool))
        and not torch.is_autocast_enabled("cpu")
    )


def run(modules: list[Any], x: Tensor, args: Any, arguments: dict[str, Any]) -> Tensor | None:
    """What calling each in turn would give, or None if the stock code must do it."""
    cache = arguments.get("cache")
    if args or not _is_plain(x, arguments) or not _cache.only_stores(cache):
        return None
    is_traced, dtype = is_dynamo_compiling(), x.dtype
    if is_traced and isinstance(cache, QuantizedCache):
        return _run_outside_graph(modules, x, args, arguments)
    layers, stores, places = [], [], []
    for module in modules:
        found = _read_traced(module, dtype) if is_traced else _families.read(module, dtype)
        if found is None or (store := _cache.find_layer(cache, found[1][0], dtype)) is None:
            return None
        layers.append(found[0])
        places.append(found[1])
        stores.append(store)
    if len({place[0] for place in places}) < len(places):  # Two share a part of the cache.
        return None
    if QuantizedLayer in (kinds := set(map(type, stores))):
        is_served = len(kinds) == 1 and not is_traced
        return _run_packed(modules, layers, stores, places, x, arguments) if is_served else None
    rooms = _cache.make_room(stores, places, x, is_kept=cache is not None)
    if (shared := _shared_inputs(x, rooms[0][0].shape[2], arguments)) is None:
        return None
    if is_traced:
        keys, values, starts = map(list, zip(*rooms, strict=True))
        starts = [at if isinstance(at, Tensor) else torch.full((), at) for at in starts]
        out = _operator([module._handle for module in modules], x, *shared, keys, values, starts)
    else:
        out = _run_all(modules, layers, x, shared, rooms)
    _cache.commit(stores, rooms, x.shape[1])
    return out


_run_outside_graph: Callable[..., Tensor | None] = torch.compiler.disable(run)  # type: ignore[no-untyped-call]


def _shared_inputs(x: Tensor, length: int, arguments: dict[str, Any]) -> tuple[Any, ...] | None:
    """The cosines, sines and mask; None if the mask is not one for `length` keys and all heads."""
    if (mask := arguments.get("attention_mask")) is not None:
        batch, tokens, _ = x.shape
        if mask.shape not in ((1, 1, tokens, length), (batch, 1, tokens, length)):
            return None
        mask = mask.contiguous()
    return *arguments["position_embeddings"], mask


def _run_packed(
    modules: Sequence[Any],
    layers: Sequence[Any],
    stores: Sequence[QuantizedLayer],
    places: Sequence[_families.Place],
    x: Tensor,
    arguments: dict[str, Any],
) -> Tensor | None:
    """Each layer packs its tokens before the next runs, so only one holds a prompt in floats."""
    shared = _shared_inputs(x, stores[0].get_seq_length() + x.shape[1], arguments)
    if shared is None:
        return None
    cos, sin, mask = shared
    for module, layer, store, place in zip(modules, layers, stores, places, strict=True):
        keys, values, position = store.make_room(x, *place[1:])
        step = x, cos, sin, keys, values, position, mask
        if (out := _core.try_transformer_layer(layer, step, store.blocks)) is None:
            out = module._family.layer.forward(module, x, **arguments)
        else:
            store.commit(keys, values, arguments.get("position_ids"))
        x = out
    return x


def _run_all(
    modules: Sequence[Any], layers: Sequence[Any], x: Tensor, shared: Any, rooms: Any
) -> Tensor:
    cos, sin, mask = shared
    steps = [(cos, sin, keys, values, int(position), mask) for keys, values, position in rooms]
    for module, layer, step in zip(modules, layers, steps, strict=True):
        out = layer and _core.try_transformer_layer(layer, (x, *step), None)
        if out is None:  # As when the layer has been hooked or changed since it was compiled.
            arguments = {"attention_mask": mask, "cache": _cache.Filling(*step[2:5])}
            with torch.no_grad():
                out = module._family.layer.forward(
                    module, x, position_embeddings=(cos, sin), **arguments
                )
            out = out.to(x.dtype).contiguous()
        x = out
    return x


# A compiled graph holds handles of the layers and not their weights, whose guards would cost more
# than all that compiling saves. torch.export never records this operator, so no file holds it.
_define: Callable[..., str] = LIBRARY.define
_define(
    "_transformer_layers(Tensor[] handles, Tensor x, Tensor cos, Tensor sin, Tensor? mask, "
    "Tensor(a!)[] keys, Tensor(b!)[] values, Tensor[] positions) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
_operator: Callable[..., Tensor] = torch.ops.roundel._transformer_layers.default


def _read_traced(module: Any, dtype: torch.dtype) -> tuple[None, _families.Place] | None:
    """Dynamo reuses a graph for other layers, and guards only what the traced code has read."""
    found = _place(module._handle, dtype)
    return found if found is not None and found[1] == _families.declared_place(module) else None


@private.constant_result
def _place(handle: Tensor, dtype: torch.dtype) -> tuple[None, _families.Place] | None:
    """None also if the traced code has met a parameter: functional_call swaps them only there."""
    module = _layers[int(handle)]
    found = _families.read(module, dtype)
    if found is None or any(private.is_traced(part._parameters) for part in module.modules()):
        return None
    return None, found[1]


def _kernel(handles: list[Tensor], x: Tensor, *rest: Any) -> Tensor:
    modules = [_layers[int(handle)] for handle in handles]
    layers = [(found := _families.read(module, x.dtype)) and found[0] for module in modules]
    return _run_all(modules, layers, x, rest[:3], zip(*rest[3:], strict=True))


register("_transformer_layers", _kernel, lambda _, x, *__: x.new_empty(x.shape), None)
