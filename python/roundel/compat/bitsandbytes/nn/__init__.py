"""The modules of bitsandbytes."""

from roundel.compat.bitsandbytes.nn.modules import Embedding, StableEmbedding

__all__ = ["Embedding", "StableEmbedding"]
