"""The processes that write one output together: those of a torchrun launch, or just this one."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

_JOINING = timedelta(minutes=2)
# Shares differ in length, and a rank that dies closes its connections, which ends any wait.
_WAITING = timedelta(days=7)
_MESSAGE_BYTES = 256


class RankLostError(ConnectionError):
    """Another rank has failed or died."""


@dataclass(frozen=True)
class Ranks:
    """This process's place among the others."""

    rank: int = 0
    size: int = 1
    group: Any = None

    @property
    def leads(self) -> bool:
        """Whether this is the rank that publishes and reports."""
        return self.rank == 0

    def meet(self, message: object = None) -> list[Any]:
        """Wait for all ranks, and return each one's short JSON message."""
        if self.size == 1:
            return [message]
        import torch
        from torch.distributed.distributed_c10d import AllgatherOptions  # type: ignore[attr-defined]

        text = bytearray(json.dumps(message).encode().ljust(_MESSAGE_BYTES))
        mine = torch.frombuffer(text, dtype=torch.uint8)
        messages = [torch.empty_like(mine) for _ in range(self.size)]
        options = AllgatherOptions()
        options.timeout = _WAITING
        try:
            self.group.allgather([messages], [mine], options).wait()
        except RuntimeError as error:
            raise RankLostError("another rank has stopped") from error
        return [json.loads(bytes(each.tolist())) for each in messages]

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        """Run the block on the leader before the rest, so that a refusal is given only once."""
        if not self.leads:
            self.meet()
        yield
        if self.leads:
            self.meet()

    def share(self, sizes: Sequence[int]) -> list[int]:
        """The positions of this rank's jobs: each, from the largest, goes to the least loaded."""
        loads, mine = [0] * self.size, []
        for job in sorted(range(len(sizes)), key=lambda job: -sizes[job]):
            rank = loads.index(min(loads))
            loads[rank] += sizes[job] + 1
            if rank == self.rank:
                mine.append(job)
        return sorted(mine)


def join() -> Ranks:
    """Connect to the other ranks, if torchrun started this process among several."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        return Ranks()
    import torch.distributed

    distributed: Any = torch.distributed  # Its stores and groups are only partly typed.
    try:
        store, rank, size = next(distributed.rendezvous("env://", timeout=_JOINING))
        # The launcher's store outlives a command, so each restart and each command has its keys.
        attempt = f"roundel/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}"
        prefix = f"{attempt}/command{store.add(f'{attempt}/rank{rank}', 1)}"
        store = distributed.PrefixStore(prefix, store)
        return Ranks(rank, size, distributed.ProcessGroupGloo(store, rank, size, _JOINING))
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise ConnectionError(
            f"cannot join the other ranks ({cause}); every rank must run this command, or set "
            "WORLD_SIZE=1 to run it alone"
        ) from error
