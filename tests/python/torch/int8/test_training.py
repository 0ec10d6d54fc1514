"""A prepared model takes the float model's path, and no first batch decides its ranges."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from roundel.torch import calibrate, convert, prepare
from support.int8_zoo import Net, assert_identical, sqnr

CLOSE = 25  # Decibels: these models' roundings give 30 or more, and another path under 15.


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def seeded(model, x):
    torch.manual_seed(1)
    return model(x)


def drop_path(m, x):
    if not m.training:
        return x
    return x * x.new_empty(x.size(0), 1, 1).bernoulli_(0.5).div_(0.5)


def drop_path_by_floor(m, x):
    return x.div(0.5) * (0.5 + torch.rand(x.size(0), 1, 1)).floor_() if m.training else x


def attend(m, x):
    x = x[:, None]
    return F.scaled_dot_product_attention(x, x, x, dropout_p=0.5 * m.training)[:, 0].contiguous()


STEPS = {
    "stochastic depth": drop_path,
    "stochastic depth by floor": drop_path_by_floor,
    "noise": lambda m, x: x + torch.randn_like(x) if m.training else x,
    "attention dropout": attend,
    "a rate that is zero in eval mode": lambda m, x: F.dropout(x, 0.5 * m.training, m.training),
    "dropout that is never on": lambda m, x: F.dropout(x, 0.5, training=False),
    "recurrent dropout": lambda m, x: m.lstm(x)[0] * 10,
}


def around(step, **layers):
    def forward(m, x):
        y = m.first(x)
        return m.last(m.step(y) + y / 8)

    return Net(forward, first=nn.Linear(4, 8), step=Net(step, **layers), last=nn.Linear(8, 4))


@pytest.mark.filterwarnings("ignore:The tensor attributes")  # torch.export on its own LSTM.
@pytest.mark.parametrize("name", STEPS)
def test_training_does_what_the_model_does_in_training(name):
    lstm = nn.LSTM(8, 8, 2, batch_first=True, dropout=0.5)
    model = around(STEPS[name], **{"lstm": lstm} if "recurrent" in name else {})
    x = torch.randn(32, 3, 4)
    prepared = pickle.loads(pickle.dumps(prepare(model, x[:1])))
    assert sqnr(seeded(model, x), seeded(prepared, x)) > CLOSE
    model.step.eval()
    dict(prepared.layers.named_modules()).get("step", nn.Module()).eval()
    assert sqnr(seeded(model, x), seeded(prepared, x)) > CLOSE
    assert sqnr(model.eval()(x), assert_identical(calibrate(prepared, x), x)(x)) > CLOSE


@pytest.mark.parametrize("skip", [(), "first", "last"])
def test_a_step_that_only_training_takes_on_a_result_is_taken(skip):
    def forward(m, x):
        y = m.last(m.first(x))
        return {"scores": y.log_softmax(1) if m.training else y, "twice": 2 * y}

    model, x = Net(forward, first=nn.Linear(4, 8), last=nn.Linear(8, 4)), torch.randn(32, 4)
    prepared = calibrate(prepare(model, x, skip=skip), x)
    for training in (True, False):
        expected, found = (each.train(training)(x) for each in (model, prepared))
        assert all(sqnr(expected[key], found[key]) > CLOSE for key in expected)
    assert_identical(prepared, x)


@pytest.mark.parametrize(
    "place", ["in a table", "in two", "after padding", "before floats", "early"]
)
def test_steps_of_training_do_not_change_what_is_deployed(place):
    def network(step):
        forwards = {
            "in a table": lambda m, x: m.b((y := m.a(x)) * m.step(y).sigmoid()),
            "after padding": lambda m, x: m.b(m.step(F.pad(m.a(x), (1, 1)))),
            "in two": lambda m, x: m.b((y := m.step(m.a(x))).sin()) + m.b(y.cos()),
            "early": lambda m, x: m.a((y := m.a(x))[:, :2].softmax(1)) + m.step(y),
            "before floats": lambda m, x: m.b(m.step(y := m.a(x)).softmax(1) * y.softmax(2)),
        }
        torch.manual_seed(0)
        return Net(forwards[place], a=nn.Conv1d(2, 4, 1), step=Net(step), b=nn.Conv1d(4, 4, 3))

    model, x = network(STEPS["noise"]), torch.randn(32, 2, 6)
    plain = calibrate(prepare(network(lambda m, x: x), x), x)
    prepared = prepare(model, x)
    prepared.load_state_dict(plain.state_dict())
    converted = assert_identical(prepared, x)
    converted.load_state_dict(convert(plain).state_dict())
    assert torch.equal(converted(x), convert(plain)(x))
    assert converted.codes(x).keys() == plain.codes(x).keys()
    if place == "after padding":
        with pytest.raises(RuntimeError, match="'step' takes only in training would split"):
            prepared.train()(x)
        model.step.eval()
    assert sqnr(seeded(model, x), seeded(prepare(model, x), x)) > CLOSE


def test_noise_may_make_an_unsigned_tensor_negative():
    model = Net(lambda m, x: m.fc(STEPS["noise"](m, x.softmax(1)) / 8), fc=nn.Linear(4, 4, False))
    x = torch.randn(32, 4)
    assert sqnr(seeded(model, x), seeded(prepare(model, x), x)) > CLOSE


def counts(m, x):
    if m.training:
        m.total.add_(1)
    return x * m.total


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda m, x: x if m.training else x.softmax(-1), "softmax in 'step' of eval mode"),
        (lambda m, x: x * (2 if m.training else 3), "mul in 'step' of eval mode"),
        (lambda m, x: -x if m.training and torch.rand(()) < 0.5 else x, "cannot trace"),
        (counts, "add_ in 'step' changes a tensor only in training"),
    ],
)
def test_another_path_is_refused_in_training_alone(step, cause):
    model, x = around(step, total=nn.Buffer(torch.ones(()))), torch.randn(32, 3, 4)
    prepared = calibrate(prepare(model, x), x)
    with pytest.raises(RuntimeError, match=cause):
        prepared(x)
    model.step.eval()
    expected = model(x)
    assert sqnr(expected, convert(prepared)(x)) > CLOSE
    prepared.train().layers.eval()  # The message's two ways out.
    assert sqnr(expected, prepared(x)) > CLOSE
    assert sqnr(expected, prepare(model, x).train()(x)) > CLOSE


class Times(torch.autograd.Function):
    """Doubles, and multiplies the gradient by `factor`."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return ctx.factor * gradient, None


