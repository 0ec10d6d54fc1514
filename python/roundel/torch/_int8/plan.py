"""What calibration decided, in buffers, so that it goes wherever the ranges go."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from roundel._bridge.collectives import Group, gather_bytes
from roundel.torch._int8.dynamic_layers import DynamicLayer, Scales
from roundel.torch._int8.partition import Partition
from roundel.torch._int8.splitting import split

_PLAN_VERSION = 1


class Plan(nn.Module):
    """Changes to a partition. A new plan has none: all that can be is in its int8 graphs."""

    version: Tensor
    wide: Tensor  # For each grid: whether its tensors stay in floats.
    scales: Tensor  # For each of the dynamic layers: its `Scales`, if it is in no graph.
    shifts: Tensor  # Those of each layer in turn.
    score: Tensor  # The SQNR score at calibration, and infinite before.
    blamed: Tensor  # Which of the partition's `suspects` added the most noise then, or -1.

    def __init__(self, base: Partition) -> None:
        super().__init__()
        self.base = base
        self._applied: tuple[bytes, Partition] | None = None
        terms = sum(layer.width for layer in base.dynamic_layers)
        self.register_buffer("version", torch.tensor(_PLAN_VERSION))
        self.register_buffer("wide", torch.zeros(base.grid_count, dtype=torch.bool))
        self.register_buffer("scales", torch.zeros(len(base.dynamic_layers), dtype=torch.uint8))
        self.register_buffer("shifts", torch.zeros(terms, dtype=torch.int8))
        self.register_buffer("score", torch.tensor(math.inf))
        self.register_buffer("blamed", torch.tensor(-1))

    @property
    def changes(self) -> bytes:
        """Equal for plans that give the same model."""
        buffers = (self.wide, self.scales, self.shifts)
        return b"".join(each.cpu().numpy().tobytes() for each in buffers)

    @property
    def is_empty(self) -> bool:
        return not (self.wide.any() or self.scales.any())

    @property
    def parts(self) -> Partition:
        """The partition with the changes. DDP and loaders write to the buffers unannounced."""
        if self.is_empty:
            return self.base
        changes = self.changes
        if self._applied is None or self._applied[0] != changes:
            self._applied = changes, split(self.base, self.wide.tolist(), self._layers())
        return self._applied[1]

    def _layers(self) -> list[DynamicLayer]:
        layers = self.base.dynamic_layers
        shifts = torch.split(self.shifts.cpu().clone(), [layer.width for layer in layers] or 1)
        return [
            replace(layer, scales=Scales(scales), shifts=each if each.any() else None)
            for layer, scales, each in zip(layers, self.scales.tolist(), shifts, strict=False)
        ]

    def choose(self, wide: Sequence[bool], layers: Sequence[DynamicLayer]) -> None:
        self.wide.copy_(torch.tensor(wide, dtype=torch.bool))
        start = 0
        for index, layer in enumerate(layers):
            self.scales[index] = int(layer.scales)
            shifts = 0 if layer.shifts is None else layer.shifts
            self.shifts[start : start + layer.width] = shifts
            start += layer.width

    def share(self, group: Group) -> None:
        """Take the first rank's, as float sums may differ between machines."""
        for buffer in self.buffers():
            first = gather_bytes(buffer.numpy().tobytes(), group)[0]
            buffer.numpy()[...] = np.frombuffer(first, buffer.numpy().dtype).reshape(buffer.shape)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_applied": None}

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        if (version := int(state_dict.get(f"{prefix}version", _PLAN_VERSION))) != _PLAN_VERSION:
            raise ValueError(
                f"the state_dict's plan has version {version}, but this Roundel reads version "
                f"{_PLAN_VERSION}: upgrade it"
            )
        if (scales := state_dict.get(f"{prefix}scales")) is not None and not scales.any():
            # A model that an older Roundel pickled lists fewer layers.
            for name in ("scales", "shifts"):
                state_dict[prefix + name] = torch.zeros_like(self.get_buffer(name))
        super()._load_from_state_dict(state_dict, prefix, *arguments)
