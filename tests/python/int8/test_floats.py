"""The float forms of a converted graph's operators, against NumPy, libm and onnxruntime."""

import math
import pickle

import numpy as np
import onnx
import pytest

import roundel
from roundel import Int8Model, _core
from roundel._int8.graph import Graph, Grid, Instruction, Precision
from roundel._int8.onnx import formulas, precisions
from support.onnx_models import MODELS, Net, run, sqnr

F = np.float32


@pytest.fixture(autouse=True)
def _in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def converted(graph, precision, ranges=None):
    prepared = graph.prepare()
    return Int8Model._from_graph(prepared.convert(ranges, [precision] * len(prepared)))


def single(op, shape, precision=Precision.FLOAT, ranges=None, **fields):
    graph = Graph()
    graph.add("output", [graph.add(op, [graph.add("input", shape=(1, *shape[1:]))], **fields)])
    return converted(graph, precision, ranges)


def import_with(monkeypatch, path, x, choose):
    """Import with `choose(index)` as each node's precision."""

    def convert(search, _):
        chosen = [Precision(choose(index)) for index in range(len(search.nodes))]
        return Int8Model._from_graph(search.prepared.convert(search.calibration.ranges, chosen))

    monkeypatch.setattr(precisions._Search, "convert", convert)
    return Int8Model.from_onnx(path, x, all_integer=True, min_sqnr=-math.inf)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "as_strided"])
def test_every_operator_in_floats_and_mixed(rng, monkeypatch, name):
    net = Net(rng)
    x = net.random(5, *net.shape)
    want = run(net.save("float.onnx", MODELS[name][0](net)), x)
    # float32 leaves 120 dB or more, and a few roundings to 8 bits 28.
    choices = [(lambda _: 2, 110), (lambda _: 1, 28), (lambda i: i % 2, 28), (lambda i: ~i % 3, 28)]
    for choose, least in choices:
        model = import_with(monkeypatch, "float.onnx", x, choose)
        got = model(x)
        assert sqnr(want, got) > least
        assert pickle.loads(pickle.dumps(model))(x[1:]).tobytes() == got[1:].tobytes()
        model.export_onnx("mixed.onnx")
        onnx.checker.check_model("mixed.onnx", full_check=True)
        # Where there are codes, near ties may be rounded the other way.
        assert sqnr(got, run("mixed.onnx", x, fused_path="fused.onnx")) > max(least, 36)


def convolve(x, weights, groups, dtype):
    """With a padding of 1, summed in the order of docs/reference/int8-formulas.md."""
    channels, inputs, *window = weights.shape
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]).astype(dtype)
    sums = np.zeros((len(x), channels, *x.shape[2:]), dtype)
    first = np.arange(channels) // (channels // groups) * inputs
    for i, j, k in np.ndindex(*window, inputs):
        taps = padded[:, first + k, i : i + x.shape[2], j : j + x.shape[3]]
        sums += taps * weights[:, k, i, j, None, None].astype(dtype)
    return sums


@pytest.mark.parametrize("precision", [Precision.FLOAT_OUTPUT, Precision.FLOAT])
@pytest.mark.parametrize("groups", [1, 2, 70])
def test_filters_follow_the_formulas_to_the_bit(rng, precision, groups):
    x = rng.standard_normal((9, 70, 12, 11), F)
    weights, bias = rng.standard_normal((70, 70 // groups, 3, 3), F), rng.standard_normal(70, F)
    graph = Graph()
    port = graph.add("input", shape=(1, *x.shape[1:]))
    pads = {"pad_before": (1, 1), "pad_after": (1, 1)}
    last = graph.add("convolution", [port], weights=weights, bias=bias, groups=groups, **pads)
    graph.add("output", [graph.add("relu6", [graph.add("add", [last, port])])])
    model = converted(graph, precision, {0: (-4, 4)})
    if precision == Precision.FLOAT:
        products = convolve(x, weights, groups, F) + bias[:, None, None]
    else:
        step, steps = F(4) / F(127), np.abs(weights).max((1, 2, 3)) / F(127)
        codes = np.rint(x / step).clip(-127, 127), np.rint(weights / steps[:, None, None, None])
        both = float(step) * steps.astype(float)[:, None, None]
        sums = convolve(*codes, groups, np.int64) + np.rint(bias[:, None, None] / both)
        products = sums.astype(F) * both.astype(F)
    want = (products + x).clip(0, 6)
    threads = roundel.get_num_threads()
    try:
        for count in (1, 3):
            roundel.set_num_threads(count)
            np.testing.assert_array_equal(model(x), want)
    finally:
        roundel.set_num_threads(threads)


LIBM = {
    "floor": np.floor,
    "round": np.rint,
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "softplus": lambda x: np.logaddexp(0, x),
    "sin": np.sin,
    "cos": np.cos,
    "atan": np.arctan,
}


def arguments(rng, largest):
    sizes = np.exp(rng.uniform(-30, math.log(largest), 3000)), rng.uniform(0, 8, 2000)
    sizes = np.concatenate([*sizes, 1 + rng.uniform(-1e-4, 1e-4, 99), [0, 1, 1e-42, np.inf]])
    return np.concatenate([sizes, -sizes]).astype(F)[None]


def assert_within_a_step(got, exact):
    """Two near-exact float64 values can round to neighbours, and rarely do."""
    want = exact.astype(F)
    np.testing.assert_allclose(got, want, rtol=2**-23, atol=2**-149)
    assert np.mean((got != want) & ~np.isnan(want)) < 0.01


@pytest.mark.parametrize("primitive", LIBM)
def test_functions_match_libm(rng, primitive):
    x = arguments(rng, 1e4 if primitive in ("sin", "cos") else 1e38)
    model = single("table", x.shape, formula=(Instruction("argument"), Instruction(primitive)))
    with np.errstate(all="ignore"):
        assert_within_a_step(model(x), LIBM[primitive](x.astype(float)))


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, -1, -2, 0.25, -1.5])
def test_powers_match_libm(rng, exponent):
    x = arguments(rng, 1e38)[:, :-1]
    formula = formulas.Term("power", formulas.ARGUMENT, exponent).formula()
    with np.errstate(all="ignore"):
        assert_within_a_step(
            single("table", x.shape, formula=formula)(x), x.astype(float) ** exponent
        )


