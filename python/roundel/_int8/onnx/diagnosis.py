"""Which nodes of a graph 8 bits harm, each measured against the float model's own tensors."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from roundel._arrays import Array
from roundel._int8.agreement import Comparison
from roundel._int8.graph import Graph, Node, Precision
from roundel._int8.network import Network
from roundel._int8.onnx.calibration import Calibration, FloatModel

_INTACT = 40.0  # Decibels, about what one rounding leaves.
_FILTER_FIELDS = ("weights", "bias", "weight_scales", "groups", "stride", "dilation")
_ONLY_MOVING = ("quantize", "reshape", "transpose")


def undefined_tables(
    nodes: Sequence[Node], ranges: Mapping[int, tuple[float, float]]
) -> Iterator[int]:
    """The tables that have no value for some code of their input, as a logarithm of signed ones."""
    spans: dict[int, tuple[float, float]] = defaultdict(lambda: (0, 0))
    for index, (low, high) in ranges.items():
        least, most = spans[nodes[index].leader]
        spans[nodes[index].leader] = min(least, low), max(most, high)
    for index, node in enumerate(nodes):
        if not node.formula:
            continue
        source, alone = nodes[node.inputs[0]], Graph()
        x = alone.add("input", shape=(1, 1), non_negative=source.non_negative)
        if source.grid:
            x = alone.add("fake_quantize", [x], grid=source.grid)
        alone.add("output", [alone.add("table", [x], formula=node.formula)])
        prepared = alone.prepare(keep_grids=True)
        try:
            prepared.convert({0: spans[source.leader], 1: (0, 1)}, zero_points=True)
        except ValueError:
            yield index


def _float_tensors(
    model: FloatModel, calibration: Calibration
) -> tuple[list[Array], dict[int, Array]]:
    """Some inputs, and for them the values of the prepared graph's nodes."""
    piece = next(model.pieces(calibration.inputs))
    values = model.run(piece)
    return list(piece.values()), {
        index: values[name].reshape(-1, *model.nodes[index].shape[1:])
        for index, name in model.tensors.items()
    }


def _score(reference: Array, result: Array) -> float:
    comparison = Comparison([""])
    comparison.add([reference], [result])
    return comparison.result().score


def filter_scores(
    prepared: Graph, layers: Sequence[int], model: FloatModel, calibration: Calibration
) -> dict[int, float]:
    """The SQNR of each convolution or linear layer in int8, when all around it is exact."""
    _, tensors = _float_tensors(model, calibration)
    scores = {}
    for index in layers:
        node, alone = prepared[index], Graph()
        source = node.inputs[0]
        if source not in calibration.ranges or not {index, *node.inputs} <= tensors.keys():
            continue
        ports = [
            alone.add("input", shape=given.shape, non_negative=given.non_negative)
            for given in map(prepared.outline, node.inputs)
        ]
        fields = {key: getattr(node, key) for key in (*_FILTER_FIELDS, "pad_before", "pad_after")}
        last = alone.add(node.op, ports, **fields)
        alone.add("output", [alone.add(node.function, [last]) if node.function else last])
        fused = alone.prepare()
        converted = fused.convert(
            {0: calibration.ranges[source]}, [Precision.FLOAT_OUTPUT] * len(fused), zero_points=True
        )
        network, inputs = Network._from_graph(converted), [tensors[at] for at in node.inputs]
        (result,) = network._run(inputs, network._read(inputs))
        scores[index] = _score(tensors[index], result)
    return scores


def culprit(converted: Network, model: FloatModel, calibration: Calibration) -> Node:
    """The node that is furthest from the float model, compared with its inputs."""
    inputs, tensors = _float_tensors(model, calibration)
    by_origin = {model.nodes[index].origin: values for index, values in tensors.items()}
    nodes, codes = converted._nodes, converted._codes(*inputs)
    scores: list[float] = []
    losses = []
    for index, node in enumerate(nodes):
        before = after = min((scores[at] for at in node.inputs), default=_INTACT)
        if node.grid and node.origin in by_origin and node.op not in _ONLY_MOVING:
            values = (codes[index].astype(np.float32) - node.grid.zero_point) * node.grid.scale
            after = min(
                max(_score(by_origin[node.origin].reshape(values.shape), values), 0), _INTACT
            )
        scores.append(after)
        losses.append(before - after if node.name and node.op != "input" else -math.inf)
    return nodes[losses.index(max(losses))]
