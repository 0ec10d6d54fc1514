"""Calibrating, training and converting: the converted model is its simulation."""

import copy
import io
import math

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F

from roundel import _core
from roundel.torch import calibrate, convert, prepare
from support.children import TORCH, python
from support.int8_zoo import ZOO, assert_identical, flat, made, sqnr

# An 8-bit grid that spans four standard deviations gives 41 dB, and ten in a row 31. A call that is
# translated wrongly gives less than 15.
CLOSE = 28


def train(prepared, inputs, steps, optimizer=None, target=0.5):
    optimizer = optimizer or torch.optim.Adam(prepared.parameters(), 0.01)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = (flat(prepared.train()(*inputs)) - target).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def calibrated(name, **options):
    model, prepared, inputs = made(name, **options)
    return model, calibrate(prepared, [inputs]), inputs


@pytest.mark.parametrize("name", ZOO)
def test_codes_are_identical_after_calibration_and_after_training(name):
    model, prepared, inputs = calibrated(name)
    converted = assert_identical(prepared, *inputs)
    expected = model(*inputs)
    assert sqnr(flat(expected), flat(converted(*inputs))) > CLOSE
    assert type(converted(*inputs)) is type(expected)
    assert bool(prepared.report().floats) == (name == "mixed")
    assert_identical(prepared, *(5 * x[:1] for x in inputs))  # Clipped, and a batch of one.

    losses = train(prepared, inputs, 6)
    assert losses[-1] < losses[0]
    assert all(parameter.grad is not None for parameter in prepared.parameters())
    retrained = assert_identical(prepared, *(torch.randn_like(x[:7]) for x in inputs))
    assert not torch.equal(flat(retrained(*inputs)), flat(converted(*inputs)))


def test_the_zoo_holds_every_operator():
    found = set()
    for name in ZOO:
        for segment in made(name)[1]._parts.segments:
            found |= {op.kind for op in segment.ops}
    unreachable = {"fake_quantize", "quantize", "dequantize", "requantize"}
    assert found - {"identity"} == set(_core.operator_names()) - unreachable


@pytest.mark.parametrize("name", ["branches", "sequence", "mixed"])
def test_the_float_pass_is_the_model(name):
    model, prepared, inputs = made(name)
    # An uncalibrated model's float pass, which calibration observes.
    result = prepared._run_float(
        prepared._parts.program.signature.bind(inputs, {}), lambda *_: None
    )
    torch.testing.assert_close(flat(result), flat(model(*inputs)))


def test_the_simulation_calls_no_kernel(monkeypatch):
    _, prepared, inputs = calibrated("branches")
    expected = flat(convert(prepared)(*inputs))
    for name in dir(_core):
        if callable(getattr(_core, name)) and not name.startswith("_"):
            monkeypatch.delattr(_core, name)
    with torch.no_grad():  # Gradients come from a second pass, which rounds with the library.
        assert torch.equal(flat(prepared(*inputs)), expected)


@pytest.mark.parametrize("method", ["moving_average", "percentile", "mse", "kl"])
def test_other_methods_clip_an_outlier(method):
    _, prepared, (x,) = made("residual")
    batches = [(torch.randn(128, 3, 12, 12), "a label") for _ in range(2)]
    batches[1][0][0, 0, 0, 0] = 12
    assert calibrate(prepared, batches).report().tensors[0].scale == torch.tensor(12.0) / 127
    assert 2 / 127 < calibrate(prepared, batches, method).report().tensors[0].scale < 11.99 / 127
    assert_identical(prepared, x)


def test_a_large_bias_a_dead_channel_and_a_dead_tensor():
    _, prepared, inputs = made("residual")
    with torch.no_grad():
        prepared.layers.head.weight[0] *= 1e-9  # Its scale must be doubled many times.
        prepared.layers.conv.weight[1] = 0
        prepared.layers.norm.weight[2] = 0
        prepared.get_parameter("layers.depthwise.1.bias").fill_(-1e4)
    converted = assert_identical(calibrate(prepared, [inputs]), *inputs)
    assert not converted.codes(*inputs)["depthwise.1"].any()
    error = converted(*inputs)[:, 0] - prepared.layers.head.bias[0]
    assert error.abs().max() <= prepared.report().tensors[-1].scale


