"""Packed weights that a device_map sends to the disk, where accelerate keeps only plain tensors."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from roundel.torch._inference.storage import Storage
from roundel.torch._inference.tensor import QuantizedTensor
from roundel.torch._survey import slots_of


def spread(name: str, weight: QuantizedTensor) -> dict[str, Tensor]:
    """The tensors to offload in place of a weight."""
    return {f"{name}.{key}": part for key, part in weight._storage.weights.parts().items()}


class _Fetcher(Mapping[str, Tensor]):
    """Stands in for the `weights_map` of one module's hook."""

    def __init__(self, inner: Any, packed: Mapping[str, tuple[str | None, QuantizedTensor]]):
        self.inner, self.packed = inner, packed

    def __getitem__(self, key: str) -> Tensor:
        if key not in self.packed:
            plain: Tensor = self.inner[key]
            return plain
        name, like = self.packed[key]
        if name is None:
            return like
        weights = like._storage.weights
        parts = {part: self.inner.dataset[f"{name}.{part}"] for part in weights.parts()}
        return like._like(Storage(weights._replace(**parts), like.activations))

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self.inner, *self.packed]))

    def __len__(self) -> int:
        return sum(1 for _ in self)


def connect(model: nn.Module, homes: Mapping[str, tuple[str | None, QuantizedTensor]]) -> None:
    """Have accelerate's hooks fetch each weight: from the parts under a name, or else as it is."""
    for prefix, module in model.named_modules():
        if getattr(hook := getattr(module, "_hf_hook", None), "offload", False):
            assert hook is not None
            start = f"{prefix}." * bool(prefix)
            names = (slot.name for slot in slots_of(module))
            if own := {name: homes[start + name] for name in names if start + name in homes}:
                hook.weights_map = _Fetcher(hook.weights_map, own)
