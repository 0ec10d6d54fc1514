"""The library's int8 graphs and observers. Private: the importers and exporters are built on it."""

import math
import operator
import struct
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple, Self

import numpy as np

from roundel import _core
from roundel._arrays import Array, as_input
from roundel._operands import FUNCTIONS

_WINDOW_FIELDS = ("window", "stride", "dilation", "pad_before", "pad_after")
_WINDOWED = ("convolution", "max_pool", "average_pool")
_FLOAT_ARRAYS = ("weights", "bias", "mean", "variance", "weight_scales")
_ARRAYS: dict[str, type[np.generic]] = {
    **dict.fromkeys(_FLOAT_ARRAYS, np.float32),
    "weight_codes": np.int8,
    "bias_codes": np.int32,
    "multipliers": np.float32,
    "table": np.uint8,
}
_INSTRUCTION = struct.Struct("iiif")

LEAST_SCALE = 2.0**-60
# What a graph quantizes weights to, unless it is given their scales.
WEIGHT_SCHEME = f"int8:group=row,scale_min={LEAST_SCALE.hex()}"


class Grid(NamedTuple):
    """value = scale * (code - zero_point), for the codes min..max."""

    scale: float
    zero_point: int
    min: int
    max: int

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the codes."""
        return np.dtype(np.int8 if self.min < 0 else np.uint8)


class Precision(IntEnum):
    """An rdl_precision."""

    INT8 = 0
    FLOAT_OUTPUT = 1
    FLOAT = 2


class Instruction(NamedTuple):
    """An rdl_instruction: a primitive, of the values of the earlier instructions `a` and `b`."""

    primitive: str
    a: int = 0
    b: int = 0
    constant: float = 0.0


def _packed(formula: Sequence[Instruction]) -> bytes:
    names = _core.primitive_names() if formula else []
    return b"".join(_INSTRUCTION.pack(names.index(name), *rest) for name, *rest in formula)


def _unpacked(formula: bytes) -> tuple[Instruction, ...]:
    names = _core.primitive_names() if formula else []
    return tuple(Instruction(names[at], *rest) for at, *rest in _INSTRUCTION.iter_unpack(formula))


@dataclass(frozen=True, eq=False)
class Node:
    """An rdl_node, which roundel/graph.h describes.

    The window's fields have an entry for each spatial axis, and `order` one for each axis. Arrays
    that a graph gives are read-only. `table` is indexed by the input's code as a byte.
    """

    op: str
    inputs: tuple[int, ...] = ()
    name: str = ""
    shape: tuple[int, ...] = ()

    window: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    pad_before: tuple[int, ...] = ()
    pad_after: tuple[int, ...] = ()
    count_padding: bool = False
    channels: int = 0
    groups: int = 0

    axis: int = 0
    start: int = 0
    stop: int = 0
    step: int = 0
    order: tuple[int, ...] = ()
    factor: float = 0.0
    evaluate: Callable[[Array], Array] | None = None
    formula: tuple[Instruction, ...] = ()

    weights: Array | None = None
    bias: Array | None = None
    mean: Array | None = None
    variance: Array | None = None
    epsilon: float = 0.0
    weight_scales: Array | None = None
    grid: Grid | None = None
    non_negative: bool = False

    function: str | None = None
    origin: int = 0
    fused: tuple[int, ...] = ()
    leader: int = 0

    low: int = 0
    high: int = 0
    weight_codes: Array | None = None
    bias_codes: Array | None = None
    multipliers: Array | None = None
    input_multipliers: tuple[float, float] = (0.0, 0.0)
    table: Array | None = None


def _array_shapes(node: Node, source: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """The arrays that `node` may have, by their shapes, when its input has the shape `source`."""
    if node.op in ("convolution", "linear"):
        if node.op == "linear":
            weights: tuple[int, ...] = (node.channels, source[-1])
        else:
            weights = (node.channels, source[1] // max(node.groups, 1), *node.window)
        vectors = ("bias", "weight_scales", "bias_codes", "multipliers")
        return dict.fromkeys(vectors, (node.channels,)) | {
            "weights": weights,
            "weight_codes": weights,
        }
    if node.op == "batch_norm":
        return dict.fromkeys(("weights", "bias", "mean", "variance"), (source[1],))
    if node.op == "bias" and 0 <= node.axis < len(source):
        return {"bias": (source[node.axis],)}
    return {"table": (256,)} if node.op == "table" else {}


class _Table:
    """A node's function, as the extension calls it: from the bytes of float32 values to as many."""

    def __init__(self, evaluate: Callable[[Array], Array]) -> None:
        self.evaluate = evaluate

    def __call__(self, values: bytes) -> bytes:
        with np.errstate(all="ignore"):
            result = self.evaluate(np.frombuffer(values, np.float32).copy())
            return np.asarray(result, np.float32).tobytes()


