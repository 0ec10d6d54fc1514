"""Where bitsandbytes keeps its modules. Each kind has a file of its own here."""

from roundel.compat.bitsandbytes.nn._embeddings import Embedding, StableEmbedding
from roundel.compat.bitsandbytes.nn._linear import Linear4bit, Linear8bitLt, LinearFP4, LinearNF4
from roundel.compat.bitsandbytes.nn._parameters import Int8Params, Params4bit

__all__ = [
    "Embedding",
    "Int8Params",
    "Linear4bit",
    "Linear8bitLt",
    "LinearFP4",
    "LinearNF4",
    "Params4bit",
    "StableEmbedding",
]
