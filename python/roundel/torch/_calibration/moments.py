"""Sums over tokens of products of a layer's inputs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from roundel._matmul import matmul
from roundel._round import quantize
from roundel._scheme import Scheme

_TOKENS, _COLUMNS, _GRAIN = 2048, 512, 32
_OPERANDS = Scheme("int8:group=row")


class Inputs:
    """The rows that a layer multiplied, in batches.

    A few tokens, such as the first, have inputs a thousand times those of the others, and would be
    all that the sums saw, so those above the median norm are scaled down to it. On the CPU the sums
    take int8 operands: that is about twice as fast, and their noise is far below the damping.
    """

    def __init__(self, batches: Sequence[Tensor]) -> None:
        norms = [torch.linalg.vector_norm(x.float(), dim=1) for x in batches]
        every = torch.cat(norms)
        if not every.isfinite().all():
            raise ValueError("its inputs are not finite on the calibration data")
        self.count, self.width = int(every.count_nonzero()), batches[0].shape[1]
        self.unit = float(every[every > 0].median()) if self.count else 1.0
        """What the inputs are measured in, which keeps their squares within float32."""
        self._weights = [1 / norm.clamp(min=self.unit) for norm in norms]
        self._device = every.device
        self._panels = [
            list(map(_operand, torch.split(x, _COLUMNS))) for x in self._columns(batches)
        ]

    def _columns(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        """Weighted, with a token in each column, some thousands at a time."""
        pieces: list[Tensor] = []
        for batch, weights in zip(batches, self._weights, strict=True):
            for x, weight in zip(
                torch.split(batch, _TOKENS), torch.split(weights, _TOKENS), strict=True
            ):
                if sum(map(len, pieces)) + len(x) > _TOKENS:
                    yield _joined(pieces)
                pieces.append(x.float() * weight[:, None])
        yield _joined(pieces)

    def hessian(self) -> Tensor:
        """X'X."""
        total = torch.zeros(self.width, self.width, device=self._device)
        starts = range(0, self.width, _COLUMNS)
        for panels in self._panels:
            for top, (left, _) in zip(starts, panels, strict=True):
                for first, (_, right) in zip(range(0, top + 1, _COLUMNS), panels, strict=False):
                    total[top : top + _COLUMNS, first : first + _COLUMNS] += _product(left, right)
        for top in starts:
            total[:top, top : top + _COLUMNS] = total[top : top + _COLUMNS, :top].T
        return total

    def times(self, others: Iterable[Tensor], width: int) -> Tensor:
        """Z'X, for batches Z of the same tokens and of this width."""
        total = torch.zeros(width, self.width, device=self._device)
        for z, panels in zip(self._columns(others), self._panels, strict=True):
            left = quantize(z, _OPERANDS) if z.is_cpu else z
            for part, (_, right) in zip(torch.split(total, _COLUMNS, 1), panels, strict=True):
                part.add_(_product(left, right))
        return total


def _joined(pieces: list[Tensor]) -> Tensor:
    """It empties `pieces`."""
    count = sum(map(len, pieces))
    if missing := -count % _GRAIN if count else _GRAIN:
        pieces.append(pieces[0].new_zeros(missing, pieces[0].shape[1]))
    joined = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
    pieces.clear()
    return joined.T


def _operand(x: Tensor) -> tuple[Any, Any]:
    """For the left of a product, and for the right."""
    if not x.is_cpu:
        return x, x
    packed = quantize(x, _OPERANDS)
    return packed, packed.to_layout("prepared")


def _product(left: Any, right: Any) -> Any:
    return left @ right.T if isinstance(left, Tensor) else matmul(left, right)


def project(batches: Iterable[Tensor], weight: Tensor) -> Iterator[Tensor]:
    """Each batch times the transpose of `weight`, about as exactly as the sums."""
    right = _operand(_joined([weight.T]))[1]
    for x in batches:
        padded = _joined([x.float().T])
        yield _product(quantize(padded, _OPERANDS) if x.is_cpu else padded, right)
