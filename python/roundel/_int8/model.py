"""The public int8 model: running it, saving it, and converting it to and from other forms."""

import os
from pathlib import Path
from typing import Any, Self

import numpy as np

from roundel._int8 import c_export
from roundel._int8.agreement import MIN_SQNR, Agreement
from roundel._int8.graph import Graph
from roundel._int8.network import Network, like, shape_text
from roundel._text import naming, printable
from roundel.io.output import atomic
from roundel.io.placeholders import first_bytes


class Int8Model(Network):
    """A network that runs in int8, with float inputs and outputs.

    Get one from `load`, `from_onnx` or `roundel.torch.convert`. It never changes, any number of
    threads may call it at once, and it can be pickled.
    """

    __module__ = "roundel"  # Pickles name the public path.

    agreement: Agreement | None = None
    """How closely the model follows the float one, as `from_onnx` measured it. Print it to see.

    None if there were no calibration inputs, and after saving or pickling.
    """

    def __init__(self) -> None:
        raise TypeError(
            "get an Int8Model from Int8Model.load, Int8Model.from_onnx or roundel.torch.convert"
        )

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
        return self._names_of(self._inputs)

    @property
    def output_names(self) -> tuple[str, ...]:
        """The outputs' names, in order. Each is made unique."""
        return self._names_of(self._outputs)

    def __call__(self, *inputs: object) -> Any:
        """Run a batch of any size, and give the float32 output, or a tuple of several.

        Inputs are arrays or tensors of any float dtype, with the batch as axis 0. They are read as
        float32, and a NaN is refused. If one is a tensor, so are the outputs, which have no
        gradient, and the work runs on torch's threads.
        """
        outputs = tuple(like(inputs, array) for array in self._run(inputs, self._read(inputs)))
        return outputs[0] if len(outputs) == 1 else outputs

    def codes(self, *inputs: object) -> dict[str, Any]:
        """Run a batch, and give the int8 or uint8 codes of every tensor that has them, by name."""
        return {self._names[index]: codes for index, codes in self._codes(*inputs).items()}

    def profile(self, *inputs: object) -> dict[str, float]:
        """Run a batch, and give the seconds that each layer took, by name."""
        seconds = np.zeros(len(self._nodes))
        self._run(inputs, self._read(inputs), seconds=(seconds,))
        return {
            name: float(time)
            for name, node, time in zip(self._names, self._nodes, seconds, strict=True)
            if node.op not in ("input", "output")
        }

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
