"""Replicas round alike only under one seed, whatever seed each rank was given.

They agree through the job's store. A collective would hang a rank whose optimizer has no peers.
"""

import hashlib
import time
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from roundel._bridge import private
from roundel._bridge.tensors import draw_seed
from roundel.torch.optim import _ranks

_SAMPLE = 1024
# Seconds. A replica has just summed its gradients with rank 0, so is not far ahead.
_PATIENCE = 10.0
_DONE = "done"
_WITHOUT_A_STORE = ("mpi", "fake")


def _has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def _store() -> Any:
    return private.default_store()


def _key(*facts: object) -> str:
    return f"roundel/seed/{hashlib.sha256(repr(facts).encode()).hexdigest()}"


def _next_key(*facts: object) -> str:
    """The same on all ranks for their first call with these facts, for their second, and so on."""
    key = _key(*facts)
    return f"{key}/{_store().add(f'{key}/calls/{dist.get_rank()}', 1)}"


def _parameters(groups: Iterable[dict[str, Any]]) -> list[Tensor]:
    return [p for group in groups for p in group["params"]]


def _marks(gradients: Sequence[Tensor]) -> list[object]:
    """What replicas know each other by. One that matches is enough.

    Some parameters may be a rank's own, and zeros are alike in runs that have nothing in common.
    """
    telling = [g for g in map(_ranks.local, gradients) if g.to_dense().any()]
    if not telling:
        return [("zeros", [g.shape for g in gradients])]
    chosen = telling[0], telling[len(telling) // 2], telling[-1], max(telling, key=Tensor.numel)
    values = [g.to_dense().flatten() for g in dict.fromkeys(chosen)]
    return [(len(v), v[:_SAMPLE].tolist(), v.abs().max().item()) for v in values]


class Agreement:
    """Replicas know each other by their first gradients, and take the seed of the first to step.

    So that a run repeats, they let rank 0 go first if it has an optimizer like theirs.
    """

    def __init__(self, owner: object, groups: Sequence[dict[str, Any]], seed: int) -> None:
        self._owner = type(owner).__name__
        self._keys: list[str] = []
        if _has_peers() and dist.get_backend() not in _WITHOUT_A_STORE:
            # Rank 0's with the same number, and its latest, in case it has built more of them.
            facts = self._owner, [p.shape for p in _parameters(groups)]
            self._keys = [_next_key(*facts), _key(*facts)]
            self._announce(str(seed))

    def _announce(self, news: str) -> None:
        for key in self._keys if dist.get_rank() == 0 else ():
            _store().set(key, news)

    def _wait_for_rank_0(self, seed: int, marks: list[str]) -> None:
        store, end = _store(), time.monotonic() + _PATIENCE
        for key in self._keys if dist.get_rank() != 0 else ():
            while store.check([key]) and store.get(key).decode() not in (str(seed), _DONE):
                if store.check(marks) or time.monotonic() > end:
                    return
                time.sleep(0.01)

    def settle(self, groups: Sequence[dict[str, Any]], seed: int) -> int | None:
        """The seed to step with, or None while there is no gradient."""
        parameters = _parameters(groups)
        gradients = [p.grad for p in parameters if p.grad is not None]
        if not gradients:
            return None
        if not _has_peers():
            return seed
        if dist.get_backend() in _WITHOUT_A_STORE:
            return _ranks.JOB_SEED
        marks = [_next_key(self._owner, mark) for mark in _marks(gradients)]
        # Before, so that a mesh has one seed to propose, and after, in case it has replicas itself.
        seed = _of_the_first_rank(seed, parameters)
        self._wait_for_rank_0(seed, marks)
        for mark in marks:
            seed = int(_store().compare_set(mark, "", str(seed)))
        self._announce(_DONE)
        return _of_the_first_rank(seed, parameters)


class Seeded(Optimizer):
    """An optimizer's seed: 0 in a job if it was drawn, and the replicas' if it was given."""

    _seed: int
    _seed_is_drawn = False
    _agreement: Agreement | None = None

    def _start_seed(self, seed: int | None) -> None:
        self._seed, self._seed_is_drawn = draw_seed() if seed is None else seed, seed is None
        self._agreement = None if seed is None else Agreement(self, self.param_groups, seed)
        self._drop_drawn_seed()

    def _drop_drawn_seed(self) -> None:
        if self._seed_is_drawn and _ranks.in_job():
            self._seed, self._seed_is_drawn = _ranks.JOB_SEED, False

    def _settle_seed(self) -> bool:
        """Before each step. True at the one where the replicas agree."""
        self._drop_drawn_seed()
        if self._agreement is None:
            return False
        if (seed := self._agreement.settle(self.param_groups, self._seed)) is None:
            return False
        self._seed, self._agreement = seed, None
        return True


def _of_the_first_rank(seed: int, parameters: Sequence[Tensor]) -> int:
    """The ranks of a mesh have unlike gradients, but may share some values, and step together."""
    for mesh in dict.fromkeys(p.device_mesh for p in parameters if _ranks.is_distributed(p)):
        digits = torch.tensor(list(seed.to_bytes(8)), device=mesh.device_type)
        for axis in range(mesh.ndim):
            dist.broadcast(digits, group=mesh.get_group(axis), group_src=0)
        seed = int.from_bytes(digits.tolist())
    return seed
