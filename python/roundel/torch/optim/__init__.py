"""Optimizers that work in narrow number formats."""

from roundel.torch.optim._classes import (
    LAMB,
    LARS,
    SGD,
    Adagrad,
    Adam,
    AdamW,
    AdEMAMix,
    Lion,
    RMSprop,
)
from roundel.torch.optim._low_precision import LowPrecision

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "AdEMAMix",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lion",
    "LowPrecision",
    "RMSprop",
]
