"""Settings for single parameters, which every optimizer of this package obeys."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

GROUP_KEYS = ("lr", "betas", "eps", "weight_decay", "alpha", "t_alpha", "t_beta3")
ARGS_KEYS = ("optim_bits", "min_8bit_size", "max_unorm", "skip_zeros")


class GlobalOptimManager:
    """Overrides belong to the parameter or module itself, and end with it."""

    _instance: ClassVar[GlobalOptimManager | None] = None

    def __init__(self) -> None:
        raise RuntimeError("there is one GlobalOptimManager: call get_instance()")

    @classmethod
    def get_instance(cls) -> GlobalOptimManager:
        if cls._instance is None:
            cls._instance = object.__new__(cls)
            cls._instance.initialize()
        return cls._instance

    def initialize(self) -> None:
        """Forget all overrides."""
        self._of_parameters: Any = WeakIdKeyDictionary()
        self._of_modules: Any = WeakIdKeyDictionary()

    def register_parameters(self, params: Iterable[Any]) -> None:
        """Needless here: a parameter keeps its identity, and so its overrides, when it moves."""

    def override_config(
        self,
        parameters: Tensor | Iterable[Tensor],
        key: str | None = None,
        value: Any = None,
        key_value_dict: Mapping[str, Any] | None = None,
    ) -> None:
        """Give these parameters settings of their own, as one key and value or as a dict."""
        if (key is None) == (key_value_dict is None):
            raise ValueError("pass either key and value, or key_value_dict")
        config = _checked(key_value_dict or {} if key is None else {key: value})
        for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
            self._of_parameters.setdefault(parameter, {}).update(config)

    def register_module_override(
        self, module: torch.nn.Module, param_name: str, config: Mapping[str, Any]
    ) -> None:
        """The same, for whichever tensor is that attribute when an optimizer steps."""
        if not isinstance(getattr(module, param_name, None), Tensor):
            raise ValueError(f"{type(module).__name__} has no parameter {param_name!r}")
        checked = _checked(config)
        self._of_modules.setdefault(module, {}).setdefault(param_name, {}).update(checked)

    def _overrides(self) -> dict[int, dict[str, Any]]:
        """By the id of the parameter. Its own settings win over its module's."""
        pairs = [
            (getattr(module, name, None), config)
            for module, configs in list(self._of_modules.items())
            for name, config in configs.items()
        ]
        merged: dict[int, dict[str, Any]] = {}
        for parameter, config in [*pairs, *self._of_parameters.items()]:
            if getattr(parameter, "is_leaf", False):
                merged.setdefault(id(parameter), {}).update(config)
        return merged


def _checked(config: Mapping[str, Any]) -> Mapping[str, Any]:
    for key in config:
        if key not in GROUP_KEYS + ARGS_KEYS:
            raise ValueError(
                f"{key!r} is not implemented: the settings are {', '.join(GROUP_KEYS + ARGS_KEYS)}"
            )
    return config