def test_unsigned_tensors_gain_a_bit():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.ReLU(), nn.Linear(64, 64))
    nn.init.eye_(model[0].weight)
    # The input is on its grid, whatever the signs, so the ReLU's rounding is the only noise.
    model[0].weight.data *= torch.rand(64) + 0.5
    x = torch.randint(-127, 128, (256, 64)).float()
    rows = {}
    for unsigned in (True, False):
        prepared = calibrate(prepare(model, x, unsigned=unsigned), x)
        rows[unsigned] = prepared.report(x).tensors[1]
        codes = assert_identical(prepared, x).codes(x)["0"]
        assert (codes.dtype, codes.max()) == ((torch.uint8, 255) if unsigned else (torch.int8, 127))
    assert (rows[True].signed, rows[False].signed) == (False, True)
    # Half the step is 6.05 dB; the noise is measured on 8,000 values.
    assert rows[True].sqnr - rows[False].sqnr == pytest.approx(6.05, abs=0.3)


@pytest.mark.parametrize("name", ["branches", "sequence"])
def test_codes_are_identical_with_signed_grids_and_learned_scales(name):
    _, prepared, inputs = calibrated(name, unsigned=False, scales="learned")
    train(prepared, inputs, 3)
    assert prepared.log_gains.all()
    codes = assert_identical(prepared, *inputs).codes(*inputs)
    assert {each.dtype for each in codes.values()} == {torch.int8}


def test_gradients_pass_straight_through_what_is_not_clipped():
    linear = nn.Linear(3, 1, bias=False)
    linear.weight.data = torch.tensor([[127.0, 10.25, -3.0]])
    prepared = prepare(linear, torch.zeros(1, 3), scales="learned")
    calibrate(prepared, torch.tensor([[127.0, 0, 0]]))  # Scales of 1 and 127.
    for mode in (True, False):
        prepared.zero_grad()
        x = torch.tensor([[1.25, 200.0, 2.0]], requires_grad=True)
        y = prepared.train(mode)(x)
        y.backward()
        assert y.item() == 11 * 127  # 127 + 127 * 10 - 6 = 1391, which is 10.95 steps.
        assert x.grad.tolist() == [[127, 0, -3]]
        assert prepared.layers.weight.grad.tolist() == [[1, 127, 2]]
        # A scale's gradient is its rounding error, or its limit where it clips.
        assert prepared.log_gains.grad.tolist() == [127 * -0.25 + 10 * 127, 11 * 127 - 1391]


def test_training_mode_follows_the_float_model_and_updates_its_statistics():
    model, prepared, inputs = made("sequence")
    for _ in range(2):  # The first batch sets the ranges, and the second is rounded to them.
        torch.manual_seed(1)
        expected = model.train()(*inputs)
        torch.manual_seed(1)
        result = prepared.train()(*inputs)
    # Batch statistics magnify the noise here; other dropout masks would give under 10 dB.
    assert sqnr(expected, result) > 20
    for name in ("conv.1.running_mean", "norm.running_var"):
        start = made("sequence")[0].get_buffer(name)
        assert sqnr(model.get_buffer(name) - start, prepared.layers.get_buffer(name) - start) > 20


def test_moving_averages_and_freezing():
    _, prepared, (x,) = calibrated("residual")
    threshold = prepared.thresholds[0].item()
    prepared.train()(3 * x)
    assert prepared.thresholds[0].item() == pytest.approx(threshold * (0.99 + 0.01 * 3))
    for statistics, scales in [(True, False), (False, True), (True, True)]:
        before = copy.deepcopy(prepared.freeze(statistics=statistics, scales=scales).state_dict())
        prepared(3 * x)
        after = prepared.state_dict()
        same = {key: torch.equal(before[key], after[key]) for key in before}
        assert (same["layers.norm.running_var"], same["thresholds"]) == (statistics, scales)


def test_frozen_training_simulates_the_folded_model():
    _, prepared, inputs = calibrated("branches")
    exact = flat(prepared.eval()(*inputs))
    near = flat(prepared.freeze().train()(*inputs))
    # Only sums in float32 and the bias's rounding differ, which move a code here and there.
    assert torch.isclose(near, exact).float().mean() > 0.97


@pytest.mark.parametrize("options", [{}, {"unsigned": False, "scales": "learned"}])
def test_a_state_dict_resumes_training(options):
    _, first, inputs = calibrated("branches", **options)
    optimizer = torch.optim.Adam(first.parameters(), 0.01)
    train(first, inputs, 2, optimizer)
    file = io.BytesIO()
    torch.save([first.freeze(scales=False).state_dict(), optimizer.state_dict()], file)
    file.seek(0)
    second = made("branches", **options)[1]
    resumed = torch.optim.Adam(second.parameters())
    for target, state in zip((second, resumed), torch.load(file), strict=True):
        target.load_state_dict(state)
    assert train(second, inputs, 3, resumed) == train(first, inputs, 3, optimizer)


