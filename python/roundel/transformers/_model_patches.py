"""The one place that patches transformers: four methods of `PreTrainedModel`, for marked models.

`HfQuantizer` has no hook that sees the directory of a save, that counts a model's bytes or that
allows a cast. Nor can the one model be given the methods:

- As attributes, they would either keep the model alive in a cycle, or lose it in the middle of
  `from_pretrained(name).half()`.
- With a subclass, transformers would no longer find `model.__class__` in its tables. Its
  text-to-audio pipeline would then load no vocoder.
"""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedModel

from roundel.io import directory
from roundel.io.output import atomic
from roundel.torch._inference.saving import check_not_source
from roundel.transformers._marks import is_marked

_usual_save = PreTrainedModel.save_pretrained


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
    if not path.exists():
        return None
    status = path.stat()
    return status.st_ino, status.st_mtime_ns


def _override(name: str, own: Callable[..., Any], *arguments: str) -> None:
    """`own` relies on the method's first `arguments`, after `self`."""
    usual: Any = getattr(PreTrainedModel, name, None)
    if (
        usual is None
        or tuple(inspect.signature(usual).parameters)[1:][: len(arguments)] != arguments
    ):
        raise ImportError(
            f"transformers {transformers.__version__} has changed PreTrainedModel.{name}, which "
            "Roundel extends: upgrade Roundel, or install an earlier transformers"
        )

    @functools.wraps(usual)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (own if is_marked(self) else usual)(self, *args, **kwargs)

    setattr(PreTrainedModel, name, method)


def install() -> None:
    """Models that Roundel did not quantize behave as before."""
    _override("save_pretrained", _save_pretrained, "save_directory")
    # transformers counts packed weights as floats, and refuses these casts.
    _override("get_memory_footprint", _memory_footprint, "return_buffers")
    _override("half", nn.Module.half)
    _override("float", nn.Module.float)
