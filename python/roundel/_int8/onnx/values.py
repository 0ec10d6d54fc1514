"""What a name in an ONNX graph stands for during an import, and one node's view of those."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from roundel._arrays import Array
from roundel._int8.graph import Graph, Grid
from roundel._int8.onnx.formulas import Term


@dataclass(frozen=True)
class Constant:
    """Known without any input. It has one array for each trial batch size, if they differ."""

    arrays: tuple[Array, ...]
    steps: Array | None = None  # Behind a DequantizeLinear: each value's scale.


@dataclass(frozen=True)
class Tensor:
    """A node's output. With `grid`, the ONNX tensor holds its codes and not its values."""

    node: int
    grid: Grid | None = None


@dataclass(frozen=True)
class Deferred:
    """Work on a node's output that its reader may absorb. Otherwise it becomes `op`."""

    source: int
    shape: tuple[int, ...]
    op: str
    fields: dict[str, Any]
    name: str
    function: Term | None = None  # If it is a function of one value.
    non_negative: bool = False


@dataclass(frozen=True)
class Flat:
    """A tensor as one row, batch and all. torch writes as_strided as a Gather from that."""

    tensor: Tensor
    maker: str


Value = Constant | Tensor | Deferred | Flat


class UnknownInputError(Exception):
    """A node reads something that a refused node would have made."""


class Names:
    """Makes names unique by numbering them."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def unique(self, wanted: str) -> str:
        """`wanted`, or else that with the next free number. It is taken from then on."""
        name = wanted
        while name in self._counts:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._counts[name] = 1
        return name


@dataclass
class Translation:
    """A float graph in the making."""

    opset: int
    # The model's own batch size; or two, which tell sizes that follow the batch from others.
    batches: tuple[int, ...]
    graph: Graph = field(default_factory=Graph)
    values: dict[str, Value] = field(default_factory=dict)
    shapes: list[tuple[int, ...]] = field(default_factory=list)
    # For each node, an ONNX tensor that holds the same values.
    tensors: dict[int, str] = field(default_factory=dict)
    names: Names = field(default_factory=Names)
    built: dict[str, int] = field(default_factory=dict)
    quantizers: dict[Tensor, int] = field(default_factory=dict)
    inputs: dict[str, int] = field(default_factory=dict)
    derived: list[onnx.NodeProto] = field(default_factory=list)

    def add(self, op: str, inputs: list[int], name: str, tensor: str | None, **fields: Any) -> int:
        """Add a node. Inputs and outputs keep their names, and the rest give way."""
        if op not in ("input", "output"):
            name = self.names.unique(name)
        index = self.graph.add(op, inputs, name=name, **fields)
        self.shapes.append(self.graph.outline(index).shape)
        if tensor is not None:
            self.tensors[index] = tensor
        return index

    def rounded(self, codes: Tensor, name: str) -> int:
        """The node that holds the values of `codes`."""
        if codes not in self.quantizers:
            index = self.add("fake_quantize", [codes.node], name, None, grid=codes.grid)
            self.quantizers[codes] = index
        return self.quantizers[codes]

    def value(self, name: str) -> Value:
        """What `name` stands for."""
        if name not in self.values:
            raise UnknownInputError
        return self.values[name]

    def tensor(self, name: str) -> Tensor:
        """`name` as a node's output."""
        value = self.value(name)
        if isinstance(value, Constant):
            raise ValueError(f"{name!r} is a constant, but must be computed from an input")
        if isinstance(value, Flat):
            raise ValueError(f"its input lost axis 0, the batch, in {value.maker!r}")
        if isinstance(value, Tensor):
            return value
        if name not in self.built:
            fields = value.fields
            if value.op == "table" and value.function is not None:
                fields = {"formula": value.function.formula(), "non_negative": value.non_negative}
            self.built[name] = self.add(value.op, [value.source], value.name, name, **fields)
        return Tensor(self.built[name])

    def floats(self, name: str) -> int:
        """The node whose values `name` holds."""
        tensor = self.tensor(name)
        if tensor.grid is not None:
            raise ValueError(f"{name!r} holds integer codes, and needs a DequantizeLinear")
        return tensor.node