class Graph:
    """An rdl_graph: a float one under construction, a prepared one or a converted one."""

    def __init__(self) -> None:
        self._handle = _core.graph_create()
        self._tables: list[_Table] = []  # The library holds only their addresses.

    @classmethod
    def _adopt(cls, handle: "_core._Handle", tables: Sequence[_Table] = ()) -> Self:
        graph = cls.__new__(cls)
        graph._handle, graph._tables = handle, list(tables)
        return graph

    def add(self, op: str, inputs: Sequence[int] = (), **fields: Any) -> int:
        """Append a node with these fields of `Node`, and give its number.

        `channels` and `window` default to those of `weights`.
        """
        operators = _core.operator_names()
        if op not in operators:
            raise ValueError(f"unknown operator {op!r:.60}: use one of {', '.join(operators)}")
        for key in _FLOAT_ARRAYS:
            if fields.get(key) is not None:
                fields[key] = np.require(fields[key], np.float32, ("C", "A"))
        weights = fields.get("weights")
        if op in ("convolution", "linear") and weights is not None and weights.ndim:
            fields = {"channels": len(weights), "window": weights.shape[2:]} | fields
        node = Node(op, tuple(inputs), **fields)
        self._check_sizes(node)
        table = None if node.evaluate is None else _Table(node.evaluate)
        given = {"op": operators.index(op), "evaluate": table, "grid": node.grid or (0, 0, 0, 0)}
        index = _core.graph_add(
            self._handle, vars(node) | given | {"formula": _packed(node.formula)}
        )
        if table is not None:
            self._tables.append(table)
        return index

    def _check_sizes(self, node: Node) -> None:
        """The library cannot see how long the arrays and the window's fields are."""
        label = f"{node.op} {node.name!r:.100}" if node.name else f"{node.op} node {len(self)}"
        for index in node.inputs:
            if not 0 <= index < len(self):
                raise ValueError(f"{label} reads node {index}, which is not an earlier one")
        source = self._shape(node.inputs[0]) if node.inputs else None
        for key in _WINDOW_FIELDS:
            entries = getattr(node, key)
            if source and node.op in _WINDOWED and len(entries) > len(source) - 2:
                raise ValueError(
                    f"{label} has the {key} {entries}, but its input of shape {source} "
                    "has fewer axes after the channels"
                )
        shapes = _array_shapes(node, source) if source else {}
        for key in _FLOAT_ARRAYS:
            array = getattr(node, key)
            if array is None:
                continue
            if key not in shapes:
                raise ValueError(f"{label} takes no {key} with an input of shape {source}")
            if array.shape != shapes[key]:
                raise ValueError(
                    f"{label} has {key} of shape {array.shape}, but needs {shapes[key]} "
                    f"for an input of shape {source}"
                )

    def _shape(self, index: int) -> tuple[int, ...]:
        return tuple(_core.graph_node(self._handle, index)["shape"])

    def __len__(self) -> int:
        return _core.graph_size(self._handle)

    def __iter__(self) -> Iterator[Node]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Node:
        return self._with_arrays(self.outline(index), range(len(self))[index])

    def outline(self, index: int) -> Node:
        """A node without its arrays, which `graph[index]` copies."""
        count = len(self)
        if not -count <= operator.index(index) < count:
            raise IndexError(f"there is no node {index} in a graph of {count}")
        fields = _core.graph_node(self._handle, index % count)
        op = fields["op"] = _core.operator_names()[fields["op"]]
        rank = len(fields["shape"])
        for key in _WINDOW_FIELDS:
            fields[key] = fields[key][: rank - 2 if op in _WINDOWED else 0]
        fields["order"] = fields["order"][: rank if op == "transpose" else 0]
        fields["function"] = FUNCTIONS[fields["function"]]
        fields["grid"] = Grid(*fields["grid"]) if fields["grid"][0] else None
        fields["evaluate"] = fields["evaluate"] and fields["evaluate"].evaluate
        fields["formula"] = _unpacked(fields["formula"])
        return Node(**fields)

    def _with_arrays(self, node: Node, index: int) -> Node:
        shapes = _array_shapes(node, self._shape(node.inputs[0])) if node.inputs else {}
        arrays: dict[str, Any] = {}
        for key, shape in shapes.items():
            size = math.prod(shape) * np.dtype(_ARRAYS[key]).itemsize
            data = _core.graph_array(self._handle, index, key, size)
            if data is not None:
                arrays[key] = np.frombuffer(data, _ARRAYS[key]).reshape(shape)
        return replace(node, **arrays)

    def prepare(self, keep_grids: bool = False) -> "Graph":
        """A new graph, fused, in which each node's output is to be quantized."""
        return Graph._adopt(_core.graph_prepare(self._handle, keep_grids), self._tables)

    def convert(
        self,
        ranges: Mapping[int, tuple[float, float]] | None = None,
        precisions: Sequence[Precision] | None = None,
        *,
        input_means: Mapping[int, Array] | None = None,
        zero_points: bool = False,
    ) -> "Graph":
        """A new graph that can run, from a prepared one and its nodes' (min, max).

        It is all integers, unless `precisions`, one for each node, asks for floats. The
        keywords are fields of `rdl_conversion`.
        """
        table = np.full((len(self), 2), np.nan, np.float32)
        for index, bounds in (ranges or {}).items():
            if not 0 <= index < len(table):
                raise ValueError(f"a range is for node {index}, but the graph has {len(table)}")
            table[index] = bounds
        chosen = np.array(precisions or [Precision.INT8] * len(table), np.intc)
        given = {at: x.astype(np.float32).tobytes() for at, x in (input_means or {}).items()}
        means = tuple(map(given.get, range(len(table))))
        handle = _core.graph_convert(
            self._handle, table.tobytes(), chosen.tobytes(), means, zero_points
        )
        return Graph._adopt(handle, self._tables)

    def to_bytes(self) -> bytes:
        """A converted graph as it is stored."""
        return _core.graph_save(self._handle)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """The converted graph that `to_bytes` gave."""
        return cls._adopt(_core.graph_load(data))


