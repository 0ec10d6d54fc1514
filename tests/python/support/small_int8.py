"""Small int8 models for the tests of what surrounds the executor, and their results in NumPy."""

import numpy as np

from roundel import Int8Model
from roundel._int8.graph import Graph


def convert(graph, threshold=4.0):
    prepared = graph.prepare()
    ranges = dict.fromkeys(range(len(prepared)), (-threshold, threshold))
    return Int8Model._from_graph(prepared.convert(ranges))


def classifier(channels=3, height=6, width=5, classes=7, seed=0):
    rng = np.random.default_rng(seed)
    graph = Graph()
    x = graph.add("input", name="image", shape=(1, channels, height, width))
    weights, bias = rng.normal(0, 0.3, (8, channels, 3, 2)), rng.normal(0, 0.3, 8)
    x = graph.add("convolution", [x], name="conv", weights=weights, bias=bias)
    x = graph.add("relu", [x], name="conv")
    size = 8 * (height - 2) * (width - 1)
    x = graph.add("reshape", [x], name="flat", shape=(1, size))
    weights = rng.normal(0, size**-0.5, (classes, size))
    x = graph.add("linear", [x], name="head", weights=weights, bias=rng.normal(0, 0.3, classes))
    graph.add("output", [x], name="logits")
    return convert(graph)


def classify(model, x):
    """The documented formulas for `classifier`: its codes by operator, and logits."""
    nodes = {node.op: node for node in model._graph}

    def encode(t, node):
        return np.clip(np.rint(t), node.low, node.high).astype(np.int64)

    def finish(sums, node):
        return encode((sums + node.bias_codes).astype(np.float32) * node.multipliers, node)

    first, conv, head = nodes["quantize"], nodes["convolution"], nodes["linear"]
    image = encode(np.asarray(x, np.float32) / np.float32(first.grid.scale), first)
    windows = np.lib.stride_tricks.sliding_window_view(image, conv.window, axis=(2, 3))
    hidden = finish(np.einsum("nchwij,ocij->nhwo", windows, conv.weight_codes), conv)
    hidden = hidden.transpose(0, 3, 1, 2)
    flat = hidden.reshape(len(x), head.weight_codes.shape[1])
    logits = finish(flat @ head.weight_codes.T, head)
    codes = {"quantize": image, "convolution": hidden, "reshape": flat, "linear": logits}
    return codes, logits.astype(np.float32) * np.float32(head.grid.scale)


def sum_and_join(names=("a", "b", "sum", "both")):
    """a + b and their concatenation, on grids of whole numbers."""
    graph = Graph()
    a = graph.add("input", name=names[0], shape=(1, 2))
    b = graph.add("input", name=names[1], shape=(1, 2))
    graph.add("output", [graph.add("add", [a, b])], name=names[2])
    graph.add("output", [graph.add("concat", [a, b], axis=1)], name=names[3])
    return convert(graph, 127.0)


def images(count, shape=(3, 6, 5), seed=1):
    return np.random.default_rng(seed).normal(size=(count, *shape)).astype(np.float32)
