"""The QPyTorch layer on its own: formats at their edges, gradients, lowering and refusals."""

import copy
import math
import warnings
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn

import roundel.torch
from roundel.compat.qtorch import BlockFloatingPoint, FixedPoint, FloatingPoint, Number
from roundel.compat.qtorch.auto_low import lower, sequential_lower
from roundel.compat.qtorch.optim import OptimLP
from roundel.compat.qtorch.quant import (
    Quantizer,
    block_quantize,
    fixed_point_quantize,
    float_quantize,
    quantizer,
)

X = torch.tensor([[1, 0.3, -0.7], [-1.3, 5.2, 0.01]])
FUNCTIONS = [(float_quantize, 5, 2), (fixed_point_quantize, 8, 2), (block_quantize, 4, -1)]


def same_bits(a, b):
    return torch.equal(a.view(torch.int32), b.view(torch.int32))


def sgd(*parameters):
    return torch.optim.SGD(parameters or [nn.Parameter(torch.ones(1))], lr=1)


@pytest.mark.parametrize(
    ("dtype", "exp", "man", "limit"),
    [(torch.float16, 5, 10, 65520), (torch.bfloat16, 8, 7, math.inf)],
)
def test_nearest_equals_the_cast_at_every_value_every_tie_and_beside_them(dtype, exp, man, limit):
    values = torch.arange(2**15, dtype=torch.int16).view(dtype).double()
    values = values[values.isfinite()]
    past = 2 * values[-1:] - values[-2:-1]
    points = torch.cat([values, (values + torch.cat([values[1:], past])) / 2]).float()
    x = torch.cat([points, *(points.nextafter(torch.tensor(end)) for end in (-math.inf, math.inf))])
    x = x[x < limit]
    x = torch.cat([x, -x, torch.tensor([math.inf, -math.inf])])
    assert len(x) > 370_000
    assert same_bits(float_quantize(x, exp, man, "nearest"), x.to(dtype).float())


def test_nearest_away_sends_ties_away_from_zero():
    x = torch.tensor([1.125, -1.125])
    for function, *arguments in FUNCTIONS:
        assert function(x, *arguments, rounding="nearest_away").tolist() == [1.25, -1.25]


@pytest.mark.parametrize("rounding", ["nearest", "nearest_away", "stochastic"])
@pytest.mark.parametrize("wl", [2, 3, 8, 16, 23, 24, 32])
def test_a_block_with_exponent_minus_one_is_symmetric_fixed_point(wl, rounding, rng):
    ties = (rng.integers(-(2 ** (wl - 1)), 2 ** (wl - 1), 500) + 0.5) / 2 ** (wl - 1)
    x = torch.tensor([*rng.uniform(-1, 1, 2000), *ties, 1, -1], dtype=torch.float32)
    x = x.clamp(2**-24 - 1, 1 - 2**-24)
    torch.manual_seed(0)
    block = block_quantize(x, wl, rounding=rounding)
    torch.manual_seed(0)
    assert same_bits(block, fixed_point_quantize(x, wl, wl - 1, symmetric=True, rounding=rounding))


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(
    ("wl", "fl"), [(1, 0), (1, 3), (8, 0), (8, -2), (32, 16), (33, 30), (64, 32), (2000, 1)]
)
def test_fixed_point_of_any_width_follows_the_definition(wl, fl, symmetric, rng):
    x = torch.tensor(rng.standard_normal(300) * 2.0 ** rng.integers(-40, 40, 300)).float()
    top, step = 2 ** (wl - 1) - 1, Fraction(2) ** -fl
    codes = [min(max(round(Fraction(v) / step), symmetric - 1 - top), top) for v in x.tolist()]
    expected = torch.tensor([float(code * step) for code in codes])
    assert same_bits(fixed_point_quantize(x, wl, fl, True, symmetric, "nearest"), expected)


def test_without_clamp_the_word_length_is_ignored():
    assert fixed_point_quantize(X, -1, -1, False, rounding="nearest")[1].tolist() == [-2, 6, 0]
    assert fixed_point_quantize(X, 0, 1, False, True, "nearest")[1].tolist() == [-1.5, 5, 0]


def test_a_fixed_point_stands_for_its_four_arguments():
    x = torch.tensor([-9, 0.3, 9])
    for options, expected in [
        ({}, [-2, 0.25, 1.75]),
        ({"symmetric": True}, [-1.75, 0.25, 1.75]),
        ({"clamp": False}, [-9, 0.25, 9]),
    ]:
        number = FixedPoint(4, 2, **options)
        assert fixed_point_quantize(x, number, rounding="nearest").tolist() == expected


