"""Choosing the reader of another tool's checkpoint, and refusing one that has none."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from roundel.io import directory
from roundel.io.entries import Model, naming
from roundel.io.foreign import awq, bitsandbytes, compressed_tensors_reader, fp8, gptq, mxfp4, signs
from roundel.io.foreign.arrays import Arrays, Settings
from roundel.io.formats import model_json

_CONFIG_KEY = "quantization_config"
_OWN_METHOD = "roundel"

# Each turns the arrays of every quantized layer into one entry, by its quant_method.
READERS: dict[str, Callable[[Arrays, Settings], None]] = {
    "awq": awq.claim,
    "bitsandbytes": lambda arrays, _: bitsandbytes.claim(arrays, arrays.config),
    "compressed-tensors": compressed_tensors_reader.claim,
    "fp8": fp8.claim,
    "gptq": gptq.claim,
    "mxfp4": mxfp4.claim,
    "mxfp8": fp8.claim,
}


def decode(model: Model) -> Model:
    """Gather the arrays of each foreign weight into one entry, named as in the float model."""
    config = directory.read_config(model.path) or {}
    with naming(model.path):
        found = _in_config(config) or _in_own_file(model)
        if found is None or found[0] == _OWN_METHOD:
            return model
        method, settings = found
        if method not in READERS:
            raise _unread(f"it is quantized by the method {method!r:.60}")
        arrays = Arrays(model, config)
        READERS[method](arrays, settings)
        _check_all_claimed(arrays, method)
    plain = {
        key: _without_settings(value) if isinstance(value, dict) else value
        for key, value in _without_settings(config).items()
    }
    return replace(model, shards=arrays.shards(), config=plain, activations=arrays.activations)


def check_not_foreign(model: Model) -> None:
    """Refuse a model that holds the raw parts of quantized weights, which are not weights."""
    if (sign := signs.find(model.entries)) is None:
        return
    if sign.method is None:
        subject, advice = "an unknown method", _what_is_read()
    elif sign.method in READERS:
        subject = f"the method {sign.method!r}"
        advice = f"give the model's directory, with the {_CONFIG_KEY} in its config.json"
    else:
        subject, advice = f"the method {sign.method!r}", _what_is_read()
    with naming(model.path):
        raise ValueError(
            f"it is already quantized, since {sign.name!r} is part of a weight under {subject}; "
            f"{advice}"
        )


def _what_is_read() -> str:
    return f"Roundel reads only {', '.join(READERS)}"


def _unread(what: str) -> ValueError:
    return ValueError(f"{what}, but {_what_is_read()}")


def _without_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key != _CONFIG_KEY}


def _in_config(config: Mapping[str, Any]) -> tuple[str, Settings] | None:
    """Give the method and the settings that config.json states, if it states any."""
    # MLX may also write a quantization_config, even that of the model that it converted.
    if isinstance(mlx := config.get("quantization"), dict) and "bits" in mlx:
        raise _unread("it is quantized by MLX (the key 'quantization' in config.json)")
    settings = config.get(_CONFIG_KEY)
    for part, inner in config.items():
        nested = inner.get(_CONFIG_KEY) if isinstance(inner, dict) else None
        if nested and nested != settings:
            raise ValueError(
                f"its {part:.60} has a {_CONFIG_KEY} of its own ({_method(nested)!r:.60}), but "
                "only one at the top of config.json is read"
            )
    if settings:
        return _method(settings), settings
    if isinstance(old := config.get("compression_config"), dict) and "quant_method" in old:
        raise ValueError(
            f"it has a compression_config ({_method(old)!r:.60}), but only a {_CONFIG_KEY} is read"
        )
    return None


def _method(settings: object, default: str | None = None) -> str:
    if not isinstance(settings, dict):
        raise ValueError(f"{_CONFIG_KEY} must be a JSON object, not {settings!r:.60}")
    # Older versions of transformers wrote no method for bitsandbytes, the only one they had.
    if settings.get("load_in_8bit") or settings.get("load_in_4bit"):
        default = "bitsandbytes"
    elif "quant_algo" in settings:
        default = "modelopt"
    method = settings.get("quant_method") or settings.get("method") or default
    if not isinstance(method, str):
        raise ValueError(f"{_CONFIG_KEY} must name a quant_method, but is {settings!r:.100}")
    return method.lower()


def _in_own_file(model: Model) -> tuple[str, Settings] | None:
    """Give the method and the settings that a file beside config.json states."""
    for name, method in directory.SETTINGS_FILES.items():
        # Such a file is copied along with the tokenizer's, so it may lie beside plain floats.
        if os.path.lexists(model.path / name) and signs.find(model.entries):
            settings = model_json.read(model.path / name)
            return _method(settings, method), settings
    return None


def _check_all_claimed(arrays: Arrays, method: str) -> None:
    sign = signs.find(arrays.unclaimed())
    if name := sign.name if sign else signs.stray_scale(arrays.unclaimed(), arrays.claimed):
        raise ValueError(f"the array {name!r} is part of no weight that {method!r} describes")
    if not arrays.claimed:
        raise ValueError(f"its quant_method is {method!r}, but no layer has that method's arrays")
