"""By default an ONNX model converts well or is refused, and so does its calibration data."""

import re

import numpy as np
import pytest

from roundel import Int8Model
from roundel._int8.onnx import calibration
from roundel.cli import main
from support.onnx_models import Net, run, sqnr

F = np.float32
MEAN, SPREAD = F([0, 1, 40, 50000]), F([1, 0.1, 10, 20000])


@pytest.fixture(autouse=True)
def _in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def standardised(n):
    y = n.MatMul(n.Div(n.Sub("x", MEAN), SPREAD), n.random(4, 8))
    return y, lambda count: n.random(count, 4) * SPREAD + MEAN


def folded(n):
    weights = n.random(4, 32) / SPREAD[:, None]
    y = n.MatMul(n.Relu(n.Gemm("x", weights, -MEAN @ weights)), n.random(32, 8))
    return y, lambda count: n.random(count, 4) * SPREAD + MEAN


def detector(n):
    boxes, scores = (n.Sigmoid(n.Conv("x", n.random(k, 8, 1, 1) / 2)) for k in (4, 3))
    return n.Concat(n.Mul(boxes, 640.0), scores, axis=1), lambda count: n.random(count, 8, 4, 4)


def joined_features(n):
    large = n.MatMul("x", 1000 * n.random(16, 8))
    both = n.Concat(large, n.MatMul("x", n.random(16, 8)), axis=1)
    y = n.MatMul(both, n.random(16, 8) / F([[1000]] * 8 + [[1]] * 8))
    return y, lambda count: n.random(count, 16)


def logarithm(n):
    y = n.MatMul(n.Log(n.Clip("x", 1e-6)), n.random(40, 16))
    return y, lambda count: np.exp(3 * n.random(count, 40))


def root(n):
    return n.MatMul(n.Sqrt("x"), n.random(16, 8)), lambda count: n.random(count, 16) ** 2


def rms_norm(n, divide=False):
    square = n.ReduceMean(n.Pow("x", 2.0), [-1])
    size = n.Sqrt(n.Add(square, 1e-6))
    y = n.MatMul(n.Div("x", size) if divide else n.Mul("x", n.Reciprocal(size)), n.random(32, 32))
    return y, lambda count: n.random(count, 8, 32) * np.logspace(0, 2, 8, dtype=F)[:, None]


def layer_norm_with_outlier(n):
    stream = n.Add("x", n.MatMul(n.Tanh("x"), n.random(32, 32) / 6))
    centred = n.Sub(stream, n.ReduceMean(stream, [-1]))
    size = n.Sqrt(n.Add(n.ReduceMean(n.Mul(centred, centred), [-1]), 1e-5))

    def data(count):
        x = n.random(count, 8, 32)
        x[:, 0, 3] = 600
        return x

    return n.Div(centred, size), data


def mask(n, fill=-1e4):
    y = n.Sigmoid(n.Add(n.MatMul("x", n.random(16, 8) / 3), F([0] * 6 + [fill] * 2)))
    return y, lambda count: n.random(count, 16)


# Each with its input's shape, and the layers whose weights must stay int8.
HARD = {
    "standardised": (standardised, (4,), 1),
    "folded": (folded, (4,), 1),
    "detector": (detector, (8, 4, 4), 2),
    "joined_features": (joined_features, (16,), 2),
    "logarithm": (logarithm, (40,), 1),
    "root": (root, (16,), 1),
    "rms_norm": (rms_norm, (8, 32), 1),
    "rms_norm_dividing": (lambda n: rms_norm(n, divide=True), (8, 32), 1),
    "outlier": (layer_norm_with_outlier, (8, 32), 1),
    "mask": (mask, (16,), 1),
    "lowest_mask": (lambda n: mask(n, np.finfo(F).min), (16,), 1),
}


def saved(rng, name):
    build, shape, _ = HARD[name]
    net = Net(rng, shape)
    y, data = build(net)
    net.save("float.onnx", y)
    return data


@pytest.mark.parametrize("name", HARD)
def test_what_8_bits_cannot_hold_stays_in_floats(rng, name):
    data = saved(rng, name)
    samples, x = data(512), data(32)
    model = Int8Model.from_onnx("float.onnx", samples)
    want, got = run("float.onnx", x), model(x)
    model.export_onnx("mixed.onnx")
    exported = run("mixed.onnx", x, fused_path="fused.onnx")
    for part in (np.s_[:], np.s_[:, :1], np.s_[:, 4:6]):  # Small slices count too.
        assert sqnr(want[part], got[part]) > 25
        assert sqnr(want[part], exported[part]) > 25
    heavy = [n for n in model._graph if n.weight_codes is not None and n.weight_codes[0].size > 1]
    assert len(heavy) == HARD[name][2]
    measured = sqnr(run("float.onnx", samples), model(samples))
    assert model.agreement.outputs[0].sqnr == pytest.approx(measured, abs=0.01)


