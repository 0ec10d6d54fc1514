"""What a scenario is given: its rank, a folder that all ranks share, and smaller worlds."""

import dataclasses
import pathlib

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh


@dataclasses.dataclass(frozen=True)
class World:
    rank: int
    size: int
    folder: pathlib.Path
    groups: dict

    def group(self, size):
        """The process group of the first `size` ranks, or None on a rank outside it."""
        return self.groups[size] if self.rank < size else None

    def mesh(self, size):
        """The same as a mesh of one dimension."""
        return DeviceMesh.from_group(self.groups[size], "cpu") if self.rank < size else None

    def assert_same(self, tensor, size=None):
        """That the first `size` ranks, which all call this, hold the same bits."""
        group = self.groups[size or self.size]
        mine = tensor.detach().contiguous().reshape(-1).view(torch.uint8)
        found = [torch.empty_like(mine) for _ in range(group.size())]
        dist.all_gather(found, mine, group=group)
        assert all(torch.equal(other, mine) for other in found), "the ranks differ"
