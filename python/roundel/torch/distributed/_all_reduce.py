"""The mean of a bucket over the ranks, sent packed.

The bucket is cut into a chunk for each rank, its owner. Every rank sends each chunk to its owner,
who averages them and sends the mean back. A value so crosses the wire 2 (ranks - 1) times, as in a
ring all-reduce, but is rounded only twice.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch import distributed as dist

from roundel._scheme import Scheme
from roundel.torch.distributed._messages import Form, add_gradients

# Chunks are multiples of this many values, since each message pays for a flag and a last scale. A
# small bucket goes to fewer ranks, rather than to all of them in tiny messages.
GRAIN = 1024

_form = functools.lru_cache(maxsize=1024)(Form)


class Keys(NamedTuple):
    """The random bits of a bucket on one rank. Each value is rounded once there."""

    seed: int
    stream: int
    offset: int


class Average:
    """One bucket's exchange. Run `scatter`, `reduce` and `finish` in one order on every rank.

    The first two start a collective, and give the bytes that this rank sends in it.
    """

    def __init__(
        self,
        gradients: Tensor,
        residual: Tensor | None,
        scheme: Scheme,
        keys: Keys,
        group: dist.ProcessGroup,
    ) -> None:
        self.gradients = gradients.view(1, -1)
        self._keys, self._group = keys, group
        self._rank, self._ranks = group.rank(), group.size()
        self._feeds_back = residual is not None
        if residual is None:
            self._values = self.gradients.float()
        else:
            self._values = residual.view(1, -1)
            add_gradients(self.gradients, self._values)
        count = gradients.numel()
        length = max(1, -(-count // (GRAIN * self._ranks))) * GRAIN
        self._chunks = [
            (_form(scheme, min(length, count - start)), slice(start, start + length))
            for start in range(0, count, length)
        ]
        own = self._chunks[self._rank][0].size if self._rank < len(self._chunks) else 0
        sizes = [form.size for form, _ in self._chunks] + [0] * (self._ranks - len(self._chunks))
        # By rank, the bytes of its chunk and of this rank's. A rank sends itself nothing.
        self._theirs, self._ours = sizes, [own] * self._ranks
        self._theirs[self._rank] = self._ours[self._rank] = 0

    def scatter(self) -> int:
        outgoing = self._bytes(sum(self._theirs))
        for form, chunk, message in self._others(outgoing):
            self._write(form, chunk, message, 1)
        return self._exchange(outgoing, self._theirs, self._ours)

    def reduce(self) -> int:
        incoming = self._wait()
        self._mean = self._bytes(0)
        if self._rank < len(self._chunks):
            form, chunk = self._chunks[self._rank]
            share = 1 / self._ranks
            for index, message in enumerate(incoming.view(self._ranks - 1, form.size)):
                form.add(message, share, 1 if index else share, self._values[:, chunk])
            self._mean = self._bytes(form.size)
            # The owner's residual will be divided among the ranks once more.
            self._write(form, chunk, self._mean, self._ranks)
        return self._exchange(self._mean.repeat(self._ranks - 1), self._ours, self._theirs)

    def finish(self) -> None:
        """Put the mean in the bucket. An owner too takes it from the bytes that it sent."""
        for form, chunk, message in self._others(self._wait()):
            form.read(message, self.gradients[:, chunk])
        if self._rank < len(self._chunks):
            form, chunk = self._chunks[self._rank]
            form.read(self._mean, self.gradients[:, chunk])

    def _others(self, messages: Tensor) -> Iterator[tuple[Form, slice, Tensor]]:
        parts = messages.split_with_sizes(self._theirs)
        for rank, (form, chunk) in enumerate(self._chunks):
            if rank != self._rank:
                yield form, chunk, parts[rank]

    def _write(self, form: Form, chunk: slice, message: Tensor, weight: int) -> None:
        """With error feedback, leaves `weight` times the error in place of the values."""
        values, (seed, stream, offset) = self._values[:, chunk], self._keys
        form.write(message, values, seed, stream, offset + chunk.start)
        if self._feeds_back:
            form.add(message, -weight, weight, values)

    def _bytes(self, size: int) -> Tensor:
        return self.gradients.new_zeros(size, dtype=torch.uint8)

    def _exchange(self, outgoing: Tensor, sent: list[int], received: list[int]) -> int:
        self._incoming = self._bytes(sum(received))
        self._work = dist.all_to_all_single(
            self._incoming, outgoing, received, sent, self._group, async_op=True
        )
        return len(outgoing)

    def _wait(self) -> Tensor:
        incoming, work = self._incoming, self._work
        del self._incoming, self._work
        work.wait()
        return incoming
