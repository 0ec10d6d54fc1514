"""What this layer needs of `roundel.transformers`, which lies above it and implements it.

The plugin is loaded by name when a model of transformers is first met. So such a model works with
`save_pretrained`, peft and Trainer whether or not the user imported `roundel.transformers`, and any
other model never pays for importing transformers.
"""

import functools
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from roundel._plan.rules import Schemes
from roundel._scheme import Scheme
from roundel.io.entries import Entry, Model
from roundel.torch._survey import is_pretrained

_IMPLEMENTATION = "roundel.transformers._plugin:Plugin"


class TransformersPlugin(ABC):
    """Building, filling and marking the models of transformers."""

    packed_conv1d: type[nn.Module]
    """The class of a `Conv1D` whose weight is packed."""

    @abstractmethod
    def build(self, stored: Model) -> nn.Module:
        """The model that config.json describes, with its parameters on the meta device."""

    @abstractmethod
    def rename(self, model: nn.Module, names: Iterable[str]) -> dict[str, str]:
        """The model's name for each tensor, with or without the base model's prefix."""

    @abstractmethod
    def convert(self, model: nn.Module, entries: Sequence[Entry]) -> list[tuple[Entry, str]]:
        """The entries renamed, joined and split as by `from_pretrained`; each with its source."""

    @abstractmethod
    def mark(
        self,
        model: nn.Module,
        weights: Schemes,
        activations: str | Scheme | None,
        skip: str | Iterable[str],
    ) -> None:
        """Make a model that `quantize_model` packed like one that `from_pretrained` gave."""

    @abstractmethod
    def mark_loaded(self, model: nn.Module, settings: dict[str, Any] | None) -> None:
        """Likewise for `load_model`, with the quantization_config of its config.json, if any."""

    @abstractmethod
    def unmark(self, model: nn.Module) -> None:
        """Undo either."""

    @abstractmethod
    def writes(self, model: nn.Module) -> bool:
        """Whether it is a causal language model."""

    @abstractmethod
    def tokenizer(self, model: nn.Module) -> Any:
        """The one that lies with the files that the model came from, or None."""


@functools.cache
def load() -> TransformersPlugin:
    """Import transformers, and with it the plugin."""
    plugin: TransformersPlugin = pkgutil.resolve_name(_IMPLEMENTATION)()
    return plugin


def load_for(model: nn.Module) -> TransformersPlugin | None:
    """None unless `model` is, or holds, a model of transformers."""
    return load() if any(map(is_pretrained, model.modules())) else None
