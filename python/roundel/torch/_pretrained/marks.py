"""The attributes by which transformers, peft and Trainer know a quantized model."""

import copy
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from roundel.io import directory, own_config
from roundel.io.output import atomic
from roundel.torch._inference.saving import check_not_source
from roundel.torch._inference.survey import is_pretrained
from roundel.torch._inference.tensor import QuantizedTensor


def _memory_footprint(model: nn.Module, return_buffers: bool = True) -> int:
    buffers = model.buffers() if return_buffers else ()
    return sum(tensor.nbytes for tensor in (*model.parameters(), *buffers))


def _save_pretrained(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    path = Path(save_directory)
    if not path.is_dir() or getattr(model, "_hf_peft_config_loaded", False):
        return _usual_save(model, save_directory, *args, **kwargs)
    check_not_source(model, path)
    for file in (path / directory.CONFIG, *path.glob(f"model*{directory.WEIGHTS_SUFFIX}*")):
        atomic.check_unprotected(file)
    # transformers leaves an earlier file beside new shards, where it would be loaded in their
    # place, and an earlier index beside a new file.
    rivals = path / directory.USUAL_WEIGHTS, path / directory.USUAL_INDEX
    before = list(map(_stamp, rivals))
    result = _usual_save(model, save_directory, *args, **kwargs)
    stale = [file for file, stamp in zip(rivals, before, strict=True) if _stamp(file) == stamp]
    if len(stale) == 1:
        stale[0].unlink(missing_ok=True)
    return result


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns


def _override(name: str, own: Callable[..., Any]) -> None:
    """For marked models only. A method in a model's own attributes would either keep the model
    alive, or lose it in the middle of `from_pretrained(name).half()`."""
    usual = getattr(PreTrainedModel, name)

    @functools.wraps(usual)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (own if _is_marked(self) else usual)(self, *args, **kwargs)

    setattr(PreTrainedModel, name, method)


_usual_save = PreTrainedModel.save_pretrained
_override("save_pretrained", _save_pretrained)
# transformers counts packed weights as floats, and refuses these casts.
_override("get_memory_footprint", _memory_footprint)
_override("half", nn.Module.half)
_override("float", nn.Module.float)


def _is_marked(model: nn.Module) -> bool:
    return bool(vars(model).get("quantization_method") == own_config.METHOD)


def _marks(quantizer: Any) -> dict[str, object]:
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
            vars(model).update(_marks(quantizer))
            if model not in inner:
                declare(model, quantizer.quantization_config)
                inner.update(model.modules())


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
        if _is_marked(model):
            for name in _marks(None):
                vars(model).pop(name, None)
            settings = vars(model.config)
            settings.pop(own_config.KEY, None)
            settings.pop("_is_quantized", None)
            own_config.remove_guard(settings)
