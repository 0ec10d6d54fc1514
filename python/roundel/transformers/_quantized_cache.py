"""A cache for transformers whose keys and values are packed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import (
    DYNAMIC_LAYER_TYPE_MAPPING,
    Cache,
    LinearAttentionLayer,
    get_layer_types_and_kwargs,
)

from roundel._plan.rules import for_models
from roundel._scheme import Scheme
from roundel.transformers._quantized_layer import QuantizedLayer, SlidingQuantizedLayer

_WITHOUT_KEYS = "conv", "linear_attention", "dummy"


def _needing_config(method: Any) -> Callable[..., Any]:
    @functools.wraps(method)
    def checked(self: Cache, *args: Any, **kwargs: Any) -> Any:
        if self.layer_class_to_replicate is not None:
            raise _config_error()
        return method(self, *args, **kwargs)

    return checked


class QuantizedCache(Cache):
    """A cache of keys and values for transformers, which holds all but the latest tokens packed.

    ```python
    model.generate(**prompt, cache=QuantizedCache("q4_0"))
    ```

    Args:
        scheme: For the keys and the values. Its groups must lie within a head, as those of "q8_0",
            "q4_0" and "e4m3:group=row" do. An integer without a group gets one, as in
            `quantize_model`.
        values: Another scheme for the values, which suffer less from rounding than keys do.
        config: The model's. With it, layers that have a sliding window forget older tokens. A model
            with recurrent or convolutional layers needs it, and their states stay in floats.

    Raises:
        TypeError, ValueError: A scheme cannot serve a cache, or this cannot serve the model. What
            depends on the size of a head is raised by the first call of the model.
    """

    __module__ = "roundel.transformers"  # Pickles name the public path.

    def __init__(
        self,
        scheme: str | Scheme,
        *,
        values: str | Scheme | None = None,
        config: PreTrainedConfig | None = None,
    ) -> None:
        schemes = _checked(scheme), _checked(scheme if values is None else values)
        if config is None:
            new_layer: Any = functools.partial(QuantizedLayer, schemes)
            super().__init__(layer_class_to_replicate=new_layer)
        else:
            super().__init__(layers=_layers_of(config, schemes))
        self._updates = 0

    @property
    def nbytes(self) -> int:
        """The memory that its keys and values take, with the room to grow into."""
        layers = (layer for layer in self.layers if isinstance(layer, QuantizedLayer))
        storages = (x.untyped_storage() for layer in layers for x in layer.tensors())
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Add tokens to a layer, and give its keys and values as floats. Models call this."""
        if layer_idx > 0 and not self.layers:  # The model would take its length from layer 0.
            raise _config_error()
        if layer_idx == len(self.layers) == 1 and self._updates > 1:  # Cross-attention's too.
            raise _encoder_decoder_error()
        result = super().update(key_states, value_states, layer_idx, *args, **kwargs)
        self._updates += 1
        return result

    def reset(self) -> None:
        """Forget all tokens, and free their memory."""
        super().reset()  # type: ignore[no-untyped-call]
        self._updates = 0

    has_previous_state = _needing_config(Cache.has_previous_state)
    get_conv_state = _needing_config(Cache.get_conv_state)
    update_conv_state = _needing_config(Cache.update_conv_state)
    get_recurrent_state = _needing_config(Cache.get_recurrent_state)
    update_recurrent_state = _needing_config(Cache.update_recurrent_state)
    get_compression_tail = _needing_config(Cache.get_compression_tail)
    update_compressed_states = _needing_config(Cache.update_compressed_states)


class _WithState(LinearAttentionLayer):
    """Comes first among the bases of a layer that has both a recurrent state and attention."""

    is_compileable = False
    _attention: Any

    def __init__(self, schemes: Any, number_of_states: int = 1, **options: Any) -> None:
        self._attention.__init__(self, schemes, **options)
        LinearAttentionLayer.__init__(self, number_of_states)

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        if args:  # As in transformers' own such layers, only keys and values come by position.
            self._attention.lazy_initialization(self, *args)
        else:
            super().lazy_initialization(**kwargs)

    def reset(self) -> None:
        super().reset()
        self._attention.reset(self)

    def reorder_cache(self, beam_idx: Any) -> None:
        super().reorder_cache(beam_idx)
        self._attention.reorder_cache(self, beam_idx)

    def crop(self, tokens_to_remove: int) -> None:
        super().crop(tokens_to_remove)
        self._attention.crop(self, tokens_to_remove)

    def get_seq_length(self) -> Any:
        return self._attention.get_seq_length(self)


class _HybridLayer(_WithState, QuantizedLayer):  # type: ignore[no-untyped-call]
    _attention = QuantizedLayer


class _SlidingHybridLayer(_WithState, SlidingQuantizedLayer):  # type: ignore[no-untyped-call]
    _attention = SlidingQuantizedLayer


_LAYERS: dict[str, Any] = {
    "full_attention": QuantizedLayer,
    "sliding_attention": SlidingQuantizedLayer,
    "chunked_attention": SlidingQuantizedLayer,
    "hybrid": _HybridLayer,
    "hybrid_sliding": _SlidingHybridLayer,
}


def _layers_of(config: PreTrainedConfig, schemes: tuple[Scheme, Scheme]) -> list[Any]:
    if not isinstance(config, PreTrainedConfig):
        raise TypeError(f"config must be a model's config, not {type(config).__name__}")
    if config.is_encoder_decoder:
        raise _encoder_decoder_error()
    kinds, options = get_layer_types_and_kwargs(config.get_text_config(decoder=True))
    if unknown := set(kinds) - {*_LAYERS, *_WITHOUT_KEYS}:
        raise ValueError(
            f"QuantizedCache cannot serve {config.model_type}, which has {min(unknown)} layers"
        )
    if not _LAYERS.keys() & kinds:
        raise ValueError(f"{config.model_type} has no keys and values to quantize")
    return [
        _LAYERS[kind](schemes, **own)
        if kind in _LAYERS
        else DYNAMIC_LAYER_TYPE_MAPPING[kind](**own)
        for kind, own in zip(kinds, options, strict=True)
    ]


def _checked(text: str | Scheme) -> Scheme:
    scheme = for_models(text)
    outer = scheme.scale_format
    if outer is not None and (
        scheme._fields.grouping.kind not in ("row", "run", "flat") or outer.scale_format is not None
    ):
        raise ValueError(
            f"{scheme} shares scales beyond a head's vector, but a cache needs a group such as "
            "32 or row, and one level of scales"
        )
    if scheme.scale is None and scheme.bits < 8:
        raise ValueError(
            f"{scheme} has no scales, but under 8 bits a cache needs them: add group=32"
        )
    return scheme


def _config_error() -> ValueError:
    return ValueError(
        "this model has layers other than plain attention, which QuantizedCache must know of: pass "
        "config=model.config"
    )


def _encoder_decoder_error() -> ValueError:
    return ValueError(
        "an encoder-decoder model needs two caches: pass "
        "EncoderDecoderCache(QuantizedCache(scheme), DynamicCache())"
    )
