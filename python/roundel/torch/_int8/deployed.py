"""A partition as it is deployed: graphs and packed layers in place of float weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from roundel import Int8Model
from roundel.torch._int8.dynamic_layers import DeployedLayer, DynamicLayer, is_int8
from roundel.torch._int8.partition import Partition
from roundel.torch._int8.program import Call, Int8Call, Program, Step, Values, keys_in


def _calls_for_weights(parts: Partition) -> list[Call]:
    """The calls, in order, that compute the int8 layers' constants from the state."""
    needed: set[str] = set()
    calls = []
    for step in reversed(parts.program.steps):
        if isinstance(step, Int8Call):
            needed.update(step.constants)
        elif isinstance(step, DynamicLayer) and is_int8(step):
            needed.update(step.op.constants)
        elif isinstance(step, Call) and step.key in needed:
            needed.update(step.reads)
            calls.append(step)
    return calls[::-1]


def deployed_program(parts: Partition) -> Program:
    """Without the calls and the state that serve only to make the weights."""
    program = parts.program
    only_weights = {call.key for call in _calls_for_weights(parts)}
    needed, paths = set(keys_in(program.result)), dict(program.state)
    kept: list[Step | Int8Call] = []
    for step in reversed(program.steps):
        if isinstance(step, Int8Call):
            kept.append(replace(step, constants=()))
        elif isinstance(step, DynamicLayer) and is_int8(step):
            kept.append(packed := DeployedLayer(step))
            paths |= {path: path for path in packed.paths}
        elif step.key in needed or step.key not in only_weights:
            kept.append(step)
        else:
            continue
        needed.update(kept[-1].reads)
    state = {key: path for key, path in paths.items() if key in needed}
    return replace(program, state=state, steps=tuple(reversed(kept)))


def deploy(
    parts: Partition, state: Values, thresholds: Sequence[float]
) -> tuple[Program, list[Int8Model], Values]:
    """The program, its graphs and its state, which may share tensors with `state`."""
    values = dict(state)
    for call in _calls_for_weights(parts):
        values[call.key] = call(values)
    graphs = [Int8Model._from_graph(each.convert(values, thresholds)) for each in parts.segments]
    program = deployed_program(parts)
    for step in program.steps:
        if isinstance(step, DeployedLayer):
            values |= step.pack(values)
    return program, graphs, {key: values[key] for key in program.state}


@torch.no_grad()
def run_deployed(
    program: Program,
    graphs: Sequence[Int8Model],
    values: Values,
    codes: dict[str, Tensor] | None = None,
) -> Any:
    def run_int8(call: Int8Call, values: Values) -> Sequence[Tensor]:
        graph, xs = graphs[call.index], [values[key] for key in call.inputs]
        if codes is not None:
            codes.update(graph.codes(*xs))
        outputs = graph(*xs)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    with torch.autocast("cpu", enabled=False):
        return program.run(values, run_int8)
