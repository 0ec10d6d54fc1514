"""Choosing, by measured error, what a converted graph keeps in floats."""

import math
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from roundel._int8.agreement import Agreement, Comparison
from roundel._int8.graph import Graph, Node, Precision
from roundel._int8.network import Network
from roundel._int8.onnx import diagnosis
from roundel._int8.onnx.calibration import Calibration, FloatModel

# In decibels of an Agreement's score.
_GOOD = 30.0  # Nothing is tried beyond it.
# In decibels. No layer above this leaves int8: a sound one alone has an SQNR of 30 or more.
_FAIR = 25.0
_WORTH_FLOATS = 4.0  # Where no tensor is at fault, floats gain less than 2.
_ENOUGH = 40.0
_SLACK = 1.0

_MOST_TRIALS = 48
_FEW_MULTIPLICATIONS = (
    1 << 20
)  # For each sample; they cost about a tenth of a millisecond in floats.


class _Relief(NamedTuple):
    """Something to keep in floats: the tensors that share this node's scale, or its weights."""

    node: int
    weights: bool = False


class _Search:
    def __init__(
        self, prepared: Graph, model: FloatModel, calibration: Calibration, refined: bool
    ) -> None:
        self.prepared, self.model, self.calibration = prepared, model, calibration
        self.nodes, self.refined = model.nodes, refined
        self.undefined: set[int] = set()
        self._scores: dict[frozenset[_Relief], float] = {}

    @cached_property
    def multiplications(self) -> dict[int, int]:
        """For each heavy node, its multiplications for one sample."""
        depths = {
            at: _depth(node, self.nodes) for at, node in enumerate(self.nodes) if node.channels
        }
        return {at: n * math.prod(self.nodes[at].shape) for at, n in depths.items() if n > 1}

    def convert(self, reliefs: Sequence[_Relief]) -> Network:
        floats = {relief.node for relief in reliefs if not relief.weights}
        floats |= {self.nodes[self.nodes[at].inputs[0]].leader for at in self.undefined}
        weights = {relief.node for relief in reliefs if relief.weights}
        precisions = []
        for index, node in enumerate(self.nodes):
            is_heavy = index in self.multiplications
            near = (index, *node.inputs[is_heavy:])
            if index in weights or (node.op == "input" and (floats or weights)):
                precisions.append(Precision.FLOAT)
            elif node.evaluate is None and any(self.nodes[at].leader in floats for at in near):
                precisions.append(Precision.FLOAT_OUTPUT if is_heavy else Precision.FLOAT)
            else:
                precisions.append(Precision.INT8)
        graph = self.prepared.convert(
            self.calibration.ranges,
            precisions,
            input_means=self.calibration.input_means if self.refined else None,
            zero_points=self.refined,
        )
        return Network._from_graph(graph)

    def measure(self, converted: Network, *, centred: bool = False) -> Agreement:
        inputs = tuple(self.calibration.inputs.values())
        wanted, results = self.calibration.outputs, list(converted._run(inputs, inputs))
        if centred:
            means = [np.where(np.isfinite(y), y, 0).mean(0, np.float64) for y in wanted]
            wanted, results = (list(map(np.subtract, ys, means)) for ys in (wanted, results))
        comparison = Comparison(converted._names_of(converted._outputs))
        comparison.add(wanted, results)
        return comparison.result()

    def score(self, reliefs: Sequence[_Relief]) -> float:
        key = frozenset(reliefs)
        if key not in self._scores:
            converted = self.convert(reliefs)
            try:
                self._scores[key] = self.measure(converted).score
            except ValueError:  # A rounding has moved a value out of a function's domain.
                self._scores[key] = -math.inf
        return self._scores[key]

    def fewest(self, reliefs: Sequence[_Relief], target: float) -> list[_Relief]:
        """Drop ever smaller groups while the rest reach `target`. Weights are tried first."""
        kept = set(reliefs)
        groups = deque([each for each in reliefs if each.weights == kind] for kind in (True, False))
        limit = len(self._scores) + _MOST_TRIALS
        while groups and len(self._scores) < limit:
            group = groups.popleft()
            if self.score(list(kept.difference(group))) >= target:
                kept.difference_update(group)
            elif len(group) > 1:
                groups += [group[: len(group) // 2], group[len(group) // 2 :]]
        return sorted(kept)

    def choose(self, least: float) -> list[_Relief]:
        """What to keep in floats. If it cannot reach `least` decibels, the best that it may."""
        self.undefined = set(diagnosis.undefined_tables(self.nodes, self.calibration.ranges))
        if self.score([]) >= max(_GOOD, least):
            return []
        best = [
            _Relief(index)
            for index, node in enumerate(self.nodes)
            if node.leader == index and node.op != "output" and node.grid is None
        ]
        if self.score(best) < _FAIR:
            scores = diagnosis.filter_scores(
                self.prepared, list(self.multiplications), self.model, self.calibration
            )
            wider = best + [_Relief(at, True) for at in scores if scores[at] < _FAIR]
            best = wider if self._is_worth(wider, best, least) else best
        if self.score(best) < least:
            return self._last_resort(best, least)
        if not self._is_worth(best, [], least):
            return []
        return self.fewest(best, max(min(self.score(best) - _SLACK, _ENOUGH), least))

    def with_offset_outputs(self, chosen: list[_Relief]) -> list[_Relief]:
        """Add the outputs if they vary little around a large mean, which the score cannot see."""
        ends = (self.nodes[node.inputs[0]] for node in self.nodes if node.op == "output")
        wider = sorted({*chosen, *(_Relief(end.leader) for end in ends if end.grid is None)})
        if wider == chosen or len(self.calibration.outputs[0]) < 2:
            return chosen
        before = self.measure(self.convert(chosen), centred=True).score
        if before >= _FAIR or self.score(wider) < self.score(chosen):
            return chosen
        after = self.measure(self.convert(wider), centred=True).score
        return wider if after >= before + _WORTH_FLOATS else chosen

    def _is_worth(self, more: list[_Relief], fewer: list[_Relief], least: float) -> bool:
        after, before = self.score(more), self.score(fewer)
        return after >= before + _WORTH_FLOATS or after >= least > before

    def _last_resort(self, best: list[_Relief], least: float) -> list[_Relief]:
        """Any layer may go to floats, if most of the work stays in int8 or there is little."""
        everything = sorted({*best, *(_Relief(index, True) for index in self.multiplications)})
        if self.score(everything) < least:
            return best
        chosen = self.fewest(everything, max(min(self.score(everything), _FAIR), least))
        work = sum(self.multiplications[relief.node] for relief in chosen if relief.weights)
        return (
            chosen
            if work <= max(sum(self.multiplications.values()) / 2, _FEW_MULTIPLICATIONS)
            else best
        )


def _depth(node: Node, nodes: Sequence[Node]) -> int:
    shape = nodes[node.inputs[0]].shape
    return shape[-1] if node.op == "linear" else shape[1] // node.groups * math.prod(node.window)


def convert(
    prepared: Graph,
    model: FloatModel,
    calibration: Calibration,
    *,
    all_integer: bool,
    min_sqnr: float,
) -> Network:
    """The converted model with its agreement, unless it is ruined."""
    search = _Search(prepared, model, calibration, refined=not all_integer)
    chosen = [] if all_integer else search.with_offset_outputs(search.choose(min_sqnr))
    converted = search.convert(chosen)
    converted.agreement = agreement = search.measure(converted)
    if not agreement.is_ruined(min_sqnr):
        return converted
    node = diagnosis.culprit(converted, model, calibration)
    least = math.floor(agreement.score) if math.isfinite(agreement.score) else "-inf"
    advice = f"To accept that, pass min_sqnr={least} (--min-sqnr={least})"
    if all_integer:
        advice += "; to allow floats where 8 bits are too few, drop all_integer (--all-integer)"
    raise agreement.refusal(f"node {node.name!r} ({node.op})", advice)
