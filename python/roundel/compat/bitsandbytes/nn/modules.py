"""Where bitsandbytes keeps its modules. Each kind has a file of its own here."""

from roundel.compat.bitsandbytes.nn._embeddings import Embedding, StableEmbedding

__all__ = ["Embedding", "StableEmbedding"]
