"""Room in a cache of transformers, for a layer that writes its own keys and values."""

from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import functional
from transformers.cache_utils import Cache, DynamicLayer, StaticLayer

from roundel._bridge import private
from roundel.transformers._families import Place, if_stock, is_like
from roundel.transformers._growth import extend
from roundel.transformers._quantized_cache import QuantizedCache
from roundel.transformers._quantized_layer import QuantizedLayer

_LEAST_SPARE = 64
_CACHE_UPDATE = if_stock(Cache.update)
_CACHE_UPDATES = _CACHE_UPDATE, QuantizedCache.update
_LAYER_UPDATES: dict[type, object] = {
    kind: if_stock(kind.update) for kind in (DynamicLayer, StaticLayer)
}
_LAYER_UPDATES[QuantizedLayer] = QuantizedLayer.update

Room: TypeAlias = tuple[Tensor, Tensor, Any]
"""Keys and values that can take some tokens, and the position of the first."""


def only_stores(cache: Any) -> bool:
    """Whether it just hands keys and values to its layers, if there is one."""
    if cache is None:
        return True
    is_stock = (
        isinstance(cache, Cache)
        and Cache.update is _CACHE_UPDATE
        and type(cache).update in _CACHE_UPDATES
    )
    return is_stock and "update" not in cache.__dict__ and not cache.offloading


def find_layer(cache: Any, index: int, dtype: torch.dtype) -> Any:
    """The cache's own part for layer `index`, or None if it does more than store that dtype."""
    if cache is None:
        return DynamicLayer()  # type: ignore[no-untyped-call]
    while len(cache.layers) <= index and cache.layer_class_to_replicate is not None:
        cache.layers.append(cache.layer_class_to_replicate())
    layer: Any = cache.layers[index] if index < len(cache.layers) else None
    update = _LAYER_UPDATES.get(type(layer))
    if update is None or type(layer).update is not update or "update" in layer.__dict__:
        return None
    if not layer.is_initialized:
        return layer
    for held in layer.recent if type(layer) is QuantizedLayer else (layer.keys, layer.values):
        if not is_like(held, dtype) or held.requires_grad or held.stride(-1) != 1:
            return None
    return layer


def make_room(layers: list[Any], places: list[Place], x: Tensor, is_kept: bool) -> list[Room]:
    """For the tokens of `x` in each layer. Where nothing is kept, layers share one."""
    if not (is_kept or is_compiling()) and all(place[1:] == places[0][1:] for place in places):
        return [_room_in(layers[0], x, *places[0][1:])] * len(layers)
    return [_room_in(layer, x, *place[1:]) for layer, place in zip(layers, places, strict=True)]


def _room_in(layer: Any, x: Tensor, heads: int, width: int) -> Room:
    batch, tokens, _ = x.shape
    if not layer.is_initialized:
        nothing = x.new_empty(batch, heads, 0, width)
        layer.lazy_initialization(nothing, nothing)
    if layer.is_compileable:  # The static one.
        return layer.keys, layer.values, layer.cumulative_length
    if not layer.keys.numel():
        shape = batch, heads, tokens, width
        return x.new_empty(shape), x.new_empty(shape), 0
    return _extend(layer, "keys", tokens), _extend(layer, "values", tokens), layer.keys.shape[2]


def _extend(layer: Any, name: str, tokens: int) -> Tensor:
    """transformers would copy the whole cache for every token."""
    held: Tensor = getattr(layer, name)
    if is_compiling():
        return functional.pad(held, (0, 0, 0, tokens)).contiguous()
    length = held.shape[2]
    longer = extend(held, 2, tokens, max(_LEAST_SPARE, length // 8))
    if longer.data_ptr() != held.data_ptr():
        setattr(layer, name, longer[:, :, :length])  # Which frees the old buffer.
    return longer


def commit(layers: list[Any], rooms: list[Room], tokens: int) -> None:
    """Once the tokens have been written."""
    for layer, (keys, values, _) in zip(layers, rooms, strict=True):
        if type(layer) is DynamicLayer:
            layer.keys, layer.values = keys, values
            continue
        layer.cumulative_length.add_(tokens)
        if not is_compiling():
            private.increment_version([keys, values])


class Filling(NamedTuple):
    """Has a stock attention layer write into the room that `make_room` gave."""

    keys: Tensor
    values: Tensor
    position: int

    def update(
        self, keys: Tensor, values: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        """As `Cache.update`."""
        self.keys.narrow(2, self.position, keys.shape[2]).copy_(keys)
        self.values.narrow(2, self.position, keys.shape[2]).copy_(values)
        return self.keys, self.values
