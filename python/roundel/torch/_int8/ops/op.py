"""An operator of a float graph, as plain data."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from roundel._arrays import Array
from roundel._int8.graph import Graph
from roundel.torch._int8.program import Call, Values
from roundel.torch._int8.tables import Table

LAYERS = ("convolution", "linear")


class Operand(NamedTuple):
    """A weight or a bias, as the run has it under `key`. With `size`, it is made a vector."""

    key: str
    size: int | None = None
    form: Literal["plain", "negated", "reciprocal", "transposed"] = "plain"

    def read(self, values: Values) -> Tensor:
        x: Tensor = values[self.key]
        if self.form == "transposed":
            return x.T
        x = x if self.size is None else x.reshape(-1).expand(self.size)
        return x if self.form == "plain" else -x if self.form == "negated" else 1 / x


@dataclass(frozen=True)
class Op:
    """A node of the float graph, or an "identity", which the library never sees."""

    kind: str
    fields: dict[str, Any] = field(default_factory=dict)
    operands: dict[str, Operand] = field(default_factory=dict)
    table: Table | None = None
    dropout: Call | None = None  # What an identity does in training.
    norm: Call | None = None  # Of a batch norm with statistics, which training may update.
    name: str = ""
    inputs: tuple[int, ...] = ()

    @property
    def constants(self) -> list[str]:
        keys = [operand.key for operand in self.operands.values()]
        return keys if self.table is None else [*keys, *self.table.constants]

    def tensors(self, values: Values) -> dict[str, Tensor]:
        found = {key: operand.read(values) for key, operand in self.operands.items()}
        if self.kind == "batch_norm":
            like = next(iter(found.values()))
            ones, zeros = torch.ones_like(like), torch.zeros_like(like)
            return {"weights": ones, "bias": zeros, "mean": zeros, "variance": ones} | found
        return found

    def add_to(self, graph: Graph, inputs: Sequence[int], values: Values) -> int:
        fields: dict[str, Any] = {
            key: x.detach().cpu().numpy() for key, x in self.tensors(values).items()
        }
        if self.table is not None:
            fields["evaluate"] = functools.partial(_evaluate, self.table, values)
        return graph.add(self.kind, inputs, name=self.name, **self.fields, **fields)


Op.__module__ = Operand.__module__ = "roundel.torch._int8.segment"  # As stored pickles have it.


def _evaluate(table: Table, values: Values, x: Array) -> Array:
    return table.entries(torch.from_numpy(x), values).detach().numpy()


def along(vector: Tensor, axis: int, x: Tensor) -> Tensor:
    """`vector`, shaped to lie along that axis of `x`."""
    return vector.reshape(-1, *(1,) * (x.ndim - 1 - axis % x.ndim))


def padded(op: Op, x: Tensor, value: float = 0.0) -> Tensor:
    pairs = zip(op.fields["pad_before"][::-1], op.fields["pad_after"][::-1], strict=True)
    sizes = [size for pair in pairs for size in pair]
    return functional.pad(x, sizes, value=value) if any(sizes) else x
