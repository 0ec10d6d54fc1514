"""The processes that write one output together: those of a torchrun launch, or just this one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any


class RankLostError(ConnectionError):
    """Another rank has failed or died."""


@dataclass(frozen=True)
class Ranks:
    """This process's place among the others."""

    rank: int = 0
    size: int = 1
    gather: Callable[[object], list[Any]] = lambda message: [message]

    @property
    def leads(self) -> bool:
        """Whether this is the rank that publishes and reports."""
        return self.rank == 0

    def meet(self, message: object = None) -> list[Any]:
        """Wait for all ranks, and return each one's JSON message, or raise RankLostError."""
        return self.gather(message)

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
