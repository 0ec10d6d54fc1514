"""What a quantized model's config.json says to transformers."""

from collections.abc import Mapping
from typing import Any

CONFIG_VERSION = 1

METHOD = "roundel"
KEY = "quantization_config"

# transformers passes over a quant_method that it does not know, and then fills the weights that it
# cannot find with random ones. It does raise on these two settings, which our quantizer removes.
# save_pretrained drops the first, and older releases lack the second.
_ADVICE = "this model is quantized: import roundel.transformers before loading it"
_FILE, _FUSIONS = "transformers_weights", "fusion_config"


def settings(
    weights: object, activations: str | None = None, skip: object = ()
) -> dict[str, object]:
    """The `quantization_config`. It records the request; the weights' files say what they hold."""
    fields = {"weights": weights, "activations": activations, "skip": skip}
    return {"quant_method": METHOD, "version": CONFIG_VERSION, **fields}


def check_version(version: object) -> None:
    """Refuse the settings of a later release."""
    if version != CONFIG_VERSION:
        raise ValueError(
            f"its {KEY} is in version {version!r:.20} of the format, but this Roundel reads "
            f"version {CONFIG_VERSION}: upgrade it"
        )


def add_guard(config: dict[str, Any]) -> None:
    """Make from_pretrained raise unless Roundel's quantizer is registered."""
    config[_FILE] = _ADVICE
    config[_FUSIONS] = {**(config.get(_FUSIONS) or {}), _ADVICE: True}


def remove_guard(config: dict[str, Any]) -> None:
    """Undo `add_guard`."""
    if config.get(_FILE) == _ADVICE:
        del config[_FILE]
    if isinstance(fusions := config.get(_FUSIONS), dict) and _ADVICE in fusions:
        config[_FUSIONS] = {name: how for name, how in fusions.items() if name != _ADVICE}
        if not config[_FUSIONS]:
            del config[_FUSIONS]


def is_ours(config: Mapping[str, Any]) -> bool:
    """Whether this is the configuration of a model that Roundel quantized."""
    if not (isinstance(found := config.get(KEY), dict) and found.get("quant_method") == METHOD):
        return False
    check_version(found.get("version"))
    return True


def quantized(config: Mapping[str, Any], asked: Mapping[str, object]) -> dict[str, Any]:
    """The configuration of a float model, for the quantized one."""
    result = {**config, KEY: asked}
    add_guard(result)
    return result


def plain(config: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `quantized`."""
    result = {key: value for key, value in config.items() if key != KEY}
    remove_guard(result)
    return result
