"""Importing this teaches transformers to quantize with Roundel, and to load what Roundel saved.

>>> model = AutoModelForCausalLM.from_pretrained(name, quantization_config=RoundelConfig("nf4"))
"""

from roundel.transformers import _experts, _model_patches  # noqa: F401
from roundel.transformers._config import RoundelConfig
from roundel.transformers._quantized_cache import QuantizedCache
from roundel.transformers._quantizer import RoundelQuantizer as _RoundelQuantizer  # noqa: F401

__all__ = ["QuantizedCache", "RoundelConfig"]

_model_patches.install()
