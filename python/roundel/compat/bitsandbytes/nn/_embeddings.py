"""Embeddings whose optimizer state stays in 32 bits."""

from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from roundel._bridge import private
from roundel.compat.bitsandbytes.optim import GlobalOptimManager


class _XavierEmbedding(torch.nn.Embedding):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._ask_for_wide_state()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._ask_for_wide_state()

    def _ask_for_wide_state(self) -> None:
        manager = GlobalOptimManager.get_instance()
        manager.register_module_override(self, "weight", {"optim_bits": 32})

    def reset_parameters(self) -> None:
        torch.nn.init.xavier_uniform_(self.weight)
        private.zero_padding_row(self)


class Embedding(_XavierEmbedding):
    """torch's Embedding, with Xavier-uniform weights and 32-bit optimizer state."""

    __module__ = "roundel.compat.bitsandbytes.nn.modules"  # Pickles name the public path.

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        device: Device = None,
    ) -> None:
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, _weight
        super().__init__(num_embeddings, embedding_dim, *options, device=device)


class StableEmbedding(_XavierEmbedding):
    """`Embedding`, followed by a LayerNorm that has a dtype of its own."""

    __module__ = "roundel.compat.bitsandbytes.nn.modules"  # Pickles name the public path.

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse, _weight
        super().__init__(num_embeddings, embedding_dim, *options, device=device, dtype=dtype)
        self.norm = torch.nn.LayerNorm(embedding_dim, device=device)

    def forward(self, input: Tensor) -> Tensor:
        normalized: Tensor = self.norm(super().forward(input).to(self.norm.weight.dtype))
        return normalized.to(self.weight.dtype)
