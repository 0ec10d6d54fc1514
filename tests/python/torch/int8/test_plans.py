"""By default a conversion is good or is refused: what calibration decides, and what is measured."""

import copy
import functools
import inspect
import math
import pickle
import random
import sys

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional as F

from roundel.torch import calibrate, convert, prepare
from roundel.torch._int8.deciding import suspects
from roundel.torch._int8.dynamic_layers import BLOCK, Scales
from support.int8_zoo import ZOO, Net, assert_identical, flat, made, sqnr

GOOD = 30  # Decibels. One range for each tensor gives the models below less than 14.
SIZES = torch.tensor([1, 0.1, 10, 20000.0])


def masked():
    mask = nn.Buffer(torch.tensor([0.0] * 6 + [-1e4] * 2))
    model = Net(lambda m, x: (m.score(x) + m.mask).softmax(-1), score=nn.Linear(16, 8), mask=mask)
    return model, lambda: 4 * torch.randn(64, 16)


def unnormalised():
    model = Net(lambda m, x: m.fc(x / m.sizes), fc=nn.Linear(4, 8), sizes=nn.Buffer(SIZES))
    return model, lambda: torch.randn(64, 4) * SIZES


def detector():
    def forward(m, x):
        x = m.stem(x).relu()
        return torch.cat([m.box(x).sigmoid() * 640, m.score(x).sigmoid()], 1)

    layers = {"stem": nn.Conv2d(3, 8, 3), "box": nn.Conv2d(8, 4, 1), "score": nn.Conv2d(8, 3, 1)}
    return Net(forward, **layers), lambda: 3 * torch.randn(16, 3, 8, 8)