def hooked(m, x):
    (y := 2 * x).register_hook(torch.neg)
    return y


@pytest.mark.parametrize("step", [hooked, lambda m, x: Times.apply(x, -1)])
def test_a_gradient_that_the_trace_would_lose_is_refused(step):
    model, x = around(step), torch.randn(32, 3, 4)
    prepared = calibrate(prepare(model, x), x)
    with pytest.raises(RuntimeError, match=r"gradient of 'first\.weight' needs a backward hook"):
        prepared(x)
    assert sqnr(model(x), convert(prepared)(x)) > CLOSE


def half_frozen(x):
    with torch.no_grad():
        frozen = x.cos()
    return x * frozen


def checkpointed_twice(m, x):
    """Back to back, and with a no_grad block that must stay one."""
    for function in (half_frozen, torch.sin):
        x = checkpoint(function, x, use_reentrant=True) if m.training else function(x)
    return x


@pytest.mark.parametrize(
    "step",
    [
        checkpointed_twice,
        lambda m, x: Times.apply(x, 2),
        lambda m, x: checkpoint(torch.sin, x, use_reentrant=True) if m.training else x.sin(),
    ],
)
def test_a_function_with_the_usual_gradient_trains(step):
    model, x = around(step), torch.randn(32, 3, 4)
    prepared = prepare(model, x)
    assert all(parameter.grad is None for parameter in prepared.parameters())
    for each in (model, prepared):
        each(x).square().sum().backward()
    assert sqnr(model.first.weight.grad, prepared.layers.first.weight.grad) > CLOSE


@pytest.mark.parametrize("skip", [(), "1"])
def test_torchs_tools_find_the_batch_norms(skip):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=None, affine=False))
    batches = [factor * torch.randn(64, 4) for factor in (1, 2, 4)]
    prepared = prepare(model, batches[0], skip=skip)

    def freeze(each):
        each.apply(lambda m: isinstance(m, nn.BatchNorm1d) and m.eval())(9 * batches[0])

    for action in (
        lambda each: [each(x) for x in batches],
        lambda each: torch.optim.swa_utils.update_bn(batches[:2], each),
        freeze,
    ):
        action(model), action(prepared)
        found = prepared.layers.get_submodule("1").state_dict()
        torch.testing.assert_close(found, model[1].state_dict(), rtol=0.02, atol=0.01)  # Noise.
    state = prepared.state_dict()
    del state["layers.1.num_batches_tracked"], state["loose"]
    prepared.load_state_dict(dict(state))  # As version 1 had it.


def test_results_that_only_training_has_are_refused():
    model = Net(lambda m, x: (m.a(x), m.b(x)) if m.training else m.a(x), a=nn.Linear(2, 2))
    model.b = nn.Linear(2, 2)
    with pytest.raises(RuntimeError, match="other results"):
        prepare(model, torch.ones(1, 2))(torch.ones(1, 2))


@pytest.mark.parametrize(
    ("test", "cause"),
    [
        (lambda size: size == 1, "batch of one"),
        (lambda size: size == 64, "tests the batch size"),
        (lambda size: size % 2 == 0, "tests the batch size"),
    ],
)
def test_a_path_for_some_batch_sizes_is_refused(test, cause):
    model = Net(lambda m, x: m.a(x) * (2 if test(x.size(0)) else 1), a=nn.Linear(2, 2, bias=False))
    with pytest.raises(ValueError, match=cause):
        prepare(model, torch.zeros(4, 2))


