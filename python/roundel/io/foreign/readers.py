"""Choosing the reader of another tool's checkpoint."""

from dataclasses import replace

from roundel._scheme import Scheme
from roundel.io import directory
from roundel.io.entries import Model, naming
from roundel.io.foreign import bitsandbytes, compressed_tensors, compressed_tensors_reader
from roundel.io.foreign.arrays import Arrays

_CONFIG_KEY = "quantization_config"


def decode(model: Model) -> Model:
    """Gather the arrays of each foreign weight into one quantized entry, `LAYER.weight`."""
    config = directory.read_config(model.path) or {}
    settings = config.get(_CONFIG_KEY)
    if not isinstance(settings, dict):
        return model
    arrays = Arrays(model, config)
    activations: dict[str, Scheme] = {}
    # Older versions of transformers wrote no method for bitsandbytes, the only one they had.
    method = settings.get("quant_method", bitsandbytes.NAME)
    with naming(model.path):
        if method == bitsandbytes.NAME:
            bitsandbytes.claim(arrays, config)
        elif method == compressed_tensors.NAME:
            activations = compressed_tensors_reader.claim(arrays, settings)
    if not arrays.claimed:
        return model
    plain = {key: value for key, value in config.items() if key != _CONFIG_KEY}
    return replace(model, shards=arrays.shards(), config=plain, activations=activations)