@pytest.mark.parametrize(
    ("name", "culprit"), [("logarithm", "Log1"), ("detector", "Sigmoid3"), ("mask", "MatMul0")]
)
def test_a_ruined_model_is_refused_by_name_and_the_advice_works(rng, name, culprit):
    x = saved(rng, name)(64)
    with pytest.raises(ValueError, match=f"node '{culprit}' .* is most to blame") as caught:
        Int8Model.from_onnx("float.onnx", x, all_integer=True)
    least = float(re.search(r"min_sqnr=(\S+)", str(caught.value))[1])
    model = Int8Model.from_onnx("float.onnx", x, all_integer=True, min_sqnr=least)
    assert all(n.grid or n.op in ("input", "dequantize", "output") for n in model._nodes)
    assert least <= model.agreement.score < least + 1


@pytest.mark.parametrize("rows", [2, 2048])
def test_floats_take_over_sound_layers_only_if_those_are_small(rng, rows):
    """Each product is as good as any in int8, but the result is their small difference."""
    net = Net(rng, (rows, 32))
    weights = net.random(32, 32)
    a, b = (net.Tanh(net.MatMul("x", w / 9)) for w in (weights, weights + net.random(32, 32) / 999))
    net.save("float.onnx", net.Sub(a, b))
    x = net.random(2, rows, 32)
    if rows > 2:
        with pytest.raises(ValueError, match="int8 ruins this model, and node '"):
            Int8Model.from_onnx("float.onnx", x)
    else:
        assert sqnr(run("float.onnx", x), Int8Model.from_onnx("float.onnx", x)(x)) > 60


def test_an_output_keeps_its_variation_around_a_large_mean(rng):
    net = Net(rng, (16,))
    net.save("float.onnx", net.Gemm("x", net.random(16, 2) / 4, F([1013, 990])))
    x = net.random(64, 16)
    want, got = run("float.onnx", x), Int8Model.from_onnx("float.onnx", x)(x)
    assert sqnr(want - want.mean(0), got - want.mean(0)) > 30


def test_floats_before_the_grids_of_a_qdq_model_stay_floats(rng):
    net = Net(rng, (40,))
    y = net.MatMul(net.pair(net.Log(net.Clip("x", 1e-6)), 0.1, np.int8(0)), net.random(40, 8))
    x = np.exp(3 * net.random(64, 40))
    model = Int8Model.from_onnx(net.save("qdq.onnx", y), x)
    assert sqnr(run("qdq.onnx", x), model(x)) > 35
    assert [node.grid.scale for node in model._nodes if node.op == "quantize"] == [F(0.1)]


def test_the_command_reports_floats_and_agreement(rng, capsys):
    x = saved(rng, "logarithm")(64)
    np.save("x.npy", x)
    line = "convert float.onnx --calibrate x.npy -o model.rdl"
    assert main(f"{line} --all-integer".split()) == 1
    advice = re.search(r"--min-sqnr=[^)]+", capsys.readouterr().err)[0]
    assert main(f"{line} --all-integer {advice}".split()) == 0
    assert "floats:" not in capsys.readouterr().out
    assert main(f"{line} --force".split()) == 0
    said = capsys.readouterr().out
    assert main(["run", "model.rdl", "x.npy", "-o", "y.npy", "--profile"]) == 0
    assert main(["inspect", "model.rdl"]) == 0
    assert "Kept in floats: Log1" in said
    assert f"SQNR {sqnr(run('float.onnx', x), np.load('y.npy')):.1f} dB" in said


def test_conversions_are_judged_on_samples_from_all_of_a_long_stream():
    sampler = calibration._Sampler()
    for batch in np.array_split(np.arange(20000, dtype=F)[:, None], 7):
        sampler.add([batch])
    assert np.ravel(sampler.rows).tolist() == list(range(0, 20000, 8))


@pytest.fixture
def x(rng):
    net = Net(rng, (8,))
    net.save("float.onnx", net.MatMul("x", net.random(8, 8)))
    return net.random(24, 8)


def numbered(pattern, batches):
    return {pattern.format(at): batch for at, batch in enumerate(batches)}


FILES = {
    "batches": lambda x: numbered("arr_{}", np.split(x, 12)),
    "named_batches": lambda x: numbered("{}.x", np.split(x, 2)) | numbered("{}.y", [x, x]),
    "batches_and_labels": lambda x: numbered("{}.0", np.split(x, 2)) | numbered("{}.1", x.T[:2]),
    "float_labels": lambda x: {"labels": x[:, 0], "images": x},
    "named": lambda x: {"target": 9 * x, "x": x},
}


@pytest.mark.parametrize("form", FILES)
def test_files_of_batches_and_labels_are_read(x, form):
    np.savez("data.npz", **FILES[form](x))
    assert main(["convert", "float.onnx", "--calibrate", "data.npz", "-o", "model.rdl"]) == 0
    assert main(["run", "model.rdl", "data.npz", "-o", "y.npy"]) == 0
    np.testing.assert_array_equal(np.load("y.npy"), Int8Model.from_onnx("float.onnx", x)(x))


