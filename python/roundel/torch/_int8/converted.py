"""The module that runs on the library's executor."""

import copy
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from roundel import Int8Model
from roundel._graph import Graph
from roundel.torch._int8.partition import FloatRow
from roundel.torch._int8.prepared import Int8Module, PreparedModel, check_prepared
from roundel.torch._int8.program import (
    Call,
    Int8Call,
    Program,
    Values,
    detached,
    hold,
    keys_in,
)

_LENGTH_BYTES = 8


def _ports(model: Int8Model) -> dict[str, tuple[int, ...]]:
    """The shape of each input and output, by name."""
    return {model._names[at]: model._nodes[at].shape for at in (*model._inputs, *model._outputs)}


class ConvertedModel(Int8Module):
    """A model that runs in int8, for inference. `convert` makes one.

    It takes and returns what the float model did. `layers` holds what its float calls need.
    """

    __module__ = "roundel.torch"

    def __init__(
        self,
        program: Program,
        graphs: Sequence[Int8Model],
        layers: nn.Module,
        floats: Sequence[FloatRow],
        shapes: dict[str, tuple[int, ...]],
    ) -> None:
        super().__init__()
        self._program, self._graphs, self._floats = program, list(graphs), floats
        self._shapes = shapes
        self.layers = layers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._program.signature.bind(args, kwargs), None)

    def codes(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """The int8 or uint8 codes of each tensor, by name."""
        found: dict[str, Tensor] = {}
        self._run(self._program.signature.bind(args, kwargs), found)
        # The library may hold a tensor under another shape, between views of its own.
        return {
            name: found[name].reshape(len(found[name]), *shape[1:])
            for name, shape in self._shapes.items()
        }

    @property
    def model(self) -> Int8Model:
        """The model without torch. Raises ValueError unless all of it is in int8."""
        if self._floats:
            name, _, reason = self._floats[0]
            raise ValueError(
                f"the model needs torch, as {name!r} stays in float ({reason}); "
                "torch.save keeps such a model"
            )
        call = self._program.steps[0]
        if isinstance(call, Call) or set(call.outputs) != set(keys_in(self._program.result)):
            raise ValueError("the model needs torch, as it returns a value that no int8 call makes")
        return self._graphs[0]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `model` as the file that `roundel.Int8Model.load` reads."""
        self.model.save(path)

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write `model` as ONNX, in the QDQ form."""
        self.model.export_onnx(path)

    def export_c(self, directory: str | os.PathLike[str], name: str = "model") -> None:
        """Write `model` as C source and a weights file."""
        self.model.export_c(directory, name)

    def get_extra_state(self) -> Tensor:
        """Each graph's file after its length, in one tensor: safetensors stores nothing else."""
        data = bytearray()
        for each in self._graphs:
            stored = each._graph.to_bytes()
            data += len(stored).to_bytes(_LENGTH_BYTES, "little") + stored
        return torch.frombuffer(data, dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        data, graphs, end = state.cpu().numpy().tobytes(), [], 0
        while end < len(data):
            start = end + _LENGTH_BYTES
            end = start + int.from_bytes(data[end:start], "little")
            graphs.append(Int8Model._from_graph(Graph.from_bytes(data[start:end])))
        old, new = ([*map(_ports, models)] for models in (self._graphs, graphs))
        if old != new:
            raise ValueError(f"the state is another model's: its int8 graphs join {new}, not {old}")
        self._graphs = graphs

    def extra_repr(self) -> str:
        return f"int8_graphs={len(self._graphs)}, float_calls={len(self._floats)}"

    @torch.no_grad()
    def _run(self, inputs: Values, codes: dict[str, Tensor] | None) -> Any:
        def run_int8(call: Int8Call, values: Values) -> Sequence[Tensor]:
            graph, xs = self._graphs[call.index], [values[key] for key in call.inputs]
            if codes is not None:
                codes.update(graph.codes(*xs))
            outputs = graph(*xs)
            return outputs if isinstance(outputs, tuple) else (outputs,)

        values = detached(inputs | self._program.read_state(self.layers))
        with torch.autocast("cpu", enabled=False):
            return self._program.run(values, run_int8)


def convert(prepared: PreparedModel) -> ConvertedModel:
    """The int8 model that `prepared` simulates in eval mode. The two share nothing.

    Raises:
        RuntimeError: `prepared` has been neither calibrated nor trained.
    """
    check_prepared(prepared)
    thresholds, parts = prepared._settled_thresholds(), prepared._parts
    program = parts.program
    values = detached(program.read_state(prepared.layers))
    weights = _calls_for(
        program, [key for s in parts.segments for op in s.ops for key in op.constants]
    )
    for call in weights:
        values[call.key] = call(values)
    graphs = [Int8Model._from_graph(each.convert(values, thresholds)) for each in parts.segments]

    steps = [
        step if isinstance(step, Call) else replace(step, constants=()) for step in program.steps
    ]
    # Drop the calls and the state that served only to make the weights.
    needed, kept = set(keys_in(program.result)), []
    only_weights = {call.key for call in weights}
    for step in reversed(steps):
        if isinstance(step, Int8Call) or step.key in needed or step.key not in only_weights:
            needed.update(step.reads)
            kept.append(step)
    state = {key: path for key, path in program.state.items() if key in needed}
    layers = hold({path: copy.deepcopy(values[key]) for key, path in state.items()})
    program = replace(program, state=state, steps=tuple(reversed(kept)))
    shapes = {node.name: node.shape for each in parts.segments for node in each.tensors.values()}
    return ConvertedModel(program, graphs, layers, parts.floats, shapes).eval()


def _calls_for(program: Program, keys: Sequence[str]) -> list[Call]:
    """The calls, in order, that compute these constants from the state."""
    needed, calls = set(keys), []
    for step in reversed(program.steps):
        if isinstance(step, Call) and step.key in needed:
            needed.update(step.reads)
            calls.append(step)
    return calls[::-1]