@pytest.mark.parametrize(("function", "first", "second"), FUNCTIONS)
def test_results_are_new_contiguous_and_detached(function, first, second):
    expected = function(X, first, second, rounding="nearest")
    for dtype in (torch.float32, torch.float64, torch.float16, torch.bfloat16):
        x = X.to(dtype, copy=True).requires_grad_()
        y = function(x.t(), np.int64(first), second, rounding="nearest")
        assert (y.dtype, y.is_contiguous(), y.requires_grad) == (dtype, True, False)
        assert torch.equal(y.t().float(), expected)
        assert torch.equal(x, X.to(dtype))
    assert function(torch.tensor(1.25), first, second).tolist() == 1.25
    assert function(torch.empty(2, 0), first, second).shape == (2, 0)


@pytest.mark.parametrize(("function", "first", "second"), FUNCTIONS)
def test_the_default_is_stochastic_and_unbiased(function, first, second):
    torch.manual_seed(0)
    y = function(torch.full((40_000,), 1.0625), first, second)
    assert y.unique().tolist() == [1, 1.25]
    # Five standard deviations of the share that goes up.
    assert abs((y > 1).double().mean() - 0.25) < 5 * math.sqrt(0.25 * 0.75 / 40_000)


@pytest.mark.parametrize("wl", [8, 40])
@pytest.mark.parametrize("backward", [FixedPoint(8, 1), FixedPoint(40, 1), BlockFloatingPoint(4)])
@pytest.mark.parametrize("masked", [False, True])
def test_the_gradient_is_hooked_then_rounded_then_masked(wl, backward, masked):
    hooks = [lambda g: g + 1, lambda g: g * 2]
    function = quantizer(FixedPoint(wl, wl - 2), backward, "nearest", "nearest", masked, hooks)
    x = torch.tensor([0.5, -2, -3], requires_grad=True)
    y = function(x)
    y.backward(torch.tensor([0.2, -0.7, 0.2]))
    assert y.tolist() == [0.5, -2, -2]
    assert x.grad.tolist() == [2.5, 0.5, 0 if masked else 2.5]


def test_quantize_can_be_replaced():
    for replacement in (torch.tanh, nn.Tanh(), quantizer(FixedPoint(8, 1), None, "nearest")):
        module = Quantizer(FloatingPoint(5, 2))
        module.quantize = replacement
        assert torch.equal(module(X), replacement(X))


@pytest.mark.parametrize("number", [FloatingPoint(5, 2), BlockFloatingPoint(4, 0)], ids=str)
def test_a_quantizer_compiles_whole(number):
    module = Quantizer(number, number, "nearest", "nearest")
    results = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # torch's own, about its internals.
        for function in (module, torch.compile(module, fullgraph=True, backend="aot_eager")):
            x = X.clone().requires_grad_()
            (y := function(x)).backward(X * 3)
            results.append([y.tolist(), x.grad.tolist()])
    assert results[0] == results[1]


def test_lower_keeps_keys_takes_keywords_and_is_undone_by_restore():
    model = nn.ModuleDict({"a[0]": nn.ReLU(), "a0": nn.GELU(), "b": nn.Linear(3, 2)})
    keys = list(model.state_dict())
    assert lower(model, ["activation", "linear"], FixedPoint(8, 1), None, "nearest") is None
    assert list(model.state_dict()) == keys
    assert model["a[0]"](input=X).tolist() == [[1, 0.5, 0], [0, 5, 0]]
    assert torch.equal(model["a0"](X), nn.GELU()(X))
    assert torch.equal(roundel.torch.restore(model)["a[0]"](X), X.relu())


def test_subclasses_are_not_chosen():
    class Mine(nn.ReLU):
        pass

    model = nn.Sequential(Mine())
    lower(model, ["activation"], FixedPoint(8, 1))
    assert torch.equal(model(X), X.relu())
    assert torch.equal(sequential_lower(model, ["activation"], FixedPoint(8, 1))(X), X.relu())


def test_sequential_lower_reaches_every_layer():
    class Block(nn.Sequential):
        pass

    relu = nn.ReLU()
    model = sequential_lower(nn.Sequential(relu, relu, Block(nn.Tanh())), ["activation"])
    assert [type(part[1]) for part in (model[0], model[1], model[2][0])] == [Quantizer] * 3


def test_a_report_sees_a_lowered_model():
    model = nn.Sequential(nn.ReLU())
    lower(model, ["activation"], FixedPoint(4, 2))
    with roundel.torch.Report(model) as report:
        model(X)
    assert [(row.values, row.clipped) for row in report.rows()] == [(6, 1 / 6)]