@pytest.mark.parametrize("skip", [(), "norm"])
def test_modules_keep_their_modes(skip):
    def forward(m, x):
        return m.last(m.body(m.norm(m.first(x))))

    body = nn.Sequential(nn.Dropout(), nn.BatchNorm1d(8))
    layers = {"first": nn.Linear(4, 8), "last": nn.Linear(8, 4)}
    model = Net(forward, norm=nn.BatchNorm1d(8).eval(), body=body.eval(), **layers)
    x = 3 * torch.randn(64, 4)
    prepared = prepare(model, x, skip=skip)

    def check():
        assert sqnr(seeded(model, x), seeded(prepared, x)) > CLOSE
        for name in ("norm.running_var", "body.1.running_var"):
            found = prepared.layers.get_buffer(name)
            torch.testing.assert_close(found, model.get_buffer(name), rtol=0.02, atol=0)  # Noise.

    check()
    prepared.eval().train()
    model.body.train()
    check()
    assert (prepared.layers.norm.running_var == 1).all()
    for each in (model, prepared.layers):
        each.norm.train()
        each.get_submodule("body.0").eval()
    check()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("scales", ["moving_average", "learned"])
def test_checkpointing_changes_no_gradient_and_no_range(scales, reentrant):
    x = torch.randn(3, 8, 3, 4, requires_grad=True)
    plain = prepare(around(drop_path), x[0], scales=scales, momentum=0.5)
    repeated = copy.deepcopy(plain)
    for model, call in (
        (plain, plain),
        (repeated, lambda x: checkpoint(repeated, x, use_reentrant=reentrant)),
    ):
        torch.manual_seed(0)
        # Passes that wait while others move the ranges, one input twice, and the oldest first.
        losses = [call(each).square().sum() for each in (x[0], 3 * x[1], x[2] / 2, 3 * x[1])]
        losses[0].backward()
        sum(losses[1:]).backward()
        assert all(parameter.grad.any() for parameter in model.parameters())
    assert torch.equal(plain.thresholds, repeated.thresholds)
    for a, b in zip(plain.parameters(), repeated.parameters(), strict=True):
        torch.testing.assert_close(a.grad, b.grad)  # The passes' sums come in another order.


def test_a_batch_far_outside_the_ranges_can_be_checkpointed():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8)), torch.randn(64, 8)
    plain = calibrate(prepare(model, x), x)
    repeated = copy.deepcopy(plain)
    plain(9 * x).sum().backward()
    checkpoint(repeated, 9 * x, use_reentrant=False).sum().backward()
    for a, b in zip(plain.parameters(), repeated.parameters(), strict=True):
        assert torch.equal(a.grad, b.grad)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("scales", ["moving_average", "learned"])
def test_no_first_batch_decides_a_range(scales, frozen):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    x = 10 * torch.randn(64, 8)
    fresh = prepare(model, x, scales=scales).freeze(scales=frozen)
    for factor in (0, 1e-6, 1e6):
        prepared = copy.deepcopy(fresh)
        prepared(factor * x)
        resumed = copy.deepcopy(fresh)
        resumed.load_state_dict(prepared.state_dict())
        assert sqnr(model(x), resumed(x)) > (CLOSE if factor < 1 else 15)  # 8 times too wide.
        assert sqnr(model(x), resumed.eval()(x)) > (CLOSE if factor < 1 else 15)


def test_a_batch_of_zeros_does_not_count_in_a_calibrated_average():
    model, x = nn.Linear(8, 8), torch.randn(64, 8)
    prepared = prepare(model, x)
    expected = calibrate(prepared, [x, 3 * x], "moving_average").thresholds.clone()
    assert expected[0] == 2 * x.abs().max()
    calibrate(prepared, [0 * x, x, 0 * x, 3 * x], "moving_average")
    assert torch.equal(prepared.thresholds, expected)
    with pytest.raises(ValueError, match="all zeros"):
        calibrate(prepared, [0 * x], "moving_average")


def test_freezing_keeps_the_ranges_that_training_has_set():
    prepared = prepare(nn.Linear(8, 8), x := torch.randn(64, 8)).freeze()
    prepared(x)
    prepared.freeze(scales=False)(x)
    expected = prepared.freeze().thresholds.clone()
    prepared(9 * x)
    assert torch.equal(prepared.thresholds, expected)


@pytest.mark.parametrize(("start", "frozen"), [(0, False), (0, True), (1e-6, False)])
def test_a_layer_grows_out_of_the_range_that_it_was_calibrated_with(start, frozen):
    model, x = nn.Linear(8, 1, bias=False), torch.randn(64, 8)
    nn.init.constant_(model.weight, start)
    y = x.sum(1, keepdim=True) / 2
    prepared = calibrate(prepare(model, x, scales="learned"), x).freeze(scales=frozen)
    optimizer = torch.optim.SGD([prepared.layers.weight], 0.1)
    for _ in range(60):
        optimizer.zero_grad()
        F.mse_loss(prepared(x), y).backward()
        optimizer.step()
    assert sqnr(y, prepared.eval()(x)) > CLOSE
