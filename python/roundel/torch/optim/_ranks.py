"""What the ranks of a job must agree on, and where a DTensor's local part lies in the whole."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor

from roundel._bridge import private

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

# A constant needs no message, so ranks may build and step optimizers at different times.
JOB_SEED = 0


def in_job() -> bool:
    """Whether this process is a rank, or was launched to become one of several."""
    if dist.is_available() and dist.is_initialized():
        return True
    return os.environ.get("WORLD_SIZE", "1") not in ("", "0", "1")


@contextlib.contextmanager
def generators_at(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's generators of the host and of `device`, and put them back afterwards."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    with contextlib.ExitStack() as stack:
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
            generator.manual_seed(seed)
        yield


def is_distributed(value: object) -> TypeGuard[DTensor]:
    # The module takes a second to import, and there is no DTensor without it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    return private.local_tensor(tensor) if is_distributed(tensor) else tensor


def whole(value: Any) -> Any:
    """A DTensor gathered from its ranks, or anything else as it is."""
    detached: Any = value.detach() if is_distributed(value) else None
    return value if detached is None else detached.full_tensor()


def settled_gradient(parameter: DTensor) -> Tensor:
    """The gradient, placed as its parameter is: tensor parallelism leaves some as partial sums."""
    gradient = parameter.grad
    assert is_distributed(gradient)
    if gradient.placements == parameter.placements:
        return gradient
    return gradient.redistribute(placements=parameter.placements, async_op=False)


def on_any_rank(found: bool, tensors: Iterable[Tensor]) -> bool:
    """Whether `found` holds on any rank that has a part of one of `tensors`."""
    for mesh in dict.fromkeys(t.device_mesh for t in tensors if is_distributed(t)):
        flag = torch.tensor(int(found), device=mesh.device_type)
        for axis in range(mesh.ndim):
            dist.all_reduce(flag, dist.ReduceOp.MAX, mesh.get_group(axis))
        found = bool(flag)
    return found


def _chunk(run: range, index: int, count: int) -> range:
    size = -(-len(run) // count)
    return run[index * size : (index + 1) * size]


def _cuts(tensor: DTensor) -> dict[int, int]:
    """The axis of the tensor that each axis of the mesh cuts, in the order of cutting."""
    from torch.distributed import tensor as placed

    mesh, placements = tensor.device_mesh, tensor.placements
    cuts: dict[int, int] = {}
    last: dict[int, int] = {}
    for axis in reversed(range(mesh.ndim)):
        placement: Any = placements[axis]
        if placement.is_replicate() or mesh.size(axis) == 1:
            continue
        if type(placement) is placed.Shard:
            cuts = {axis: placement.dim % tensor.ndim} | cuts
            continue
        # FSDP's strided shard cuts again what tensor parallelism, on later axes, has cut.
        split = getattr(placement, "split_factor", None)
        if split is None or split != math.prod(
            mesh.size(later) for later, cut in (cuts | last).items() if cut == placement.dim
        ):
            raise NotImplementedError(
                f"a DTensor has the placement {placement!r}, but each must be Shard, Replicate, "
                "or what fully_shard makes of those"
            )
        last[axis] = placement.dim
    return cuts | last


class Shard:
    """This rank's box of a DTensor. Making one sends nothing."""

    def __init__(self, tensor: DTensor) -> None:
        self.mesh, self.placements, self.shape = tensor.device_mesh, tensor.placements, tensor.shape
        if (coordinate := self.mesh.get_coordinate()) is None:
            raise ValueError("a parameter is a DTensor on a mesh that this rank is not part of")
        self._coordinate, self.cuts = coordinate, _cuts(tensor)
        self._runs = [range(size) for size in self.shape]
        for axis, cut in self.cuts.items():
            self._runs[cut] = _chunk(self._runs[cut], coordinate[axis], self.mesh.size(axis))
        box, found = tuple(map(len, self._runs)), tuple(local(tensor).shape)
        if box != found and not (0 in box and 0 in found):
            raise ValueError(
                f"a DTensor's local part has shape {found}, but its placements give it {box}"
            )

    @property
    def offset(self) -> int:
        """The index of the first value, for whole rows. No two boxes' indices overlap."""
        offset, before = 0, 1
        for axis, run in enumerate(self._runs):
            offset += before * run.start * math.prod(self.shape[axis + 1 :])
            before *= len(run)
        return offset

    def borders(self) -> list[int] | None:
        """The indices at which one rank's values end and another's begin, if they are rows."""
        if not self.cuts:
            return []
        if any(self.cuts.values()):
            return None
        runs = [range(self.shape[0])]
        for count in map(self.mesh.size, self.cuts):
            runs = [_chunk(run, index, count) for run in runs for index in range(count)]
        return [run.start * math.prod(self.shape[1:]) for run in runs if run and run.start]

    def part(self, values: Tensor) -> Tensor:
        """This rank's view of the whole tensor."""
        return values[tuple(slice(run.start, run.stop) for run in self._runs)]

    def spread(self, part: Tensor) -> DTensor:
        """The DTensor of which `part` is this rank's."""
        return self._tensor(part, self.placements, self.shape)

    def spread_flat(self, values: Tensor) -> DTensor:
        """A vector that every rank has, dealt out evenly."""
        from torch.distributed import tensor as placed

        run = range(len(values))
        for axis in sorted(self.cuts):
            run = _chunk(run, self._coordinate[axis], self.mesh.size(axis))
        axes = range(self.mesh.ndim)
        placements = [placed.Shard(0) if a in self.cuts else placed.Replicate() for a in axes]
        return self._tensor(values[run.start : run.stop].clone(), placements, values.shape)

    def _tensor(self, part: Tensor, placements: Any, shape: torch.Size) -> DTensor:
        from torch.distributed.tensor import DTensor

        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(part, self.mesh, placements, shape=shape, stride=stride)

    def joined(self, part: Tensor) -> Tensor:
        """All ranks' bytes. Each `part`, which may be overwritten, is zero where another is not."""
        joined = part.to(self.mesh.device_type)
        for axis in self.cuts:
            dist.all_reduce(joined, group=self.mesh.get_group(axis))
        return joined.to(part.device)

    def total(self, values: Tensor) -> Tensor:
        """The sum over the ranks with different boxes, in an order that all replicas share."""
        summed = values.to(self.mesh.device_type)
        for axis in self.cuts:
            terms = [torch.empty_like(summed) for _ in range(self.mesh.size(axis))]
            dist.all_gather(terms, summed, self.mesh.get_group(axis))
            summed = sum(terms[1:], terms[0])
        return summed.to(values.device)