def test_gradscaler_removes_its_scale_before_the_rounding():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = OptimLP(sgd(weight), grad_quant=quantizer(FixedPoint(8, 2), None, "nearest"))
    scaler = torch.amp.GradScaler("cpu")
    for factor in (0.3, math.inf):
        optimizer.zero_grad()
        scaler.scale((weight * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert weight.item() == -0.25


def test_an_optimizer_copies_and_takes_new_groups():
    first, second = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
    optimizer = OptimLP(sgd(first), torch.round, acc_quant=torch.clone)
    optimizer.add_param_group({"params": [second]})
    copied = copy.deepcopy(optimizer)
    (weight,) = copied.param_groups[1]["params"]
    weight.grad = torch.tensor([0.75])
    copied.step()
    assert (weight.item(), copied.weight_acc[weight].item()) == (0, 0.25)
    assert (second.item(), optimizer.weight_acc[second].item()) == (1, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FixedPoint(8, 0), "fl is 0, but must be at least 1"),
        (lambda: FixedPoint(8, 4, symmetric=1), "symmetric is 1"),
        (lambda: FloatingPoint(9, 2), "exp is 9, but must be from 1 to 8"),
        (lambda: BlockFloatingPoint(8.0), "wl is 8.0, but must be an integer"),
        (lambda: BlockFloatingPoint(8, -2), "dim is -2"),
        (lambda: float_quantize(X, 5, 24), "man is 24"),
        (lambda: float_quantize(X, 11, 2), "exp is 11"),
        (lambda: float_quantize(X, 5, 2, "up"), "rounding is 'up'"),
        (lambda: float_quantize([1.0], 5, 2), "not list"),
        (lambda: fixed_point_quantize(X, 8), "fl is None"),
        (lambda: fixed_point_quantize(X, 8, 1000), "fl is 1000"),
        (lambda: fixed_point_quantize(X, -1, 2), "must be -1 when wl is -1"),
        (lambda: fixed_point_quantize(X, -1, -1), "wl is -1, but must be at least 1"),
        (lambda: fixed_point_quantize(X, FixedPoint(8, 4), "nearest"), "rounding="),
        (lambda: block_quantize(X, 1), "wl is 1, but must be from 2 to 32"),
        (lambda: block_quantize(X, 33), "wl is 33"),
        (lambda: Quantizer(Number()), "forward_number is"),
        (lambda: Quantizer(None, "e5m2"), "backward_number is 'e5m2'"),
        (lambda: Quantizer(backward_rounding="Nearest"), "backward_rounding is 'Nearest'"),
        (lambda: quantizer(FloatingPoint(5, 2), clamping_grad_zero=True), "needs a FixedPoint"),
        (lambda: quantizer(FixedPoint(8, 4, False), clamping_grad_zero=True), "clamp=True"),
        (lambda: lower(nn.ReLU(), ["relu"]), "'relu' is not one of conv"),
        (lambda: sequential_lower(nn.ReLU(), "conv"), "must be a list"),
        (lambda: OptimLP(torch.optim.RMSprop([torch.ones(1)])), "not RMSprop"),
        (lambda: OptimLP(sgd(), grad_scaling=0), "grad_scaling is 0"),
        (lambda: OptimLP(sgd(), FixedPoint(8, 4)), "weight_quant is FixedPoint"),
    ],
)
def test_a_refusal_names_the_value_and_is_both_kinds_of_error(call, message):
    with pytest.raises(ValueError, match=message) as caught:
        call()
    assert isinstance(caught.value, AssertionError)


def test_a_bad_tensor_is_refused():
    with pytest.raises(ValueError, match="axis"):
        block_quantize(X, 8, dim=2)
    for function, *arguments in FUNCTIONS:
        with pytest.raises(TypeError, match="int32"):
            function(X.int(), *arguments)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo looks at it after a graph break.
@pytest.mark.parametrize("compiled", [False, True])
def test_a_report_sees_blocks_and_changes_no_bit(compiled):
    def run(model):
        torch.manual_seed(0)
        x = torch.tensor([math.inf, 1.99, 2.0**-30, 0.3], requires_grad=True)
        y = model(x)
        return torch.cat([y, *torch.autograd.grad(y, x, X.flatten()[:4])]).detach()

    module = copy.deepcopy(Quantizer(BlockFloatingPoint(4), BlockFloatingPoint(3), "nearest"))
    expected = run(module)
    with roundel.torch.Report(module) as report:
        assert same_bits(
            run(torch.compile(module, backend="eager") if compiled else module), expected
        )
    forward, backward = report.rows()
    assert (forward.values, forward.clipped, forward.flushed, forward.not_finite) == (
        4,
        *[0.25] * 3,
    )
    assert (backward.side, backward.values, backward.not_finite) == ("backward", 4, 0)


def test_a_report_sees_both_of_two_lowerings():
    model = nn.Linear(3, 1)
    for number in (FloatingPoint(5, 2), BlockFloatingPoint(8)):
        lower(model, ["linear"], number)
    with roundel.torch.Report(model) as report:
        model(X)
    assert [row.values for row in report.rows()] == [2, 2]


def test_finite_blocks_get_the_same_bits_beside_a_value_that_is_not():
    results = []
    for last in (0.0, math.nan):
        torch.manual_seed(0)
        results.append(block_quantize(torch.cat([X.flatten(), torch.tensor([last])]), 4)[:-1])
    assert same_bits(*results)


def test_the_wrapped_optimizer_can_be_replaced():
    weight = nn.Parameter(torch.ones(1))
    optimizer, weight.grad = OptimLP(sgd(weight)), torch.ones(1)
    optimizer.optim = torch.optim.SGD([weight], lr=0.25)
    optimizer.step()
    assert weight.item() == 0.75
