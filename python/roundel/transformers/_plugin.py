"""What `roundel.torch` calls when it meets a model of transformers."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from roundel._plan.rules import Schemes
from roundel._scheme import Scheme
from roundel.io.entries import Entry, Model
from roundel.torch._inference.tensor import QuantizedTensor
from roundel.torch._inference.transformers_plugin import TransformersPlugin
from roundel.transformers import _building, _conversion, _marks
from roundel.transformers._config import RoundelConfig
from roundel.transformers._conv1d import QuantizedConv1D
from roundel.transformers._quantizer import RoundelQuantizer


class Plugin(TransformersPlugin):
    packed_conv1d = QuantizedConv1D

    def build(self, stored: Model) -> nn.Module:
        try:
            model: nn.Module = _building.build(stored, buffers=True)
        except _building.UnknownModelError as error:
            raise ValueError(f"{error}, so pass a model to fill") from error
        return model

    def rename(self, model: nn.Module, names: Iterable[str]) -> dict[str, str]:
        return {name: target for name, (target, _) in _conversion.targets(model, names, []).items()}

    def convert(self, model: nn.Module, entries: Sequence[Entry]) -> list[tuple[Entry, str]]:
        made = _conversion.to_model(model, entries, _conversion.transforms_of(model))
        return [(each.entry, each.sources[0]) for each in made]

    def mark(
        self,
        model: nn.Module,
        weights: Schemes,
        activations: str | Scheme | None,
        skip: str | Iterable[str],
    ) -> None:
        _marks.mark(model, RoundelQuantizer(RoundelConfig(weights, activations, skip)))

    def mark_loaded(self, model: nn.Module, settings: dict[str, Any] | None) -> None:
        if settings is None:
            named = model.named_parameters()
            config = RoundelConfig(
                {n: p.scheme for n, p in named if isinstance(p, QuantizedTensor)}
            )
        else:
            config = RoundelConfig.from_dict(settings)
        _marks.mark(model, RoundelQuantizer(config))

    def unmark(self, model: nn.Module) -> None:
        _marks.unmark(model)

    def writes(self, model: Any) -> bool:
        return _building.is_causal(model)

    def tokenizer(self, model: Any) -> Any:
        return _building.tokenizer_beside(model)