def variance():
    def forward(m, x):
        x = m.first(x)
        return m.second(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    model = Net(forward, first=nn.Linear(32, 32, bias=False), second=nn.Linear(32, 32))
    return model, lambda: torch.randn(16, 8, 32) * torch.logspace(0, 2, 8)[:, None]


def logarithm():
    def forward(m, x):
        return m.head((m.filters(x).square() + 1e-6).log().mean(2))

    model = Net(forward, filters=nn.Conv1d(1, 16, 8, 2, bias=False), head=nn.Linear(16, 4))
    return model, lambda: torch.randn(32, 1, 256) * torch.logspace(-2, 1, 32)[:, None, None]


def residual_outlier():
    def forward(m, x):
        return m.last(x + m.drop(m.down(F.gelu(m.up(m.first(x))))))

    def draw():
        x = torch.randn(16, 8, 64)
        x[:, 0, 3] = 600
        return x

    layers = {"first": nn.LayerNorm(64), "last": nn.LayerNorm(64), "drop": nn.Dropout(0.1)}
    return Net(forward, up=nn.Linear(64, 64), down=nn.Linear(64, 64), **layers), draw


def outlier_channels():
    model, sizes = nn.Sequential(nn.Linear(64, 32)), torch.tensor([1.0] * 15 + [500]).repeat(4)
    model[0].weight.data /= sizes
    return model, lambda: torch.randn(64, 64) * sizes


HARD = {
    make.__name__: make
    for make in (
        *(masked, unnormalised, detector, variance, logarithm, residual_outlier, outlier_channels),
    )
}


@functools.cache
def _hard(name, **options):
    torch.manual_seed(0)
    model, draw = HARD[name]()
    x, other = draw(), draw()
    return model.eval(), prepare(model, x, **options), x, other


def hard(name, **options):
    """A float model, its prepared copy, data to calibrate on, and other data."""
    return copy.deepcopy(_hard(name, **options))


@pytest.mark.parametrize("name", HARD)
def test_what_one_range_cannot_hold_leaves_the_graphs(name):
    model, prepared, x, other = hard(name)
    converted = assert_identical(calibrate(prepared, x), other)
    part = slice(4, None) if name == "detector" else slice(None)
    assert sqnr(model(other)[:, part], converted(other)[:, part]) > GOOD
    report = prepared.report(x)
    heavy = {"linear", "convolution"}
    assert not heavy & {row.operator for row in report.floats}
    assert converted.agreement.outputs[0].sqnr == pytest.approx(sqnr(model(x), converted(x)), 1e-3)
    assert torch.equal(pickle.loads(pickle.dumps(converted))(other), converted(other))
    assert converted(x[:0]).shape == model(x[:0]).shape
    if name == "detector":
        assert [row.operator for row in report.tensors].count("convolution") == 3
    if name == "outlier_channels":
        assert report.layers == [("0", "linear", "token", True)]
        with pytest.raises(ValueError, match=r"'0' works on float tensors.*all_integer"):
            converted.save("never.rdl")


@pytest.mark.parametrize(("name", "layer"), [("unnormalised", "div"), ("masked", "score")])
def test_a_ruined_model_is_refused_with_the_layer_to_blame(name, layer):
    model, prepared, x, _ = hard(name, all_integer=True)
    loaded = copy.deepcopy(prepared)
    loaded.load_state_dict(calibrate(prepared, x).state_dict())
    for each in (prepared, loaded, pickle.loads(pickle.dumps(prepared))):
        with pytest.raises(ValueError, match=f"layer '{layer}' is most to blame.*all_integer"):
            convert(each)
    converted = convert(prepared, min_sqnr=-math.inf)
    assert converted.agreement.is_ruined()
    assert sqnr(model(x), converted(x)) < 10
    assert name != "unnormalised" or torch.equal(converted.model(x), converted(x))


def test_a_model_that_was_only_trained_is_measured_too():
    _, prepared, x, _ = hard("unnormalised")
    prepared.train()(x)
    assert x.numpy().tobytes() not in pickle.dumps(prepared)
    prepared(x[:0])  # The end of an epoch.
    loaded = hard("unnormalised")[1]
    loaded.load_state_dict(prepared.state_dict())
    for each in (prepared, copy.deepcopy(prepared), loaded):
        with pytest.raises(ValueError, match=r"layer 'div' is most to blame.*Calibrate it"):
            convert(each)
    assert convert(calibrate(prepared, x)).agreement.score > GOOD


def test_a_model_that_nothing_has_measured_is_not_converted():
    model, x = nn.Linear(4, 8), torch.randn(32, 4)
    (trained := prepare(model, x))(x)
    loaded, blind = prepare(model, x), prepare(model, 0 * x)
    for each in (loaded, blind):
        each.load_state_dict(trained.state_dict())
    assert convert(loaded).agreement.score > GOOD
    for each in (blind, pickle.loads(pickle.dumps(trained))):
        with pytest.raises(ValueError, match=r"never calibrated.*give convert batches"):
            convert(each)
        assert convert(each, x).agreement.score > GOOD
        assert torch.equal(convert(each, min_sqnr=-math.inf)(x), convert(trained)(x))


def test_no_layer_is_blamed_without_a_measurement():
    _, prepared, (x,) = made("residual")
    with pytest.raises(ValueError, match="ruins this model: its score was"):
        convert(pickle.loads(pickle.dumps(calibrate(prepared, x))), min_sqnr=90)


def test_a_good_model_stays_all_in_int8():
    results = []
    for all_integer in (True, False):
        _, prepared, (x,) = made("residual", all_integer=all_integer)
        results.append(convert(calibrate(prepared, x)).model(x))
    assert torch.equal(*results)


@pytest.mark.parametrize("idle", [False, True])
@pytest.mark.parametrize("low", [-math.inf, torch.finfo().min])
def test_a_mask_from_the_input_masks(low, idle):
    def forward(m, x, hidden):
        return (m.score(x) + torch.where(hidden, low, 0.0)).softmax(-1)

    torch.manual_seed(0)
    model, x = Net(forward, score=nn.Linear(4, 8)), torch.randn(32, 4)
    hidden = torch.arange(8) > torch.randint(8, (32, 1))
    prepared = calibrate(prepare(model, (x, hidden)), [(x, hidden & (not idle))])
    y = assert_identical(prepared, x, hidden)(x, hidden)
    assert sqnr(model(x, hidden), y) > GOOD
    assert not y[hidden].any()


def test_a_nan_that_only_rounding_makes_is_avoided():
    def forward(m, x):
        x = m.first(x)
        return m.second(x / x.norm(dim=1, keepdim=True))

    torch.manual_seed(0)
    model = Net(forward, first=nn.Linear(16, 16, bias=False), second=nn.Linear(16, 16))
    x = torch.randn(32, 16) * torch.logspace(-4, 0, 32)[:, None]
    assert sqnr(model(x), convert(calibrate(prepare(model, x), x))(x)) > GOOD


def test_conversion_measures_the_model_as_it_is_now():
    _, prepared, (x,) = made("residual")
    converted = convert(calibrate(prepared, x))
    assert f"SQNR {converted.agreement.outputs[0].sqnr:.1f} dB" in repr(converted)
    with pytest.raises(ValueError, match="ruins"):
        convert(prepared, [100 * x])
    with pytest.raises(ValueError, match="no sample"):
        convert(prepared, [])
    with pytest.raises(TypeError, match="min_sqnr"):
        convert(prepared, min_sqnr=None)
    prepared.layers.head.weight.data *= 100
    with pytest.raises(ValueError, match="layer 'head' is most to blame"):
        convert(prepared)


@pytest.mark.parametrize("name", ZOO)
def test_any_plan_converts_to_its_simulation(name):
    model, prepared, inputs = made(name)
    plan, draw = calibrate(prepared, [inputs]).plan, random.Random(0)
    for share in (0.1, 0.2, 0.3, 0.5, 1):
        plan.wide.copy_(torch.tensor([draw.random() < share for _ in plan.wide]))
        plan.scales.fill_(Scales.ROWS)
        plan.shifts.copy_(torch.tensor([draw.randint(0, 1) for _ in plan.shifts]))
        converted = assert_identical(prepared, *inputs)
        # An op that is wired wrongly gives less than 15 dB.
        assert sqnr(flat(model(*inputs)), flat(converted(*inputs))) > 25


@pytest.mark.parametrize("scales", [Scales.ROWS, Scales.BLOCKS])
def test_the_simulation_of_a_layer_by_token_has_the_bits_of_extreme_tokens(scales):
    _, prepared, x, other = hard("outlier_channels")
    calibrate(prepared, x).plan.scales.fill_(scales)
    other[0], other[1, :BLOCK] = 0, -0.0
    other[2:12] *= torch.logspace(-44, 30, 10)[:, None]
    converted = assert_identical(prepared, other)
    other[12, 5], other[13, 40] = math.nan, math.inf
    for y in (prepared(other), converted(other)):
        assert y.isnan().all(1).nonzero().flatten().tolist() == [12, 13]


def test_products_that_no_graph_can_take_run_in_int8():
    def forward(m, x):
        x = m.linear(x.transpose(0, 1)).reshape(-1, 64)
        return torch.addmm(m.bias, x, m.weight).tanh() @ m.weight

    torch.manual_seed(0)
    weight, bias = nn.Parameter(torch.randn(64, 64) / 8), nn.Parameter(torch.randn(64))
    model, x = Net(forward, linear=nn.Linear(8, 64), weight=weight, bias=bias), torch.randn(8, 5, 8)
    prepared = prepare(model, x)
    with pytest.raises(RuntimeError, match="calibrate it"):
        convert(prepared)
    converted = assert_identical(calibrate(prepared, x), x)
    assert [row.name for row in prepared.report().layers] == ["linear", "addmm", "matmul"]
    assert sqnr(model(x), converted(x)) > GOOD
    assert "layers.weight" not in converted.state_dict()


def test_a_layer_that_int8_cannot_serve_stays_in_float():
    def forward(m, x):
        return m.head((m.bands(x) + 1e-9).log())

    torch.manual_seed(0)
    model = Net(forward, bands=nn.Linear(16, 16, bias=False), head=nn.Linear(16, 16))
    nn.init.eye_(model.bands.weight)
    x = (4 * torch.randn(64, 16)).exp()
    prepared = calibrate(prepare(model, x), x)
    assert "even by token" in {row.name: row.reason for row in prepared.report().floats}["bands"]
    assert sqnr(model(x), assert_identical(prepared, x)(x)) > GOOD


def test_labels_are_judged_by_their_scores_and_random_numbers_are_shared():
    def forward(m, x):
        y = m.fc(x / m.sizes)
        return y.argmax(1), y[y > 0], m.fc(x / m.sizes) + torch.randn_like(y)

    model, _, x, other = hard("unnormalised")
    model.function = forward
    prepared = prepare(model, x)
    with torch.inference_mode():
        calibrate(prepared, x.clone())
    state = torch.get_rng_state()
    converted = convert(prepared)
    assert torch.equal(torch.get_rng_state(), state)
    assert converted.agreement.score > GOOD
    assert (converted(other)[0] == model(other)[0]).float().mean() > 0.95


def test_a_plan_goes_with_the_state():
    _, prepared, x, other = hard("residual_outlier")
    plain = calibrate(copy.deepcopy(prepared), x.clamp(max=4))
    plain.plan.wide.fill_(False), plain.plan.scales.fill_(0)
    models = calibrate(prepared, x), plain
    assert not torch.equal(*(each(other) for each in models))
    for make in (copy.deepcopy, convert):
        for source, target in (map(make, pair) for pair in (models, models[::-1])):
            state = safetensors.torch.load(safetensors.torch.save(source.state_dict()))
            target.load_state_dict(state)
            assert torch.equal(target(other), source(other))
            assert list(target.state_dict()) == list(source.state_dict())
    # A state from before there were plans.
    prepared.load_state_dict({k: v for k, v in plain.state_dict().items() if "plan." not in k})
    assert torch.equal(prepared(other), plain(other))


@pytest.mark.parametrize("name", ["variance", "detector"])
def test_a_planned_model_trains(name):
    model, prepared, x, _ = hard(name, scales="learned")
    optimizer = torch.optim.Adam(prepared.parameters(), 1e-3)
    exact = calibrate(prepared, x)(x)
    # Only the order of float sums differs, which moves a code here and there.
    assert sqnr(exact, prepared.train()(x)) > sqnr(exact, model(x)) + 6
    losses = []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(prepared(x).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    assert all(parameter.grad is not None for parameter in prepared.parameters())
    assert_identical(prepared, x)


def test_the_sample_ignores_order_and_is_not_pickled():
    _, first, _, _ = hard("unnormalised")
    second, x = copy.deepcopy(first), torch.randn(1000, 4) * SIZES
    calibrate(first, iter(x.split(300)))
    calibrate(second, x.flip(0))
    assert convert(first).agreement == convert(second).agreement
    data = pickle.dumps(first)
    assert not any(row.numpy().tobytes() in data for row in x)
    assert convert(pickle.loads(data)).agreement is None


def test_zeros_are_refused():
    _, prepared, (x, y) = made("branches")
    with pytest.raises(ValueError, match="calibration data is all zeros"):
        calibrate(prepared, [(0 * x, 0 * y)])
    with pytest.raises(ValueError, match="input 'y' is all zeros"):
        calibrate(prepared, [(x, 0 * y)])
    assert prepared.thresholds.isnan().all()
    calibrate(prepared, [(0 * x, 0 * y), (x, y)])


def test_a_window_larger_than_its_input_is_cut_to_it():
    def forward(m, x):
        x = m.conv(x)
        return (
            F.avg_pool2d(x, 100_000, ceil_mode=True),
            F.avg_pool2d(x, 20_001, 2, 10_000, count_include_pad=False),
            F.max_pool2d(x, 1001, 1, 500),
            F.max_pool2d(x, 4, 3, 2, dilation=3, ceil_mode=True),
        )

    torch.manual_seed(0)
    model, x = Net(forward, conv=nn.Conv2d(2, 3, 1)), torch.randn(8, 2, 7, 6)
    prepared = calibrate(prepare(model, x, all_integer=True), x)
    windows = [op.fields.get("window", ()) for op in prepared._parts.segments[0].ops]
    assert max(max(each, default=0) for each in windows) == 13
    assert not prepared.report().floats
    for expected, found in zip(model(x), assert_identical(prepared, x)(x), strict=True):
        assert sqnr(expected, found) > GOOD


def test_nothing_recurses_with_the_depth():
    def forward(m, x):
        for _ in range(40):
            x = x + 0.01 * m.fc(x / m.sizes) * m.sizes
        return x / m.sizes

    torch.manual_seed(0)
    model = Net(forward, fc=nn.Linear(4, 4), sizes=nn.Buffer(SIZES))
    x = torch.randn(32, 4) * SIZES
    prepared, limit = prepare(model, x), sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 80)
    try:
        converted = pickle.loads(pickle.dumps(convert(calibrate(prepared, x))))
    finally:
        sys.setrecursionlimit(limit)
    assert sqnr(model(x), converted(x)) > GOOD


def test_skip_takes_the_name_of_the_layer_to_blame():
    model = Net(lambda m, x: m.fc(x).mean(2), fc=nn.Conv1d(4, 4, 1, bias=False))
    x = torch.randn(32, 4, 8)
    prepared = calibrate(prepare(model, x, all_integer=True), x)
    assert [*dict.fromkeys(suspects(prepared.plan.base).values())] == ["fc", "mean"]
    assert [row.name for row in prepare(model, x, skip="mean").report().floats] == ["mean"]
