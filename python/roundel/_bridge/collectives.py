"""Small exchanges between ranks. Nothing that arrives is unpickled."""

import contextlib
import json
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from torch import distributed as dist

from roundel._bridge import private

if TYPE_CHECKING:
    Group: TypeAlias = dist.ProcessGroup
else:  # Torch can be built without it.
    Group = getattr(dist, "ProcessGroup", object)


def gather_bytes(data: bytes, group: Group, timeout: timedelta | None = None) -> list[bytes]:
    """Every rank's `data`, which may differ in length, in the order of the ranks.

    `group` may also be a bare Gloo backend. `timeout` takes the place of the group's own.
    """
    c10d: Any = dist.distributed_c10d
    device = private.object_device(group) if isinstance(group, Group) else "cpu"
    options = c10d.AllgatherOptions()
    if timeout is not None:
        options.timeout = timeout

    def gather(own: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(own, device=device) for _ in range(group.size())]
        group.allgather([parts], [own.to(device)], options).wait()
        return [part.cpu() for part in parts]

    sizes = [int(size) for size in gather(torch.tensor([len(data)]))]
    padded = np.frombuffer(data.ljust(max(*sizes, 1), b"\0"), np.uint8)
    parts = gather(torch.from_numpy(padded.copy()))
    return [part[:size].numpy().tobytes() for part, size in zip(parts, sizes, strict=True)]


def gather_json(content: object, group: Group, timeout: timedelta | None = None) -> list[Any]:
    """Every rank's `content`, as JSON has it."""
    return [json.loads(each) for each in gather_bytes(json.dumps(content).encode(), group, timeout)]


@contextlib.contextmanager
def together(group: Group | None) -> Iterator[dict[str, Any]]:
    """A block that fails on every rank of `group` if it fails on one, so that none is left waiting.

    It also fails unless all of them put the same settings, as JSON has them, in the dictionary.
    """
    settings: dict[str, Any] = {}
    if group is None:
        yield settings
        return
    if not isinstance(group, Group):
        raise TypeError(f"group must be a process group that holds this rank, not {group!r:.60}")
    try:
        yield settings
        # What JSON cannot hold must fail here, where the other ranks are told of it.
        report = {"settings": json.loads(json.dumps(settings, default=float))}
    except Exception as error:
        gather_json({"error": f"{type(error).__name__}: {error}"}, group)
        raise
    reports = gather_json(report, group)
    ranks = dist.get_process_group_ranks(group)
    for rank, each in zip(ranks, reports, strict=True):
        if "error" in each:
            raise RuntimeError(f"rank {rank} failed with {each['error']}")
    for rank, each in zip(ranks, reports, strict=True):
        for name, first in reports[0]["settings"].items():
            if (value := each["settings"].get(name)) != first:
                raise ValueError(
                    f"{name} must be the same on every rank, but rank {ranks[0]} has "
                    f"{first!r:.200} and rank {rank} has {value!r:.200}"
                )
