"""The attributes by which transformers, peft and Trainer know a quantized model."""

import copy
from typing import Any

from torch import nn

from roundel.io import own_config
from roundel.torch._inference.tensor import QuantizedTensor
from roundel.torch._survey import is_pretrained
from roundel.transformers import _fused


def is_marked(model: nn.Module) -> bool:
    return bool(vars(model).get("quantization_method") == own_config.METHOD)


def _attributes(quantizer: Any) -> dict[str, object]:
    return {
        "hf_quantizer": quantizer,
        "is_quantized": True,
        "quantization_method": own_config.METHOD,
        # prepare_model_for_kbit_training knows a fixed list of methods. Of its signs, this one has
        # no other effect.
        "hqq_quantized": True,
        # Tensors are saved as the model holds them, and so under its own names.
        "_weight_conversions": [],
    }


def is_packed(model: nn.Module) -> bool:
    """Whether any of its weights is."""
    return any(isinstance(parameter, QuantizedTensor) for parameter in model.parameters())


def mark(root: nn.Module, quantizer: Any) -> None:
    """Mark each model of transformers in `root` that has a packed weight."""
    inner: set[nn.Module] = set()
    for model in filter(is_pretrained, root.modules()):
        if is_packed(model):
            vars(model).update(_attributes(quantizer))
            if model not in inner:
                declare(model, quantizer.quantization_config)
                inner.update(model.modules())
                _fused.fuse(model)


def declare(model: Any, settings: Any) -> None:
    """Put `settings` in the model's configuration. Other models may share that, so it is copied."""
    shared, own = model.config, copy.copy(model.config)
    for module in model.modules():
        if vars(module).get("config") is shared:
            module.config = own
    own.quantization_config = settings


def unmark(root: nn.Module) -> None:
    """Undo `mark`."""
    for model in filter(is_pretrained, root.modules()):
        if is_marked(model):
            for name in _attributes(None):
                vars(model).pop(name, None)
            _fused.unfuse(model)
            settings = vars(model.config)
            settings.pop(own_config.KEY, None)
            settings.pop("_is_quantized", None)
            own_config.remove_guard(settings)