def test_stacks_and_pairs_are_read(x):
    forms = [x, x.reshape(3, 8, 8), (x, np.arange(24)), [x[:12], x[12:]], (x, list(range(24)))]
    forms.append((x, np.eye(24)))
    assert len({Int8Model.from_onnx("float.onnx", data)._graph.to_bytes() for data in forms}) == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: {"x": x.astype("u1"), "mean": x[:1]}, "for 'x' is uint8, but must be floats"),
        (lambda x: {"images": x.astype("u1"), "mean": x[:1]}, "ambiguous: 'images', 'mean'"),
        (lambda x: {"0.0": x, "0.1": x, "1.0": x, "1.1": x}, "ambiguous"),
        (lambda x: {"arr_0": x, "arr_1": 9 * x}, "ambiguous: 'arr_0', 'arr_1'"),
        (lambda x: {"a": x[0], "b": x.T}, "store an array of shape (N, 8) as 'x'"),
        (lambda x: {"x": x[0]}, "add the batch axis"),
        (lambda x: {"x": 0 * x}, "for 'x' is all zeros"),
    ],
)
def test_doubtful_files_are_refused_with_the_cause(x, tmp_path, capsys, make, message):
    np.savez("data.npz", **make(x))
    assert main(["convert", "float.onnx", "--calibrate", "data.npz", "-o", "model.rdl"]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "model.rdl").exists()


def test_a_long_expression_does_not_recurse(rng):
    net, y = Net(rng, (16,)), "x"
    for _ in range(1500):
        y = net.Neg(y)
    x = net.random(4, 16)
    model = Int8Model.from_onnx(net.save("float.onnx", y), x)
    assert sqnr(x, model(x)) > 35


def test_many_tensors_at_once_keep_their_values(rng):
    net, weights = Net(rng, (8,)), rng.standard_normal((300, 8, 2), F)
    net.save(
        "float.onnx", net.Concat(*(net.Relu(net.Neg(net.MatMul("x", w))) for w in weights), axis=1)
    )
    x = net.random(8, 8)
    assert (
        sqnr(np.maximum(-x @ np.hstack(weights), 0), Int8Model.from_onnx("float.onnx", x)(x)) > 30
    )


def test_a_window_far_larger_than_its_input(rng):
    net = Net(rng, (64, 7, 7))
    fields = {"kernel_shape": [4000] * 2, "strides": [4000] * 2, "count_include_pad": 1}
    x = net.random(4, 64, 7, 7) + 1
    model = Int8Model.from_onnx(
        net.save("float.onnx", net.AveragePool("x", ceil_mode=1, **fields)), x
    )
    assert sqnr(x.mean((2, 3), keepdims=True), model(x)) > 35


def test_a_lopsided_tensor_uses_all_its_codes(rng):
    net = Net(rng, (64,))
    x = rng.uniform(-1, 4, (8, 64)).astype(F)
    x[0, :2] = -1, 4
    model = Int8Model.from_onnx(net.save("float.onnx", net.Flatten("x")), x)
    step = F(5 / 255)
    np.testing.assert_array_equal(model(x), np.rint(x / step) * step)


@pytest.mark.parametrize(
    ("shape", "weights", "options"),
    [
        ((5, 32), (32, 4), None),
        ((32, 1, 1), (4, 32, 3, 3), {"pads": [1, 1, 1, 1]}),
        ((32, 4, 6), (6, 16, 3, 2), {"pads": [2, 0, 1, 1], "strides": [2, 1], "group": 2}),
        ((32, 5), (4, 32, 3), {"pads": [3, 0], "dilations": [2]}),
    ],
)
def test_a_bias_makes_up_for_its_rounded_weights(rng, shape, weights, options):
    """Every weight but the largest rounds to zero, and the channels have unlike means."""

    def save(w):
        net = Net(rng, shape)
        return net.save(
            "float.onnx", net.Conv("x", w, **options) if options else net.MatMul("x", w)
        )

    x = rng.integers(0, 128, (64, *shape)).astype(F)
    np.moveaxis(x, 1 if options else -1, 0)[:16] += 128
    lost = rng.uniform(0.2, 0.45, weights).astype(F)
    np.moveaxis(lost, 1 if options else 0, 0)[0] = 0
    wanted = run(save(lost), x)
    found = Int8Model.from_onnx(save(np.where(lost, lost, 127)), x)
    layer = next(found._graph[at] for at, node in enumerate(found._nodes) if node.channels)
    biases = layer.bias_codes * layer.weight_scales  # The input's scale is 1.
    means = np.moveaxis(wanted, 1 if options else -1, 0).reshape(len(biases), -1).mean(1)
    # Places in a channel differ in their means by chance.
    np.testing.assert_allclose(biases, means, rtol=0.02)


@pytest.mark.parametrize("sign", [1, -1])
def test_an_output_keeps_the_sign_that_the_samples_lack(rng, sign):
    net = Net(rng, (16,))
    w, x = net.random(16, 1), net.random(256, 16)
    path = net.save("float.onnx", net.MatMul("x", w))
    model = Int8Model.from_onnx(path, x[sign * (x @ w)[:, 0] > 0.5])
    assert sqnr(x @ w, model(x)) > 20
