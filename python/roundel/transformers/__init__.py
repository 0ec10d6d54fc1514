"""Importing this teaches transformers to quantize with Roundel, and to load what Roundel saved.

>>> model = AutoModelForCausalLM.from_pretrained(name, quantization_config=RoundelConfig("nf4"))
"""

from roundel.torch._pretrained.config import RoundelConfig
from roundel.torch._pretrained.quantizer import RoundelQuantizer as _RoundelQuantizer  # noqa: F401

__all__ = ["RoundelConfig"]
