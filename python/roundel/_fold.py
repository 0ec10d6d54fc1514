"""How a model's weight becomes the matrix that is quantized."""

import math
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Fold:
    """A weight of `shape`, and the axes that its layer sums over.

    Those axes make the columns of the matrix and all others its rows, so a scheme's groups run
    along the sum: (1,) for a Linear, (0,) for GPT-2's Conv1D, (1, 2, 3) for a Conv2d, and (2,) or
    (1,) for a stack of experts.
    """

    shape: tuple[int, ...]
    summed: tuple[int, ...]

    @classmethod
    def transposing(cls, matrix: tuple[int, ...]) -> Self:
        """That of a weight which is the transpose of a matrix of this shape."""
        return cls(matrix[::-1], (0,))

    @property
    def order(self) -> tuple[int, ...]:
        """The weight's axes, from the slowest in the matrix to the fastest."""
        return *(axis for axis in range(len(self.shape)) if axis not in self.summed), *self.summed

    @property
    def matrix(self) -> tuple[int, int]:
        """The shape of the matrix."""
        sizes, count = [self.shape[axis] for axis in self.order], len(self.shape) - len(self.summed)
        return math.prod(sizes[:count]), math.prod(sizes[count:])

    @property
    def strides(self) -> tuple[int, ...]:
        """Those that show a dense matrix as the weight."""
        sizes = [self.shape[axis] for axis in self.order]
        return tuple(math.prod(sizes[self.order.index(a) + 1 :]) for a in range(len(self.shape)))

    @property
    def is_plain(self) -> bool:
        """Whether the weight is the matrix."""
        return len(self.shape) == 2 and self.summed == (1,)

    def to_matrix(self, weight: Any) -> Any:
        """Of an array or a tensor."""
        return weight if self.is_plain else _permute(weight, self.order).reshape(self.matrix)

    def to_weight(self, matrix: Any) -> Any:
        """The inverse of `to_matrix`."""
        if self.is_plain:
            return matrix
        order = self.order
        unfolded = matrix.reshape([self.shape[axis] for axis in order])
        return _permute(unfolded, tuple(order.index(axis) for axis in range(len(order))))


def _permute(x: Any, order: tuple[int, ...]) -> Any:
    return x.permute(order) if hasattr(x, "permute") else x.transpose(order)
