"""Graphs and observers as the package's own importers see them."""

import copy
import dataclasses
import gc
import pickle

import numpy as np
import pytest

from roundel import Int8Model, _core
from roundel._int8.graph import _ARRAYS, Graph, Grid, Node, Observer
from support.small_int8 import classifier, convert


def with_input(*shape):
    graph = Graph()
    graph.add("input", name="x", shape=(1, *shape))
    return graph


ONES = np.ones(4, np.float32)
CASES = [
    (
        "convolution",
        {
            "weights": np.arange(72.0).reshape(3, 2, 2, 6).T,
            "bias": np.arange(6.0),
            "weight_scales": np.arange(1.0, 7.0),
            "groups": 2,
            "stride": (1, 2),
            "dilation": (2, 1),
            "pad_before": (1, 0),
            "pad_after": (0, 2),
        },
        (1, 6, 7, 5),
    ),
    ("linear", {"weights": np.arange(27.0).reshape(3, 9), "name": "größe"}, (1, 4, 8, 3)),
    (
        "batch_norm",
        {"weights": ONES, "bias": 2 * ONES, "mean": 3 * ONES, "variance": 4 * ONES, "epsilon": 0.1},
        (1, 4, 8, 9),
    ),
    ("bias", {"bias": np.arange(8.0), "axis": 2}, (1, 4, 8, 9)),
    ("average_pool", {"window": (2, 3), "stride": (2, 3), "count_padding": True}, (1, 4, 4, 3)),
    ("slice", {"axis": 3, "start": 1, "stop": 8, "step": 2}, (1, 4, 8, 4)),
    ("transpose", {"order": (0, 3, 1, 2)}, (1, 9, 4, 8)),
    ("scale", {"factor": -0.75}, (1, 4, 8, 9)),
    ("table", {"evaluate": np.abs, "non_negative": True}, (1, 4, 8, 9)),
    ("fake_quantize", {"grid": Grid(0.25, -3, -128, 127)}, (1, 4, 8, 9)),
]


@pytest.mark.parametrize(("op", "fields", "shape"), CASES, ids=[case[0] for case in CASES])
def test_a_node_comes_back_as_it_was_given(op, fields, shape):
    graph = with_input(4, 8, 9)
    assert graph.add(op, [0], **fields) == 1
    node = graph[-1]
    assert (node.op, node.inputs, node.shape) == (op, (0,), shape)
    for key, value in fields.items():
        assert np.array_equal(getattr(node, key), value), key


@pytest.mark.parametrize(
    ("op", "inputs", "fields", "message"),
    [
        ("softmax", [0], {}, "unknown operator 'softmax'"),
        ("relu", [1], {}, "reads node 1"),
        ("relu", [0], {"bias": ONES}, "takes no bias"),
        ("relu", [0], {"name": "a\0b"}, "NUL"),
        ("linear", [0], {"weights": np.ones((3, 8))}, r"\(3, 8\), but needs \(3, 9\)"),
        ("linear", [0], {"weights": np.ones((3, 9)), "bias": ONES}, r"needs \(3,\)"),
        ("convolution", [0], {"weights": np.ones((2, 3, 1, 1))}, r"needs \(2, 4, 1, 1\)"),
        ("convolution", [0], {"weights": np.ones((2, 4, 1))}, "window"),
        ("bias", [0], {"bias": ONES, "axis": 2}, r"needs \(8,\)"),
        ("reshape", [0], {"shape": (1,) * 6 + (288,)}, "at most 6"),
        ("slice", [0], {"axis": 1, "start": -1, "stop": 2, "step": 1}, "start must be in 0"),
    ],
)
def test_a_bad_node_is_refused_and_not_added(op, inputs, fields, message):
    graph = with_input(4, 8, 9)
    with pytest.raises(ValueError, match=message):
        graph.add(op, inputs, **fields)
    assert len(graph) == 1
    with pytest.raises(IndexError):
        graph[1]


def test_a_window_has_no_more_axes_than_the_input():
    with pytest.raises(ValueError, match=r"window \(3, 3\), but its input of shape \(1, 2, 9\)"):
        with_input(2, 9).add("convolution", [0], weights=np.ones((2, 2, 3, 3)))


def table_graph(evaluate):
    graph = with_input(3)
    graph.add("output", [graph.add("table", [0], evaluate=evaluate)])
    return graph


def test_a_tables_function_outlives_the_float_graph():
    prepared = table_graph(lambda x: x * x).prepare()
    gc.collect()
    model = Int8Model._from_graph(prepared.convert(dict.fromkeys(range(3), (-127, 127))))
    assert model([[-3.0, 5.0, 20.0]]).tolist() == [[9, 25, 127]]


def test_a_tables_function_may_fail():
    with pytest.raises(ZeroDivisionError):
        convert(table_graph(lambda x: 1 // 0))
    with pytest.raises(ValueError, match="made 2 values"):
        convert(table_graph(lambda x: x[:2]))


def test_a_converted_node_shows_its_integers():
    nodes = {node.op: node for node in classifier()._graph}
    conv = nodes["convolution"]
    assert (conv.function, conv.fused, conv.origin) == ("relu", (1, 2), 2)
    assert conv.grid == Grid(float(np.float32(4) / np.float32(255)), 0, 0, 255)
    assert (np.abs(conv.weight_codes).max(axis=(1, 2, 3)) == 127).all()
    assert (conv.bias_codes.dtype, conv.bias_codes.shape) == (np.int32, (8,))
    assert nodes["output"].grid is None


def test_a_copy_of_an_observer_goes_on_by_itself():
    observer = Observer("moving_average", momentum=0.5)
    observer.observe(np.float16([-2, 4]))
    for twin in (copy.deepcopy(observer), pickle.loads(pickle.dumps(observer))):
        twin.observe(np.float64([-4, 100, 8])[::2])
        assert twin.range(False) == (-3, 6)
    assert observer.range(False) == (-2, 4)


def test_an_observer_reads_tensors():
    torch = pytest.importorskip("torch")
    observer = Observer("minmax")
    observer.observe(torch.tensor([[-1.5, 2.0]], dtype=torch.bfloat16, requires_grad=True).T)
    assert observer.range(False) == (-1.5, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "entropy"}, "minmax, moving_average, percentile, mse, kl, not 'entropy'"),
        ({"method": "percentile", "percentile": 0}, "percentile"),
        ({"method": "percentile", "percentile": 101}, "percentile"),
    ],
)
def test_bad_options_of_an_observer(options, message):
    with pytest.raises(ValueError, match=message):
        Observer(**options)


def test_the_extension_knows_every_field_of_a_node():
    """One that python/ext/node.c lacks would reach the library as zero."""
    described = _core.graph_node(with_input(4)._handle, 0)
    assert {field.name for field in dataclasses.fields(Node)} == {*described, *_ARRAYS}