def test_a_converted_model_loads_in_a_new_process(tmp_path):
    cases = []
    for name in ("mixed", "residual"):
        _, prepared, (x,) = calibrated(name)
        converted = convert(prepared)
        cases += [(converted, x, converted(x)), (prepared, x, converted(x))]
    torch.save(cases, tmp_path / "models.pt")
    converted.save(tmp_path / "model.rdl")
    script = """
import roundel, torch
for model, x, y in torch.load("models.pt", weights_only=False):
    assert torch.equal(model(x), y)
assert torch.equal(roundel.Int8Model.load("model.rdl")(x), y)
"""
    python("-c", script, after=TORCH, cwd=tmp_path)
    assert (converted.model.input_names, converted.model.output_names) == (("x",), ("output",))


def test_a_converted_model_stands_alone(tmp_path):
    _, prepared, inputs = calibrated("mixed")
    first = convert(prepared)
    before = first(*inputs)
    train(prepared, inputs, 1)
    second = convert(prepared)
    assert torch.equal(first(*inputs), before)
    assert set(first.state_dict()) == {"_extra_state", "layers.norm.weight", "layers.norm.bias"}
    first.load_state_dict(second.state_dict())
    assert torch.equal(first(*inputs), second(*inputs))
    assert first(inputs[0][:0]).shape == (0, 5)
    with pytest.raises(ValueError, match="'norm' stays in float"):
        first.save(tmp_path / "model.rdl")
    assert not list(tmp_path.iterdir())


def test_a_converted_state_goes_through_safetensors():
    x = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))

    def converted(outputs):
        model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, outputs))
        return convert(calibrate(prepare(model, x), x))

    first, second = converted(3), converted(3)
    state = safetensors.torch.load(safetensors.torch.save(first.state_dict()))
    assert not torch.equal(second(x), first(x))
    second.load_state_dict(state)
    assert torch.equal(second(x), first(x))
    with pytest.raises(ValueError, match="another model's"):
        converted(2).load_state_dict(state)
    with pytest.raises(ValueError, match="cut short"):
        second.load_state_dict(state | {"_extra_state": state["_extra_state"][:-1]})
    assert torch.equal(second(x), first(x))


def test_the_report():
    model, prepared, (x,) = made("residual")
    assert math.isnan(prepared.report().tensors[0].scale)
    report = calibrate(prepared, x).report([x[:20], x[20:]])
    rows = {row.name: row for row in report.tensors}
    assert list(rows) == list(prepared.codes(x))
    assert rows["conv"].fused == ("conv", "norm", "add", "relu")
    assert [name for name, row in rows.items() if not row.signed] == [
        *("stem.0", "pool", "conv", "depthwise.1")
    ]
    stem = prepared.codes(x)["stem.0"] * rows["stem.0"].scale
    assert rows["stem.0"].sqnr == pytest.approx(sqnr(model.stem(x), stem), abs=1e-3)
    assert "conv + norm + add + relu" in str(report)
    assert "layer_norm   there is no such int8 operator" in str(made("mixed")[1].report())


def test_the_report_has_no_sqnr_for_values_that_are_not_finite():
    _, prepared, (x,) = made("residual")
    report = calibrate(prepared, x).report([torch.full_like(x, math.inf)])
    assert math.isnan(report.tensors[0].sqnr)


def test_mistakes_are_refused():
    model, prepared, (x,) = made("residual")
    for early in (lambda: prepared(x), lambda: convert(prepared)):
        with pytest.raises(RuntimeError, match="calibrate it"):
            early()
    thresholds = calibrate(prepared, x).thresholds.clone()
    with pytest.raises(ValueError, match="no sample"):
        calibrate(prepared, iter(()))
    with pytest.raises(ValueError, match="median"):
        calibrate(prepared, x, "median")
    with pytest.raises(ValueError, match=r"cannot calibrate 'x\.quantize'"):
        calibrate(prepared, [2 * x, x * math.nan])
    assert torch.equal(prepared.thresholds, thresholds)
    with pytest.raises(TypeError, match="prepare gave, not a Net"):
        convert(model)
    for module in (prepared, convert(prepared)):
        with pytest.raises(ValueError, match=r"prepared for \(batch, 3, 12, 12\)"):
            module(F.pad(x, (1, 1)))
        with pytest.raises(TypeError, match="float64"):
            module(x.double())
        with pytest.raises(TypeError, match="extra 'y'"):
            module(x, y=x)
        with pytest.raises(ValueError, match="NaN"):
            module(x * math.nan)
    prepared.layers.head.weight.data[0, 0] = math.inf
    for diverged in (lambda: prepared(x), lambda: convert(prepared)):
        with pytest.raises(ValueError, match="head"):
            diverged()