ATTRIBUTES = {"Gelu": {"approximate": "tanh"}, "Shrink": {"bias": 0.3}, "Celu": {"alpha": 2.0}}


@pytest.mark.parametrize("op", sorted(formulas.OPERATORS))
def test_onnx_functions_match_onnxruntime_both_ways(rng, monkeypatch, op):
    for attributes in ({}, ATTRIBUTES[op]) if op in ATTRIBUTES else ({},):
        net = Net(rng, (200,), opset=24 if op == "Swish" else 20)
        x = 2 * net.random(2, 200)
        x = np.abs(x) if op in ("Log", "Sqrt", "Pow") else x
        number = [0.7] if op in {*formulas.BINARY, "Sum", "PRelu"} else []
        y = getattr(net, op)(net.Neg(net.Neg("x")), *number, **attributes)
        model = import_with(monkeypatch, net.save("float.onnx", y), x, lambda _: 2)
        model.export_onnx("out.onnx")
        for path in ("float.onnx", "out.onnx"):  # onnxruntime approximates some functions.
            np.testing.assert_allclose(model(x), run(path, x), rtol=2e-5, atol=2e-6)


def test_every_primitive_can_be_exported():
    others = {"argument", "constant", "greater"}
    assert set(_core.primitive_names()) == {*(formulas.UNARY | formulas.BINARY).values(), *others}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"formula": (Instruction("exp"),)}, "operand 0 is 0, but must be an earlier instruction"),
        ({"formula": (Instruction("argument", b=1),)}, "operand 1 is 1, but must be 0"),
        ({}, "either evaluate or instructions"),
        ({"evaluate": np.exp}, "to run on floats it needs instructions"),
    ],
)
def test_bad_formulas(fields, message):
    with pytest.raises(ValueError, match=message):
        single("table", (1, 2), **fields)


def test_a_trained_grid_after_floats_is_kept_and_refuses_nan():
    graph = Graph()
    formula = formulas.Term("log", formulas.ARGUMENT).formula()
    last = graph.add("table", [graph.add("input", shape=(1, 3))], formula=formula)
    graph.add("output", [graph.add("fake_quantize", [last], grid=Grid(0.5, 0, -9, 9))])
    model = converted(graph, Precision.FLOAT)
    assert model(F([[0, 0.1, 3]])).tolist() == [[-4.5, -2.5, 1]]
    with pytest.raises(ValueError, match="computes a NaN, which node 2 cannot quantize"):
        model(F([[1, -1, 1]]))


@pytest.mark.parametrize("precision", [Precision.INT8, Precision.FLOAT])
@pytest.mark.parametrize(("op", "reduce"), [("max_pool", np.max), ("average_pool", np.mean)])
def test_a_pool_costs_by_its_input_and_not_its_window(rng, precision, op, reduce):
    x, size = rng.integers(-127, 128, (2, 5, 4, 4)).astype(F), 10**9
    fields = {"window": (size, size), "pad_after": (size - 4, size - 4)}
    model = single(op, x.shape, precision, {0: (-127, 127), 1: (-127, 127)}, **fields)
    want = reduce(x, (2, 3), keepdims=True)
    np.testing.assert_array_equal(model(x), want if precision else np.rint(want))


def test_onnxruntime_leaves_exported_float_weights_alone(rng):
    """Between a DequantizeLinear and a QuantizeLinear, it would give them one int8 scale."""
    graph, weights = Graph(), F([[1, 0], [1000, -1000]]).reshape(2, 2, 1)
    last = graph.add("convolution", [graph.add("input", shape=(1, 2, 9))], weights=weights)
    graph.add("output", [graph.add("scale", [last], factor=1)])
    chosen = [Precision.INT8, Precision.FLOAT, Precision.INT8, Precision.INT8]
    ranges = dict.fromkeys(range(3), (-127, 127))
    Int8Model._from_graph(graph.prepare().convert(ranges, chosen)).export_onnx("mixed.onnx")
    x = rng.integers(-99, 99, (3, 1, 9)).repeat(2, 1).astype(F)
    np.testing.assert_array_equal(run("mixed.onnx", x, fused_path="fused.onnx"), x * F([[1], [0]]))
