"""The part of the calibration data on which conversions are measured."""

import heapq
import io
import math
from collections import defaultdict, deque
from collections.abc import Iterator
from hashlib import sha256
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from roundel._arrays import Array
from roundel._bridge.collectives import Group, gather_bytes
from roundel.torch._int8.partition import Partition
from roundel.torch._int8.program import Values

_FEWEST, _MOST = 8, 256
_RECENT_BATCHES = 2  # An epoch's last may hold a single sample.
# How many values the model may compute, over the sample and over a batch.
_SAMPLE_VALUES, _BATCH_VALUES = 1 << 29, 1 << 26


def _bytes(x: Tensor, rows: int) -> Array:
    dense = x.flatten().clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8).numpy().reshape(rows, -1)


def _has_nan(x: Tensor) -> bool:
    return bool(x.isnan().any())


class Sample:
    """The samples with the least hashes: an even draw, whatever their order, batches or ranks.

    A pickle holds none of them, so that a saved model does not hand out the user's data.
    """

    def __init__(self, parts: Partition) -> None:
        inputs = parts.program.signature.inputs
        self._batched = [key for key, each in inputs.items() if None in each.shape]
        self._shared = [key for key in inputs if key not in self._batched]
        taken = sum(math.prod(filter(None, each.shape)) for each in inputs.values())
        size = max(parts.size, taken, 1)
        self._count = min(max(_SAMPLE_VALUES // size, _FEWEST), _MOST)
        self._batch_size = max(_BATCH_VALUES // size, 2)
        self._rows: dict[bytes, Values] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rows": {}}

    def __deepcopy__(self, memo: object) -> Self:
        return self  # It does not change once calibration is over.

    def add(self, inputs: Values) -> None:
        inputs = {key: x.detach().cpu() for key, x in inputs.items()}
        if not (count := len(inputs[self._batched[0]])):
            return
        shared = {key: inputs[key].clone() for key in self._shared}
        suffix = sha256(b"".join(_bytes(x, 1).tobytes() for x in shared.values())).digest()
        rows = np.hstack([_bytes(inputs[key], count) for key in self._batched])
        found = {sha256(row).digest() + suffix: index for index, row in enumerate(rows)}
        for name in heapq.nsmallest(self._count, found.keys() - self._rows.keys()):
            row = {key: inputs[key][found[name]].clone() for key in self._batched}
            self._rows[name] = row | shared
        self._trim()

    def merge(self, group: Group) -> None:
        """Take in the samples of the other ranks, which do the same."""
        file = io.BytesIO()
        torch.save({name.hex(): row for name, row in self._rows.items()}, file)
        for data in gather_bytes(file.getvalue(), group):
            rows = torch.load(io.BytesIO(data), weights_only=True)
            self._rows |= {bytes.fromhex(name): row for name, row in rows.items()}
            self._trim()

    def _trim(self) -> None:
        self._rows = {name: self._rows[name] for name in sorted(self._rows)[: self._count]}

    def __iter__(self) -> Iterator[Values]:
        """New batches, each of samples that came with the same inputs without a batch axis."""
        groups = defaultdict(list)
        for name, row in self._rows.items():
            groups[name[len(name) // 2 :]].append(row)
        for rows in groups.values():
            for start in range(0, len(rows), self._batch_size):
                chosen = rows[start : start + self._batch_size]
                batch = {key: torch.stack([row[key] for row in chosen]) for key in self._batched}
                yield batch | {key: rows[0][key].clone() for key in self._shared}


class Recent:
    """The latest batches, which serve if calibration left no sample. They are never pickled."""

    def __init__(self, *batches: Values) -> None:
        self._batches = deque(batches, maxlen=_RECENT_BATCHES)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Recent, ()

    def __deepcopy__(self, memo: object) -> "Recent":
        return Recent(*self._batches)

    def add(self, inputs: Values) -> None:
        self._batches.append({key: x.detach().clone() for key, x in inputs.items()})

    def sample(self, parts: Partition) -> Sample:
        """From the batches that are of use: not all zeros, and without a NaN."""
        sample = Sample(parts)
        for batch in self._batches:
            if any(x.any() for x in batch.values()) and not any(map(_has_nan, batch.values())):
                sample.add(batch)
        return sample