class Site:
    """One ONNX node. Its inputs go by position, and a ValueError refuses it."""

    def __init__(self, translation: Translation, node: onnx.NodeProto) -> None:
        self.translation = translation
        self.node = node
        self.op: str = node.op_type
        self.name: str = node.name or next(iter(node.output), "")
        self._attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}

    def attribute(self, name: str, default: Any = None) -> Any:
        """An attribute, with text decoded."""
        value = self._attributes.get(name, default)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def require(self, name: str, expected: object) -> None:
        """Refuse an attribute that is given, and is not `expected`."""
        if (value := self.attribute(name, expected)) != expected:
            raise ValueError(f"{name} is {value!r}, but must be {expected!r}")

    def has(self, position: int) -> bool:
        """Whether an optional input is given."""
        return position < len(self.node.input) and bool(self.node.input[position])

    def value(self, position: int) -> Value:
        """An input, whatever it is."""
        return self.translation.value(self.node.input[position])

    def tensor(self, position: int = 0) -> Tensor:
        """A computed input, of values or of codes."""
        return self.translation.tensor(self.node.input[position])

    def floats(self, position: int = 0) -> int:
        """The node of a computed input of values."""
        return self.translation.floats(self.node.input[position])

    def shape(self, position: int = 0) -> tuple[int, ...]:
        """A computed input's shape, with 1 for the batch."""
        value = self.value(position)
        if isinstance(value, Deferred):
            return value.shape
        return self.translation.shapes[self.tensor(position).node]

    def known(self, position: int) -> Constant:
        """An input that depends on nothing but, perhaps, the batch size."""
        value = self.value(position)
        if not isinstance(value, Constant):
            raise ValueError(f"{self.node.input[position]!r} is computed, but must be a constant")
        return value

    def by_batch(self, position: int) -> list[tuple[int, Array]]:
        """Each trial batch size, with what an input holds at that size."""
        arrays, batches = self.known(position).arrays, self.translation.batches
        return [(batch, arrays[trial % len(arrays)]) for trial, batch in enumerate(batches)]

    def constant(self, position: int) -> Array:
        """A constant input."""
        arrays = self.known(position).arrays
        if len(arrays) > 1:
            raise ValueError(f"{self.node.input[position]!r} depends on the batch size")
        return arrays[0]

    def integers(self, name: str, position: int) -> list[int] | None:
        """A list that is an attribute in early opsets and an input in later ones."""
        given = self.constant(position) if self.has(position) else self.attribute(name)
        return None if given is None else [int(item) for item in np.ravel(given)]

    def axis(self, axis: int, rank: int | None = None) -> int:
        """An axis other than the batch, counted from the front."""
        rank = rank or len(self.shape())
        if not -rank <= axis < rank:
            raise ValueError(f"axis {axis} is not one of {rank}")
        if axis % rank == 0:
            raise ValueError("it works along axis 0, which must stay the batch")
        return axis % rank

    def add(self, op: str, inputs: list[int], **fields: Any) -> Tensor:
        """Add a node that holds the values of this one's output."""
        return Tensor(self.translation.add(op, inputs, self.name, self.node.output[0], **fields))

    def derive(self, op: str, onnx_op: str, **fields: Any) -> int:
        """Add a node on input 1 that the model lacks, and an `onnx_op` to calibrate it with."""
        translation = self.translation
        tensor = f"{self.node.output[0]}/roundel.{onnx_op}"
        translation.derived.append(onnx.helper.make_node(onnx_op, [self.node.input[1]], [tensor]))
        return translation.add(op, [self.floats(1)], f"{self.name}/{onnx_op}", tensor, **fields)

    def move(self, op: str, *sources: Tensor, output: int = 0, **fields: Any) -> Tensor:
        """Add a node that works on values and on codes alike."""
        grid = sources[0].grid
        if any(source.grid != grid for source in sources):
            raise ValueError("it joins integer codes of different grids")
        tensor = self.node.output[output] if grid is None else None
        inputs = [
            source.node if grid is None else self.translation.rounded(source, self.name)
            for source in sources
        ]
        return Tensor(self.translation.add(op, inputs, self.name, tensor, **fields), grid)


Reader = Callable[[Site], Value | list[Value]]
