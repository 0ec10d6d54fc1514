"""The observers of one calibration, in one process or over the ranks of a group."""

from array import array
from collections.abc import Iterable, Mapping

import numpy as np
from torch import Tensor

from roundel._bridge.collectives import Group, gather_bytes
from roundel._int8.graph import Node, Observer


class Observers:
    """One for each named tensor. Add one to `batches` after each batch.

    A moving average depends on the order of its batches, so it cannot be merged exactly. In a
    group, each rank notes its batches' extremes, and all ranks observe those in one order.
    """

    def __init__(
        self,
        names: Iterable[str],
        method: str,
        momentum: float | None,
        percentile: float | None,
        group: Group | None,
    ) -> None:
        self.batches = 0
        self._group = group
        self._replays = group is not None and method == "moving_average"
        self._observers = {
            name: Observer(method, momentum=momentum, percentile=percentile) for name in names
        }
        # For each batch: its number, its least value and its largest.
        self._extremes = {name: array("d") for name in self._observers}
        self._seen = False

    def observe(self, node: Node, x: Tensor) -> None:
        if node.name not in self._observers or not len(x):
            return
        self._seen = True
        observer = Observer() if self._replays else self._observers[node.name]
        try:
            observer.observe(x.cpu())
        except ValueError as error:
            raise ValueError(f"cannot calibrate {node.name!r}: {error}") from None
        if self._replays:
            self._extremes[node.name].extend((self.batches, *observer.range()))

    def ranges(self, unsigned: Mapping[str, bool]) -> dict[str, tuple[float, float]]:
        """Each tensor's range over the batches of all ranks. Call it once."""
        group = self._group
        if not (self._seen if group is None else any(gather_bytes(bytes(self._seen), group))):
            raise ValueError("batches holds no sample to calibrate on")
        if group is not None:
            # A tensor at a time, so that a rank holds only one histogram of each other rank's.
            for name in self._observers:
                (self._replay if self._replays else self._merge)(name, group)
        return {name: each.range(unsigned[name]) for name, each in self._observers.items()}

    def _merge(self, name: str, group: Group) -> None:
        observer = self._observers[name]
        for rank, state in enumerate(gather_bytes(observer.__getstate__(), group)):
            if rank != group.rank():
                observer.merge(state)

    def _replay(self, name: str, group: Group) -> None:
        """The first batch of each rank comes first, then the second of each, and so on."""
        noted = b"".join(gather_bytes(self._extremes[name].tobytes(), group))
        rows = np.frombuffer(noted, np.float64).reshape(-1, 3)
        for row in rows[rows[:, 0].argsort(kind="stable")]:
            self._observers[name].observe(row[1:])
