"""A converted graph, and the runners that serve its callers."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from roundel import _core, _interop
from roundel._arrays import Array, as_floats
from roundel._int8.agreement import Agreement
from roundel._int8.graph import Graph, Node
from roundel._interop import is_tensor
from roundel._text import printable


def unique_names(nodes: Sequence[Node]) -> list[str]:
    """A name for each node: its own, unless it has none or a node with a better claim has it."""

    def claim(index: int) -> int:
        op = nodes[index].op
        return 0 if op in ("input", "output") else 2 if op.endswith("quantize") else 1

    names = [""] * len(nodes)
    taken: set[str] = set()
    for index in sorted(range(len(nodes)), key=lambda index: (not nodes[index].name, claim(index))):
        name = nodes[index].name or nodes[index].op
        if name in taken and nodes[index].name:
            name = f"{name}.{nodes[index].op}"
        while name in taken:
            name = f"{name}_{index}"
        names[index] = name
        taken.add(name)
    return names


def shape_text(node: Node) -> str:
    """The shape of a node's output, with N for the batch."""
    return f"(N, {', '.join(map(str, node.shape[1:]))})"


def _dense_floats(value: object, name: str) -> Array:
    if is_tensor(value):
        value = _interop.adapter.to_float32(value, name)
    array = as_floats(value, name)
    if array.dtype == np.float32 and array.flags.c_contiguous and array.flags.aligned:
        return array
    with np.errstate(over="ignore", invalid="ignore"):  # Infinity is clamped; NaN is refused later.
        return np.array(array, np.float32, order="C")


def like(inputs: Sequence[object], array: Array) -> Any:
    """`array`, or a tensor on the device of the first tensor among `inputs`."""
    for value in inputs:
        if is_tensor(value):
            return _interop.adapter.from_array(array, str(value.device))
    return array


class Network:
    """The part of an Int8Model that runs, which is all that importers and exporters need."""

    agreement: Agreement | None = None

    _graph: Graph
    _nodes: list[Node]  # Without their arrays.
    _names: list[str]
    _inputs: list[int]
    _outputs: list[int]
    # Runners that no call is using, each with its thread count, by whether the threads are torch's.
    _idle: "dict[bool, list[tuple[int, _core._Handle]]]"

    @classmethod
    def _from_graph(cls, graph: Graph) -> Self:
        model = cls.__new__(cls)
        model._attach(graph)
        return model

    def _attach(self, graph: Graph) -> None:
        self._graph = graph
        self._nodes = [graph.outline(index) for index in range(len(graph))]
        self._names = unique_names(self._nodes)
        self._inputs = [index for index, node in enumerate(self._nodes) if node.op == "input"]
        self._outputs = [index for index, node in enumerate(self._nodes) if node.op == "output"]
        self._idle = {False: [], True: []}

    def _names_of(self, indices: Sequence[int]) -> tuple[str, ...]:
        return tuple(self._names[index] for index in indices)

    def _codes(self, *inputs: object) -> dict[int, Any]:
        """Run a batch, and give the codes of every node that has them, by its number."""
        arrays = self._read(inputs)
        codes = tuple(
            np.empty((len(arrays[0]), *node.shape[1:]), node.grid.dtype) if node.grid else None
            for node in self._nodes
        )
        self._run(inputs, arrays, codes=codes)
        return {i: like(inputs, array) for i, array in enumerate(codes) if array is not None}

    def _read(self, inputs: Sequence[object]) -> tuple[Array, ...]:
        """The inputs as the library reads them. It trusts their sizes."""
        if len(inputs) != len(self._inputs):
            names = printable(", ".join(self._names_of(self._inputs)))
            raise TypeError(
                f"the model takes {len(self._inputs)} input{'s' * (len(self._inputs) != 1)} "
                f"({names}), but was given {len(inputs)}"
            )
        arrays: list[Array] = []
        for value, index in zip(inputs, self._inputs, strict=True):
            name, node = self._names[index], self._nodes[index]
            array = _dense_floats(value, name)
            if array.shape[1:] != node.shape[1:]:
                advice = ": add the batch axis" if array.shape == node.shape[1:] else ""
                raise ValueError(
                    f"input {name!r} has shape {array.shape}, but must have {shape_text(node)} "
                    f"for a batch of N{advice}"
                )
            if arrays and len(array) != len(arrays[0]):
                raise ValueError(
                    f"input {name!r} has a batch of {len(array)}, but must have the "
                    f"{len(arrays[0])} of {self._names_of(self._inputs)[0]!r}"
                )
            arrays.append(array)
        return tuple(arrays)

    def _run(
        self,
        inputs: Sequence[object],
        arrays: tuple[Array, ...],
        codes: tuple[Array | None, ...] = (),
        seconds: tuple[Array, ...] = (),
    ) -> tuple[Array, ...]:
        batch = len(arrays[0])
        outputs = tuple(
            np.empty((batch, *self._nodes[index].shape[1:]), np.float32) for index in self._outputs
        )
        on_torch = any(map(is_tensor, inputs))
        threads, runner = self._take_runner(on_torch)
        try:
            _core.runner_run(runner, batch, arrays, outputs, codes, seconds)
        finally:
            self._idle[on_torch].append((threads, runner))
        return outputs

    def _take_runner(self, on_torch: bool) -> "tuple[int, _core._Handle]":
        """A runner for this call alone. No lock is taken, so a fork can leave none held."""
        threads = _core.runner_threads(on_torch)
        try:
            idle = self._idle[on_torch].pop()
        except IndexError:
            pass
        else:
            if idle[0] >= threads:
                return idle
        return threads, _core.runner_create(self._graph._handle, on_torch)
