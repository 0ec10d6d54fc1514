"""A part of the model that becomes one graph of the library's."""

import copy
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

import torch

from roundel._int8.graph import LEAST_SCALE, Graph, Grid, Node
from roundel.torch._int8.ops import MOVES
from roundel.torch._int8.ops.op import Op
from roundel.torch._int8.ops.op import Operand as Operand  # Pickles name it and Op here.
from roundel.torch._int8.program import Values


def scale_of(threshold: float, unsigned: bool) -> float:
    scale = torch.tensor(threshold or 1.0, dtype=torch.float32) / (255 if unsigned else 127)
    return max(scale.item(), LEAST_SCALE)


class Segment:
    """Its `ops`, and the `nodes` that the library's passes fuse them into.

    A node's `origin` and `fused` count in `ops`. Its `leader` is the number of its grid, from
    `first_grid` on, and `non_negative` says whether that grid is unsigned.
    """

    def __init__(self, ops: list[Op], values: Values, first_grid: int, unsigned: bool) -> None:
        self.ops, self._unsigned = ops, unsigned
        graph, sources = self._float_graph(values, {})
        prepared = graph.prepare()
        self.nodes: list[Node] = []
        self._places: list[int] = []  # Where each prepared node is among `nodes`.
        grids: dict[int, int] = {}
        for node in map(prepared.outline, range(len(prepared))):
            inputs = tuple(self._places[source] for source in node.inputs)
            if not node.fused:  # A view around a lone batch norm or bias, which needs none here.
                self._places.append(inputs[0])
                continue
            if node.op == "output":
                leader = self.nodes[inputs[0]].leader
            else:
                leader = grids.setdefault(node.leader, first_grid + len(grids))
            self._places.append(len(self.nodes))
            self.nodes.append(
                replace(
                    node,
                    # As Int8Model calls an input's codes.
                    name=f"{node.name}.quantize" if node.op == "input" else node.name,
                    inputs=inputs,
                    shape=graph.outline(node.origin).shape,
                    origin=sources[node.origin],
                    fused=tuple(sources[index] for index in node.fused),
                    leader=leader,
                    non_negative=unsigned and node.non_negative,
                    evaluate=None,
                )
            )
        self.grid_count = len(grids)
        self._index()

    def _index(self) -> None:
        self.tensors = {node.origin: node for node in self.nodes if node.op != "output"}
        self.quantizers = {key: node for key, node in self.tensors.items() if node.op not in MOVES}

    def part(
        self, chosen: list[int], leaving: Container[int], owners: Sequence[int], uses: Counter[int]
    ) -> tuple["Segment", list[int], list[int]]:
        """The `chosen` ops as a segment with the same grids; the ops it reads, and those it gives.

        `owners` has the node of each op, and `uses` counts the parts that have read each.
        """
        sources = sorted({each for index in chosen for each in self.ops[index].inputs} - {*chosen})
        made = [index for index in chosen if index in leaving]
        numbers = {index: number for number, index in enumerate((*sources, *chosen))}
        places = {owners[index]: place for place, index in enumerate(sources)}
        part = copy.copy(self)
        part.ops, part.nodes, part._places, part._unsigned = [], [], [], False
        uses.update(sources)
        for place, index in enumerate(sources):
            name = self.ops[index].name + f"#{uses[index]}" * (uses[index] > 1)
            node = self.nodes[owners[index]]
            fields: dict[str, Any] = {"shape": node.shape, "non_negative": node.non_negative}
            part.ops.append(Op("input", fields, name=name))
            fields |= {"origin": place, "fused": (place,), "leader": node.leader}
            part.nodes.append(Node("input", name=f"{name}.quantize", **fields))
        for op in (self.ops[index] for index in chosen):
            part.ops.append(replace(op, inputs=tuple(numbers[each] for each in op.inputs)))
        for index in sorted({owners[each] for each in chosen}):
            node, places[index] = self.nodes[index], len(part.nodes)
            inputs = tuple(places[each] for each in node.inputs)
            fused = tuple(numbers[each] for each in node.fused)
            part.nodes.append(
                replace(node, inputs=inputs, origin=numbers[node.origin], fused=fused)
            )
        for index in made:
            node, name, number = (
                self.nodes[owners[index]],
                f"{self.ops[index].name}#",
                len(part.ops),
            )
            part.ops.append(Op("output", name=name, inputs=(numbers[index],)))
            fields = {"origin": number, "fused": (number,), "leader": node.leader}
            part.nodes.append(Node("output", (places[owners[index]],), name, node.shape, **fields))
        part._index()
        return part, sources, made

    def _float_graph(self, values: Values, grids: dict[int, Grid]) -> tuple[Graph, list[int]]:
        """With a fake-quantize node after each op in `grids`; and the op of each node."""
        graph = Graph()
        numbers: list[int] = []
        sources: list[int] = []
        for index, op in enumerate(self.ops):
            inputs = [numbers[source] for source in op.inputs]
            number = inputs[0] if op.kind == "identity" else op.add_to(graph, inputs, values)
            if index in grids:
                number = graph.add("fake_quantize", [number], grid=grids[index])
            numbers.append(number)
            sources += [index] * (len(graph) - len(sources))
        return graph, sources

    def convert(self, values: Values, thresholds: Sequence[float]) -> Graph:
        if self._unsigned:
            ranges = {}
            for index, place in enumerate(self._places):
                limit = thresholds[self.nodes[place].leader]
                ranges[index] = (0.0 if self.nodes[place].non_negative else -limit, limit)
            return self._float_graph(values, {})[0].prepare().convert(ranges)
        # The library would choose each grid's sign anew, but it can keep a grid that is given.
        grids = {
            index: Grid(
                scale_of(thresholds[node.leader], node.non_negative),
                0,
                *((0, 255) if node.non_negative else (-127, 127)),
            )
            for index, node in self.quantizers.items()
        }
        return self._float_graph(values, grids)[0].prepare(keep_grids=True).convert()
