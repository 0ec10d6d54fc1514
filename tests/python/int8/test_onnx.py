"""Int8 models from and to ONNX, against onnxruntime."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from roundel import Int8Model, _core
from roundel._int8.graph import Graph, Grid
from roundel._int8.onnx import exporting
from roundel.cli import main
from support.children import NUMPY, python
from support.onnx_models import MODELS, Net, run, sqnr

# Rounding a normal variable to 8 bits leaves about 40 dB, and these models round a few times.
# A misplaced window, axis or constant leaves less than 15.
LEAST_SQNR = 28
EDGES = ("input", "quantize", "dequantize", "output")


@pytest.fixture(autouse=True)
def _in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def operators(model):
    return [node.op for node in model._graph if node.op not in EDGES]


def output_grid(model):
    return [node.grid for node in model._graph if node.op not in ("dequantize", "output")][-1]


def steps_apart(model, a, b):
    assert a.shape == b.shape
    return np.rint(np.abs(a - b) / output_grid(model).scale)


def residual_step(model):
    """The step, in output steps, to which an export rounds a layer before it adds a residual."""
    nodes = list(model._graph)
    last = [node for node in nodes if node.op not in EDGES][-1]
    if last.op not in ("convolution", "linear") or len(last.inputs) == 1:
        return 0
    spans = [n.grid.scale * (n.high - n.low) for n in (last, nodes[last.inputs[1]])]
    return sum(spans) / 254 / last.grid.scale


def tolerance(model):
    """In output steps, for one operator on equal codes. See docs/reference/int8-conversion.md."""
    if step := residual_step(model):
        return 1 + step // 2
    last = [node for node in model._graph if node.op not in EDGES][-1]
    return int(last.op not in ("max_pool", "reshape", "transpose", "slice", "resize", "table"))


def classifier(net):
    x = net.Relu(net.Conv("x", net.random(8, 4, 3, 3) / 6, net.random(8), pads=[1] * 4))
    y = net.Conv(x, net.random(8, 8, 3, 3) / 8, net.random(8), pads=[1] * 4)
    x = net.MaxPool(net.Relu(net.Add(y, x)), kernel_shape=[2, 2], strides=[2, 2])
    x = net.Flatten(net.GlobalAveragePool(x))
    return net.Gemm(x, net.random(10, 8), net.random(10), transB=1)


@pytest.mark.parametrize("name", MODELS)
def test_operator_comes_in_and_goes_out(rng, name):
    build, expected = MODELS[name]
    net = Net(rng)
    x = net.random(6, *net.shape)
    model = Int8Model.from_onnx(net.save("float.onnx", build(net)), x)
    assert operators(model) == expected.split()
    assert sqnr(run("float.onnx", x), model(x)) > LEAST_SQNR

    model.export_onnx("int8.onnx")
    onnx.checker.check_model("int8.onnx", full_check=True)
    x = 2 * x[:5]  # Another batch size, and values past the ends of every grid.
    for fused_path in (None, "fused.onnx"):
        apart = steps_apart(model, run("int8.onnx", x, fused_path=fused_path), model(x))
        assert apart.max() <= tolerance(model)
        # Only near ties differ, but a sum on a grid twice as coarse has many.
        ties = 0.25 if name == "add" else 0.02
        # The rounding before a residual errs evenly within half its step, so by a quarter on
        # average, and the output's own rounding keeps that mean.
        assert apart.mean() < ties + residual_step(model) / 4
    # Nothing but the input and the output is ever a float.
    fused = [node.op_type for node in onnx.load("fused.onnx").graph.node]
    assert (fused.count("QuantizeLinear"), fused.count("DequantizeLinear")) == (1, 1), fused

    again = Int8Model.from_onnx("int8.onnx", keep_grids=True)
    assert steps_apart(model, again(x), model(x)).max() <= tolerance(model)


def test_export_does_not_saturate(rng):
    """Two products of 255 and 127 pass an int16, which would halve this sum."""
    net = Net(rng, (64, 1, 1))
    path = net.save("float.onnx", net.Conv(net.Relu("x"), np.ones((16, 64, 1, 1), np.float32)))
    x = np.ones((1, 64, 1, 1), np.float32)
    Int8Model.from_onnx(path, x).export_onnx("int8.onnx")
    assert run("int8.onnx", x, fused_path="fused.onnx") == pytest.approx(np.full((1, 16, 1, 1), 64))
    fused = onnx.load("fused.onnx").graph
    assert "QLinearConv" in [node.op_type for node in fused.node]
    assert onnx.TensorProto.INT8 not in [tensor.data_type for tensor in fused.initializer]


def test_export_keeps_both_roundings_of_a_requantize(rng):
    graph = Graph()
    node = graph.add("input", shape=(1, 500), name="x")
    for grid in (Grid(0.3, 3, -128, 127), Grid(0.07, 100, 0, 255)):
        node = graph.add("fake_quantize", [node], grid=grid)
    graph.add("output", [node], name="y")
    model = Int8Model._from_graph(graph.prepare().convert())
    model.export_onnx("int8.onnx")
    x = 5 * rng.standard_normal((2, 500), np.float32)
    assert operators(model) == ["requantize"]
    assert steps_apart(model, run("int8.onnx", x, fused_path="fused.onnx"), model(x)).max() <= 1


@pytest.mark.parametrize(
    ("op", "fields"),
    [
        ("max_pool", {"dilation": (3, 1), "pad_before": (2, 0)}),
        ("average_pool", {"dilation": (3, 1), "pad_before": (2, 0), "count_padding": True}),
        ("average_pool", {"dilation": (2, 2), "pad_after": (1, 1)}),
    ],
)
def test_export_of_dilated_pools(rng, op, fields):
    graph = Graph()
    node = graph.add(op, [graph.add("input", shape=(1, 2, 7, 6))], window=(2, 2), **fields)
    graph.add("output", [node])
    model = Int8Model._from_graph(graph.prepare().convert({0: (-2, 2), 1: (-1.7, 1.7)}))
    model.export_onnx("int8.onnx")
    x = rng.standard_normal((3, 2, 7, 6), np.float32)
    apart = steps_apart(model, run("int8.onnx", x, fused_path="fused.onnx"), model(x))
    assert apart.max() <= tolerance(model)


class Samples(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.batches = iter([{"x": x}])

    def get_next(self):
        return next(self.batches, None)


@pytest.mark.parametrize(
    ("activations", "weights", "per_channel", "extra"),
    [
        ("QInt8", "QInt8", False, {}),
        ("QUInt8", "QInt8", True, {}),
        ("QUInt8", "QUInt8", True, {"WeightSymmetric": True}),
        ("QInt8", "QInt8", True, {"ActivationSymmetric": True}),
        ("QUInt8", "QInt8", True, {"AddQDQPairToWeight": True, "QuantizeBias": False}),
        ("QUInt8", "QInt8", True, {"DedicatedQDQPair": True, "UseQDQContribOps": True}),
        ("QUInt8", "QUInt8", False, {}),
    ],
)
def test_onnxruntime_qdq_model(rng, activations, weights, per_channel, extra):
    net = Net(rng)
    x = net.random(16, *net.shape)
    quantization.quantize_static(
        net.save("float.onnx", classifier(net)),
        "qdq.onnx",
        Samples(x),
        activation_type=quantization.QuantType[activations],
        weight_type=quantization.QuantType[weights],
        per_channel=per_channel,
        extra_options=extra,
    )
    model = Int8Model.from_onnx("qdq.onnx", keep_grids=True)
    apart = steps_apart(model, model(x), run("qdq.onnx", x))
    # The grids are the same, so only near ties differ; but asymmetric weights are rounded anew.
    assert apart.max() <= 2
    assert apart.mean() < (0.5 if (weights, extra) == ("QUInt8", {}) else 0.1)


def trained(net, x, weights):
    """As Paddle and torch write it: signed grids, an explicit Relu, float weights behind a pair."""
    scales = np.abs(weights).max(1) / 127
    weights = net.Transpose(net.pair(weights, scales, np.zeros(len(scales), np.int8), axis=0))
    product = net.MatMul(net.pair("x", float(np.abs(x).max() / 127), np.int8(0)), weights)
    return net.Relu(net.Add(product, np.zeros(len(scales), np.float32)))


def test_unsigned_rule_gains_sqnr_and_can_be_turned_off(rng):
    net = Net(rng, (32,))
    # These lie on their grids, so the output's rounding is the only noise.
    x, weights = (rng.integers(-127, 128, (n, 32)).astype(np.float32) / 64 for n in (200, 16))
    x[0, 0] = weights[:, 0] = 127 / 64
    exact = np.maximum(x @ weights.T, 0)
    step = float(exact.max() / 127)
    net.save("qdq.onnx", net.pair(trained(net, x, weights), step, np.int8(0)))
    kept, widened = (Int8Model.from_onnx("qdq.onnx", keep_grids=keep) for keep in (True, False))
    assert operators(kept) == operators(widened) == ["linear"]
    assert output_grid(kept) == (step, 0, -128, 127)
    assert output_grid(widened) == (np.float32(step * 127 / 255), 0, 0, 255)
    assert steps_apart(kept, kept(x), run("qdq.onnx", x)).mean() < 0.001
    assert widened(x).max() == pytest.approx(exact.max())
    assert 5.5 < sqnr(exact, widened(x)) - sqnr(exact, kept(x)) < 6.5  # One more bit is 6 dB.


def test_calibration_fills_the_gaps_of_a_qdq_model(rng):
    net = Net(rng, (32,))
    x = net.random(50, 32)
    net.save("qdq.onnx", trained(net, 2 * x, net.random(16, 32)))
    with pytest.raises(ValueError, match=r"MatMul\d.*calibration data"):
        Int8Model.from_onnx("qdq.onnx")
    model = Int8Model.from_onnx("qdq.onnx", x)
    (quantize,) = (node for node in model._graph if node.op == "quantize")
    assert quantize.grid.scale == np.abs(2 * x).max() / 127
    assert sqnr(run("qdq.onnx", x), model(x)) > 40


@pytest.mark.parametrize(("batch", "opset"), [(1, 9), (4, 13)])
def test_fixed_batch_and_external_data(rng, tmp_path, batch, opset):
    net = Net(rng, batch=batch, opset=opset)
    weights = net.random(288, 5)
    y = net.MatMul(net.Reshape("x", [batch, -1]), weights)
    (tmp_path / "folder").mkdir()
    net.save("folder/float.onnx", y, save_as_external_data=True, location="weights")
    x = net.random(7, *net.shape)
    model = Int8Model.from_onnx("folder/float.onnx", x)
    assert sqnr(x.reshape(7, -1) @ weights, model(x)) > LEAST_SQNR
    (tmp_path / "folder/weights").unlink()
    with pytest.raises(ValueError, match="external data"):
        Int8Model.from_onnx("folder/float.onnx", x)


def test_forms_of_calibration_data_agree(rng):
    net = Net(rng, (4, "height", "width"))
    net.save("float.onnx", net.Mul("a", "b"), net.Relu("b"), inputs=("a", "b"))
    a, b = net.random(2, 6, 4, 3, 2)
    forms = [(a, b), {"b": b, "a": a, "labels": None}, iter([(a[:1], b[:1]), (a[1:], b[1:])])]
    forms.append([[a[:2], b[:2], np.arange(2)], [a[2:], b[2:], np.arange(4)]])  # With labels.
    models = [Int8Model.from_onnx("float.onnx", data) for data in forms]
    assert len({model._graph.to_bytes() for model in models}) == 1
    assert (models[0].input_names, models[0].output_names) == (("a", "b"), ("Mul0:0", "Relu1:0"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "needs calibration data"),
        ([], "no sample"),
        (np.zeros((0, 4)), "no sample"),
        (np.zeros((2, 5)), r"shape \(2, 5\), but must have \(N, 4\)"),
        (np.full((2, 4), np.nan), "NaN"),
        ({"y": np.ones((2, 5)), "z": None}, r"inputs are \['x'\]"),
    ],
)
def test_bad_calibration_data(rng, data, message):
    net = Net(rng, (4,))
    with pytest.raises(ValueError, match=message):
        Int8Model.from_onnx(net.save("float.onnx", net.Relu("x")), data)


def test_every_refusal_is_listed_by_node_name(rng):
    net = Net(rng)
    net.Einsum("x", equation="abcd->a", name="unused")
    x = net.Softmax("x", name="soft")
    x = net.Pad(net.Relu(x, name="fine"), [0, 0, 1, 1] * 2, mode="reflect", name="mirror")
    x = net.Resize(x, "", np.float32([1, 1, 2, 2]), mode="linear", name="smooth")
    x = net.Resize(x, "", np.float32([1, 1, 0.5, 0.7]), name="centred")
    x = net.Mul(x, net.Cast(net.Gather(net.Shape("x"), np.int64(0)), to=1), name="by_batch")
    x = net.Flatten(x, axis=2, name="merge")
    with pytest.raises(ValueError, match="cannot run in int8") as caught:
        Int8Model.from_onnx(net.save("float.onnx", net.LogSoftmax(x, name="last")))
    lines = str(caught.value).split("node '")[1:]
    names = ["soft", "mirror", "smooth", "centred", "by_batch", "merge", "last"]
    assert [line.split("'")[0] for line in lines] == names
    assert "mode is 'reflect'" in lines[1]


def test_command(rng, tmp_path, capsys):
    net = Net(rng)
    x = net.random(8, *net.shape)
    net.save("float.onnx", classifier(net))
    np.savez("data.npz", images=x, labels=np.arange(8))
    line = "convert float.onnx --calibrate data.npz --method mse -o model.rdl"
    script = "import sys, roundel.cli as c; sys.modules['torch'] = None; sys.exit(c.main())"
    python("-c", script, *line.split(), after=NUMPY)
    expected = Int8Model.from_onnx("float.onnx", x, method="mse")
    np.testing.assert_array_equal(Int8Model.load("model.rdl")(x), expected(x))
    assert sqnr(run("float.onnx", x), expected(x)) > LEAST_SQNR

    (tmp_path / "empty").touch()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for wrong, message in [
        (line, "pass --force"),
        ("convert float.onnx -o model.rdl --force", "needs calibration data"),
        ("convert float.onnx --method kl -o new", "needs --calibrate"),
        ("convert float.onnx --calibrate data.npz -o data.npz -f", "is the input"),
        ("convert data.npz -o new", "not an ONNX model"),
        ("convert empty -o new", "is empty"),
        ("convert missing.onnx -o new", "No such file"),
    ]:
        assert main(wrong.split()) in (1, 2)
        assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_every_operator_of_a_converted_graph_can_be_exported():
    folded = {"batch_norm", "bias", "fake_quantize"}
    assert set(_core.operator_names()) == {*exporting._OPERATORS, *EDGES, *folded}


def test_every_exported_operator_comes_in_from_some_model():
    imported = {op for _, expected in MODELS.values() for op in expected.split()}
    assert imported == set(exporting._OPERATORS) - {"quantize", "requantize"}
