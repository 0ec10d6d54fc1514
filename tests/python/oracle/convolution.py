"""The three matmuls of a rounded convolution, by docs/reference/rounded-matmul.md."""

from dataclasses import dataclass

import numpy as np

from .products import Accumulation, matmul


def _table(rows, columns, entry):
    """A matrix whose rows and columns are each numbered by several indices, the last fastest."""
    entries = [[entry(*row, *column) for column in np.ndindex(columns)] for row in np.ndindex(rows)]
    return np.array(entries, np.float32)


@dataclass
class Convolution:
    """`padding` is the zeros before the first row and column."""

    x: np.ndarray
    weight: np.ndarray
    error: np.ndarray
    stride: tuple
    padding: tuple
    dilation: tuple
    accumulation: Accumulation
    seed: int

    def __post_init__(self):
        self.batch, self.outputs, self.inputs = len(self.x), *self.weight.shape[:2]
        self.groups = self.x.shape[1] // self.inputs
        self.outputs //= self.groups
        self.taps = self.weight.shape[2:]

    def _pixel(self, n, channel, place, tap):
        where = np.multiply(place, self.stride) + np.multiply(tap, self.dilation) - self.padding
        inside = all(0 <= at < size for at, size in zip(where, self.x.shape[2:], strict=True))
        return self.x[n, channel, *where] if inside else 0

    def _error_reaching(self, n, channel, pixel, tap):
        moved = np.add(pixel, self.padding) - np.multiply(tap, self.dilation)
        place, between = np.divmod(moved, self.stride)
        inside = all(0 <= at < size for at, size in zip(place, self.error.shape[2:], strict=True))
        return self.error[n, channel, *place] if inside and not between.any() else 0

    def _by_group(self, operands, stream):
        """The groups' products, one above the other."""
        products = []
        for group in range(self.groups):
            a, b = operands(group * self.inputs, group * self.outputs)
            key = {"seed": self.seed, "stream": stream}
            offset = group * a.size * 16 * -(-b.shape[1] // 16)
            products.append(matmul(a, b, self.accumulation, offset=offset, **key))
        return np.concatenate(products)

    def output(self):
        size = self.error.shape[2:]

        def operands(c0, o0):
            terms = (self.inputs, *self.taps)
            return (
                _table((self.outputs,), terms, lambda o, c, u, v: self.weight[o0 + o, c, u, v]),
                _table(
                    terms,
                    (*size, self.batch),
                    lambda c, u, v, y, x, n: self._pixel(n, c0 + c, (y, x), (u, v)),
                ),
            )

        return self._by_group(operands, 0).reshape(-1, *size, self.batch).transpose(3, 0, 1, 2)

    def input_gradient(self):
        size, last = self.x.shape[2:], np.subtract(self.taps, 1)

        def operands(c0, o0):
            terms = (self.outputs, *self.taps)
            return (
                _table(
                    (self.inputs,),
                    terms,
                    lambda c, o, *back: self.weight[o0 + o, c, *(last - back)],
                ),
                _table(
                    terms,
                    (*size, self.batch),
                    lambda o, u, v, y, x, n: self._error_reaching(n, o0 + o, (y, x), last - (u, v)),
                ),
            )

        return self._by_group(operands, 4).reshape(-1, *size, self.batch).transpose(3, 0, 1, 2)

    def weight_gradient(self):
        def operands(c0, o0):
            terms = (self.batch, *self.error.shape[2:])
            return (
                _table((self.outputs,), terms, lambda o, n, y, x: self.error[n, o0 + o, y, x]),
                _table(
                    terms,
                    (*self.taps, self.inputs),
                    lambda n, y, x, u, v, c: self._pixel(n, c0 + c, (y, x), (u, v)),
                ),
            )

        products = self._by_group(operands, 5)
        return products.reshape(-1, *self.taps, self.inputs).transpose(0, 3, 1, 2)
