"""The model that a directory's config.json describes, with no weights."""

import threading
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from roundel._bridge.tensors import torch_dtype
from roundel.io import directory, own_config, transformers_view
from roundel.io.entries import FLOAT_DTYPES, Model
from roundel.io.transformers_logs import quietly

_library: Any = transformers  # Its loaders are not typed.


class UnknownModelError(ValueError):
    """transformers has no code for a model, which brings its own."""


def build(stored: Model, *, buffers: bool) -> Any:
    """Its parameters are on the meta device, and unless `buffers`, so are those."""
    try:
        with transformers_view.view_of(stored) as readable, torch.random.fork_rng([]):
            return _from_config(readable, stored, buffers)
    except (ImportError, MemoryError, ValueError):
        raise
    except Exception as error:  # Each architecture has its own ways to fail.
        reason = " ".join(str(error).split())
        raise ValueError(
            f"transformers cannot build a model from its configuration: {reason:.300}"
        ) from error


def tokenizer(stored: Model) -> Any:
    """The model's tokenizer."""
    if stored.companions is not None and (lacking := stored.shards[0].left_out):
        raise ValueError(f"transformers cannot be given {lacking[0]}")
    with transformers_view.view_of(stored, tokenizer=True) as readable:
        try:
            found = _library.AutoTokenizer.from_pretrained(
                readable, local_files_only=True, trust_remote_code=False
            )
        except MemoryError:
            raise
        except Exception as error:  # Each tokenizer has its own ways to fail.
            reason = " ".join(str(error).split())
            raise ValueError(f"transformers cannot read its tokenizer: {reason:.300}") from error
    if len(found) <= len(found.all_special_ids):
        raise ValueError("it holds no tokenizer files")
    return found


def tokenizer_beside(model: Any) -> Any:
    """The tokenizer of a loaded model's directory or hub name. None if it has none that fits."""
    if not model.name_or_path:
        return None
    try:
        with quietly():
            found = _library.AutoTokenizer.from_pretrained(
                model.name_or_path, trust_remote_code=False
            )
    except (OSError, ValueError):
        return None
    fits = len(found.all_special_ids) < len(found) <= model.config.get_text_config().vocab_size
    return found if fits else None


def is_causal(model: Any) -> bool:
    """transformers will build an encoder as a causal model, which then sees the answers."""
    if not (hasattr(model, "can_generate") and model.can_generate()):
        return False
    config = model.config
    is_encoder = type(config) in _library.MODEL_FOR_MASKED_LM_MAPPING
    return not (config.is_encoder_decoder or (is_encoder and not getattr(config, "is_decoder", 0)))


def _from_config(path: Path, stored: Model, buffers: bool) -> Any:
    named = (directory.read_config(path) or {}).get("model_type")
    if not isinstance(named, str) or named not in _library.CONFIG_MAPPING:
        raise UnknownModelError(f"transformers has no model_type {named!r:.60}")
    config = _library.AutoConfig.from_pretrained(path, trust_remote_code=False)
    config.name_or_path = stored.path
    vars(config).pop(own_config.KEY, None)
    own_config.remove_guard(vars(config))
    name: Any = (config.architectures or [None])[0]
    kind: Any = getattr(_library, name, None) if isinstance(name, str) else None
    if not (isinstance(kind, type) and issubclass(kind, _library.PreTrainedModel)):
        raise UnknownModelError(f"transformers has no architecture {name!r:.60}")
    floats = (entry.dtype for entry in stored.entries if entry.dtype.name in FLOAT_DTYPES)
    dtype = config.dtype or torch_dtype(next(floats, np.dtype(np.float32)))
    with _meta_parameters() if buffers else torch.device("meta"):
        model = getattr(_library, name)._from_config(config, dtype=dtype)
    if buffers and model.can_generate() and (path / directory.GENERATION_CONFIG).is_file():
        model.generation_config = _library.GenerationConfig.from_pretrained(path)
    return model.eval()


def _meta_parameters() -> Any:
    """A parameter is dropped before it is initialised, so its pages are never touched."""
    builder = threading.get_ident()

    def to_meta(module: nn.Module, key: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or threading.get_ident() != builder:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    return register_module_parameter_registration_hook(to_meta)
