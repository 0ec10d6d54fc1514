"""A converted network, and the runners that serve its callers."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from roundel import _core
from roundel._arrays import Array, as_floats, is_tensor
from roundel._int8.agreement import MIN_SQNR, Agreement
from roundel._int8.graph import Graph, Node
from roundel._text import naming, printable
from roundel.io.output import atomic
from roundel.io.placeholders import first_bytes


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
        from roundel._bridge import tensors

        value = tensors.readable(value, name).float().contiguous().numpy()
    array = as_floats(value, name)
    if array.dtype == np.float32 and array.flags.c_contiguous and array.flags.aligned:
        return array
    with np.errstate(over="ignore", invalid="ignore"):  # Infinity is clamped; NaN is refused later.
        return np.array(array, np.float32, order="C")


def _like(inputs: Sequence[object], array: Array) -> Any:
    """`array`, or a tensor on the device of the first tensor among `inputs`."""
    for value in inputs:
        if is_tensor(value):
            from roundel._bridge import tensors

            return tensors.from_array(array, str(value.device))
    return array


class Int8Model:
    """A network that runs in int8, with float inputs and outputs.

    Get one from `load`, `from_onnx` or `roundel.torch.convert`. It never changes, any number of
    threads may call it at once, and it can be pickled.
    """

    agreement: Agreement | None = None
    """How closely the model follows the float one, as `from_onnx` measured it. Print it to see.

    None if there were no calibration inputs, and after saving or pickling.
    """

    _graph: Graph
    _nodes: list[Node]  # Without their arrays.
    _names: list[str]
    _inputs: list[int]
    _outputs: list[int]
    # Runners that no call is using, each with its thread count, by whether the threads are torch's.
    _idle: "dict[bool, list[tuple[int, _core._Handle]]]"

    def __init__(self) -> None:
        raise TypeError(
            "get an Int8Model from Int8Model.load, Int8Model.from_onnx or roundel.torch.convert"
        )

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

    def __getstate__(self) -> bytes:
        return self._graph.to_bytes()

    def __setstate__(self, state: bytes) -> None:
        self._attach(Graph.from_bytes(state))

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{self._names[index]} {shape_text(self._nodes[index])}" for index in ports)
            for ports in (self._inputs, self._outputs)
        )
        measured = f"; {self.agreement}" if self.agreement else ""
        return printable(
            f"<Int8Model of {len(self._nodes)} nodes: {inputs} -> {outputs}{measured}>"
        )

    @property
    def input_names(self) -> tuple[str, ...]:
        """The inputs' names, in the order of a call's arguments. Each is made unique."""
        return tuple(self._names[index] for index in self._inputs)

    @property
    def output_names(self) -> tuple[str, ...]:
        """The outputs' names, in order. Each is made unique."""
        return tuple(self._names[index] for index in self._outputs)

    def __call__(self, *inputs: object) -> Any:
        """Run a batch of any size, and give the float32 output, or a tuple of several.

        Inputs are arrays or tensors of any float dtype, with the batch as axis 0. They are read as
        float32, and a NaN is refused. If one is a tensor, so are the outputs, which have no
        gradient, and the work runs on torch's threads.
        """
        outputs = tuple(_like(inputs, array) for array in self._run(inputs, self._read(inputs)))
        return outputs[0] if len(outputs) == 1 else outputs

    def codes(self, *inputs: object) -> dict[str, Any]:
        """Run a batch, and give the int8 or uint8 codes of every tensor that has them, by name."""
        return {self._names[index]: codes for index, codes in self._codes(*inputs).items()}

    def _codes(self, *inputs: object) -> dict[int, Any]:
        """The same, by the node's number."""
        arrays = self._read(inputs)
        codes = tuple(
            np.empty((len(arrays[0]), *node.shape[1:]), node.grid.dtype) if node.grid else None
            for node in self._nodes
        )
        self._run(inputs, arrays, codes=codes)
        return {i: _like(inputs, array) for i, array in enumerate(codes) if array is not None}

    def profile(self, *inputs: object) -> dict[str, float]:
        """Run a batch, and give the seconds that each layer took, by name."""
        seconds = np.zeros(len(self._nodes))
        self._run(inputs, self._read(inputs), seconds=(seconds,))
        return {
            name: float(time)
            for name, node, time in zip(self._names, self._nodes, seconds, strict=True)
            if node.op not in ("input", "output")
        }

    def _read(self, inputs: Sequence[object]) -> tuple[Array, ...]:
        """The inputs as the library reads them. It trusts their sizes."""
        if len(inputs) != len(self._inputs):
            raise TypeError(
                f"the model takes {len(self._inputs)} input{'s' * (len(self._inputs) != 1)} "
                f"({printable(', '.join(self.input_names))}), but was given {len(inputs)}"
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
                    f"{len(arrays[0])} of {self.input_names[0]!r}"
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

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to one file, which appears whole or not at all."""
        with atomic.new_file(Path(path), replace=True) as file:
            file.write(self._graph.to_bytes())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote. Everything is checked, and nothing in the file is run as code."""
        with naming(file := Path(path)):
            first_bytes(file)
            graph = Graph.from_bytes(file.read_bytes())
        return cls._from_graph(graph)

    def export_c(self, directory: str | os.PathLike[str], name: str = "model") -> None:
        """Write NAME.h, NAME.c and NAME.rdl, which run the model with libroundel alone.

        NAME.rdl is what `save` writes, and NAME.c is C11. The header declares NAME_open,
        NAME_open_bytes and NAME_run, which return NULL or an error message. They refuse a model
        with other input or output shapes than the header's.

        `name` must be a C identifier. It prefixes all that the header declares, so that several
        models fit in one program.
        """
        from roundel._int8 import c_export

        c_export.write(self, Path(directory), name)

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write the model as ONNX, with QuantizeLinear and DequantizeLinear nodes."""
        from roundel._int8 import onnx

        onnx.export_onnx(self, path)

    @classmethod
    def from_onnx(
        cls,
        path: str | os.PathLike[str],
        calibration: Any = None,
        *,
        method: str = "minmax",
        keep_grids: bool = False,
        all_integer: bool = False,
        min_sqnr: float = MIN_SQNR,
    ) -> Self:
        """Convert an ONNX model: a QDQ one as it is, or a float one with `calibration` inputs.

        Args:
            path: The .onnx file.
            calibration: Sample inputs along axis 0: an array, a dictionary of arrays by name, or an
                iterable of batches. A QDQ model needs them only for tensors that it leaves in
                floats.
            method: How the samples set each range: "minmax", "moving_average", "percentile", "mse"
                or "kl".
            keep_grids: Keep a QDQ model's int8 for tensors that cannot be negative, which
                otherwise become uint8.
            all_integer: Quantize every tensor. By default, those that 8 bits cannot hold stay in
                floats.
            min_sqnr: Refuse the result if its SQNR against the float model, on the samples, is
                under this many decibels.
        """
        from roundel._int8 import onnx

        converted = onnx.import_onnx(
            path,
            calibration,
            method=method,
            keep_grids=keep_grids,
            all_integer=all_integer,
            min_sqnr=min_sqnr,
        )
        model = cls._from_graph(converted._graph)
        model.agreement = converted.agreement
        return model
