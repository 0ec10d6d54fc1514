"""Takes the tensors of some grids out of a partition's int8 graphs, and the calls beside them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from roundel._int8.graph import Node
from roundel.torch._int8.dynamic_layers import DynamicLayer, is_int8
from roundel.torch._int8.ops.op import LAYERS, Op
from roundel.torch._int8.ops.simulation import simulate
from roundel.torch._int8.partition import FloatRow, Partition, key_of
from roundel.torch._int8.program import EVAL, Int8Call, Mode, Step, Values
from roundel.torch._int8.segment import Segment


@dataclass(frozen=True)
class FloatOp:
    """An op of a segment, outside its graph."""

    key: str
    op: Op
    inputs: tuple[str, ...]

    @property
    def reads(self) -> list[str]:
        return [*self.inputs, *self.op.constants]

    def __call__(self, values: Values, mode: Mode = EVAL) -> Tensor:
        xs: list[Tensor] = [values[key] for key in self.inputs]
        if self.op.kind in ("input", "output"):
            # The calls that follow a graph count on a dense tensor.
            return xs[0].contiguous() if self.op.kind == "output" else xs[0]
        return simulate([self.op], values, mode).floats(xs)


def split(base: Partition, wide: Sequence[bool], layers: Sequence[DynamicLayer]) -> Partition:
    """`base` with the `wide` grids' tensors in floats. `layers` are its own, with scales."""
    splitter = _Splitter(wide, {layer.key: layer for layer in layers})
    for step in base.program.steps:
        if isinstance(step, Int8Call):
            splitter.add(step, base.segments[step.index])
        elif is_int8(layer := splitter.layers.get(step.key)):
            splitter.steps.append(layer or step)
        else:
            splitter.steps.append(step)
    in_int8 = {
        step.op.name for step in splitter.steps if isinstance(step, DynamicLayer) and is_int8(step)
    }
    return replace(
        base,
        program=replace(base.program, steps=tuple(splitter.steps)),
        segments=tuple(splitter.segments),
        floats=(*splitter.floats, *(row for row in base.floats if row.name not in in_int8)),
    )


def reasons_for_floats(segment: Segment, wide: Sequence[bool]) -> dict[int, str]:
    """Why each node that leaves the graph does, by its number."""
    nodes = {index: node for index, node in enumerate(segment.nodes) if node.op != "output"}
    reasons = {}
    neighbours = defaultdict(list)
    for index, node in nodes.items():
        tensors = (node, *(nodes[source] for source in node.inputs))
        if found := next((each for each in tensors if wide[each.leader]), None):
            name = segment.ops[found.origin].name if found.op == "input" else found.name
            reasons[index] = f"one 8-bit range is too coarse for {name!r}"
        elif node.op != "input":
            for source in node.inputs:
                if source not in reasons and nodes[source].op != "input":
                    neighbours[index].append(source)
                    neighbours[source].append(index)
    waiting = [i for i, node in nodes.items() if i not in reasons and _is_layer(segment, node)]
    reached = set(waiting)
    while waiting:
        more = set(neighbours[waiting.pop()]) - reached
        reached |= more
        waiting += more
    alone = "it joins no int8 convolution or linear layer"
    return {index: reasons.get(index, alone) for index in nodes if index not in reached}


def _is_layer(segment: Segment, node: Node) -> bool:
    return segment.ops[node.fused[0]].kind in LAYERS


class _Splitter:
    def __init__(self, wide: Sequence[bool], layers: dict[str, DynamicLayer]) -> None:
        self._wide, self.layers = wide, layers
        self.steps: list[Step | Int8Call] = []
        self.segments: list[Segment] = []
        self.floats: list[FloatRow] = []

    def add(self, call: Int8Call, segment: Segment) -> None:
        if not any(self._wide[node.leader] for node in segment.nodes):
            self.steps.append(replace(call, index=len(self.segments)))
            self.segments.append(segment)
            return
        ops, reasons = segment.ops, reasons_for_floats(segment, self._wide)
        owners = _owners(segment)
        stages = _stages(segment, reasons)
        members: list[tuple[list[int], list[int]]] = [([], []) for _ in range(max(stages) + 1)]
        keys = [key_of(call.index, index) for index in range(len(ops))]
        leaving: set[int] = set()
        for index, op in enumerate(ops):
            owner = owners[index]
            in_float = owner in reasons or op.kind == "output"
            members[stages[owner]][in_float].append(index)
            apart = (each for each in op.inputs if stages[owners[each]] != stages[owner])
            leaving.update(op.inputs if in_float else apart)

        results = iter(call.outputs)
        outputs = {index: next(results) for index, op in enumerate(ops) if op.kind == "output"}
        copies: Counter[int] = Counter()
        for in_int8, in_floats in members:
            if in_int8:
                part, sources, made = segment.part(in_int8, leaving, owners, copies)
                used = dict.fromkeys(key for op in part.ops for key in op.constants)
                takes, gives = (tuple(keys[index] for index in each) for each in (sources, made))
                self.steps.append(Int8Call(len(self.segments), takes, gives, tuple(used)))
                self.segments.append(part)
            for index in in_floats:
                op = ops[index]
                reads = [call.inputs[index]] if op.kind == "input" else [keys[i] for i in op.inputs]
                step = FloatOp(outputs.get(index, keys[index]), op, tuple(reads))
                self._add_float(step, reasons.get(owners[index], ""))

    def _add_float(self, step: FloatOp, reason: str) -> None:
        layer = self.layers.get(step.key)
        self.steps.append(layer or step)
        if not is_int8(layer) and step.op.kind not in ("input", "output", "identity"):
            reason = reason if layer is None else "int8 is too coarse for it, even by token"
            self.floats.append(FloatRow(step.op.name, step.op.kind, reason))


def _owners(segment: Segment) -> list[int]:
    """The node that does each op. An identity goes with the op that it reads."""
    fused = {op: index for index, node in enumerate(segment.nodes) for op in node.fused}
    owners: list[int] = []
    for index, op in enumerate(segment.ops):
        owners.append(fused[index] if index in fused else owners[op.inputs[0]])
    return owners


def _stages(segment: Segment, in_float: dict[int, str]) -> list[int]:
    """Each node in the first stage that can have it. A stage runs its graph, then the rest."""
    stages: list[int] = []
    for index, node in enumerate(segment.nodes):
        in_int8 = index not in in_float and node.op != "output"
        waits = (stages[each] + (in_int8 and each in in_float) for each in node.inputs)
        stages.append(max(waits, default=0))
    return stages
