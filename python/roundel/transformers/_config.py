"""The `quantization_config` of a model."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from roundel._plan import rules
from roundel._scheme import Scheme
from roundel.io import own_config


@register_quantization_config(own_config.METHOD)
class RoundelConfig(QuantizationConfigMixin):
    """Has `from_pretrained` quantize each weight as it loads it.

    The arguments are those of `roundel.torch.quantize_model`, and give the same model, with one
    exception. On the CPU, a Llama model whose linear layers all get 4-bit integers or `mxfp4` has
    "int8:group=32" activations by default, which is faster and adds 2% or less to its KL
    divergence. `activations=False` keeps them in floats.
    """

    __module__ = "roundel.transformers"  # Pickles name the public path.

    def __init__(
        self,
        weights: str | Scheme | Mapping[str, str | Scheme | None],
        activations: str | Scheme | Literal[False] | None = None,
        skip: str | Iterable[str] = (),
    ) -> None:
        if isinstance(skip, Iterable):
            skip = [skip] if isinstance(skip, str) else list(skip)
        rules.parse(weights, skip)
        self.quant_method = own_config.METHOD  # type: ignore[assignment]
        self.weights: Any = (
            {pattern: text and str(text) for pattern, text in weights.items()}
            if isinstance(weights, Mapping)
            else str(weights)
        )
        is_scheme = activations is not None and activations is not False
        self.activations: Any = str(Scheme(activations)) if is_scheme else activations  # type: ignore[arg-type]
        self.skip = skip

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RoundelConfig) and self.to_dict() == other.to_dict()

    def to_dict(self) -> dict[str, Any]:
        """Patterns are a list of pairs, since transformers sorts the keys of a dictionary."""
        weights = self.weights
        pairs = [list(pair) for pair in weights.items()] if isinstance(weights, dict) else weights
        return own_config.settings(pairs, self.activations, list(self.skip))

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        """The inverse of `to_dict`."""
        own_config.check_version(config_dict.get("version", own_config.CONFIG_VERSION))
        weights: Any = config_dict.get("weights")
        weights = dict(weights) if isinstance(weights, list) else weights
        config = cls(weights, config_dict.get("activations"), config_dict.get("skip") or ())
        return (config, kwargs) if return_unused_kwargs else config