class Observer:
    """Settles a tensor's range from batches of its values, in constant memory.

    `method` is "minmax", "moving_average", "percentile", "mse" or "kl". The options are those of
    roundel/observer.h; None means the library's default.
    """

    def __init__(
        self,
        method: str = "minmax",
        *,
        momentum: float | None = None,
        percentile: float | None = None,
    ) -> None:
        methods = _core.observer_methods()
        if method not in methods:
            raise ValueError(f"method must be one of {', '.join(methods)}, not {method!r:.60}")
        for name, value in (("momentum", momentum), ("percentile", percentile)):
            if value == 0:  # The library would take it for the default.
                raise ValueError(f"{name} must be above 0")
        self._handle = _core.observer_create(methods.index(method), momentum or 0, percentile or 0)
        self._lock = threading.Lock()

    def __getstate__(self) -> bytes:
        with self._lock:
            return _core.observer_save(self._handle)

    def __setstate__(self, state: bytes) -> None:
        self._handle = _core.observer_load(state)
        self._lock = threading.Lock()

    def observe(self, values: object) -> None:
        """Take in one batch: an array, or a tensor on the CPU."""
        readable, code = as_input(values, "values")
        with self._lock:
            _core.observer_observe(self._handle, readable, code)

    def merge(self, state: bytes) -> None:
        """Take in what another observer with the same options saw, given its `__getstate__`."""
        with self._lock:
            _core.observer_merge(self._handle, _core.observer_load(state))

    def range(self, non_negative: bool = False) -> tuple[float, float]:
        """The (min, max) for int8 codes, or for uint8 ones."""
        with self._lock:
            return _core.observer_range(self._handle, non_negative)
