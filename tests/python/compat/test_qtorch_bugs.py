"""What QPyTorch 0.3 gets wrong, with the right values, numbered as in docs/migrating/qtorch.md."""

import copy
import io
import math
import pickle

import pytest
import torch
from torch import nn

from roundel.compat.qtorch import BlockFloatingPoint, FixedPoint, FloatingPoint
from roundel.compat.qtorch.auto_low import lower
from roundel.compat.qtorch.optim import OptimLP
from roundel.compat.qtorch.quant import (
    Quantizer,
    block_quantize,
    fixed_point_quantize,
    float_quantize,
    quantizer,
)

INF, NAN = math.inf, math.nan


def nearest(function, values, *arguments):
    return function(torch.tensor(values), *arguments, rounding="nearest").tolist()


def gradient_of(function, values, errors):
    x = torch.tensor(values, requires_grad=True)
    function(x).backward(torch.tensor(errors))
    return x.grad.tolist()


def test_1_ties_go_to_even():
    assert nearest(float_quantize, [1.125, -1.125, 1.375], 5, 2) == [1, -1, 1.5]
    assert nearest(fixed_point_quantize, [0.125, -0.125, 0.375], 8, 2) == [0, 0, 0.5]
    assert nearest(block_quantize, [1, 0.125, -0.125, -0.375], 4) == [1, 0, 0, -0.5]


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
@pytest.mark.parametrize(("exp", "man", "largest"), [(5, 2, 114688), (4, 3, 480), (2, 1, 6)])
def test_2_floats_saturate_but_hide_no_divergence(exp, man, largest, rounding):
    y = float_quantize(torch.tensor([NAN, INF, -INF, 3e38, -3e38]), exp, man, rounding)
    assert y[0].isnan()
    assert y[1:].tolist() == [INF, -INF, largest, -largest]


def test_3_a_full_mantissa_keeps_the_sign():
    assert nearest(float_quantize, [1.0, -2.0], 8, 23) == [1, -2]
    assert nearest(float_quantize, [1.0, -2.0], 5, 23) == [1, -2]


def test_4_every_nan_stays_nan():
    x = torch.tensor([0x7FFFFFFF, 0x7F800001], dtype=torch.int32).view(torch.float32)
    assert float_quantize(x, 8, 7, "nearest").isnan().all()


def test_5_subnormals_are_rounded_once():
    assert nearest(float_quantize, [2**-17 * (1 - 2**-22)], 5, 2) == [0]


def test_6_fixed_point_is_rounded_once():
    assert nearest(fixed_point_quantize, [8388609.0], 32, 0) == [8388609]
    assert nearest(fixed_point_quantize, [0.5 + 2**-24], 8, 0) == [1]


def test_7_a_representable_value_never_moves():
    torch.manual_seed(0)
    assert (fixed_point_quantize(torch.full((10_000,), 1048577.0), 32, 0) == 1048577).all()


def test_8_a_block_survives_infinity_nan_huge_values_and_wide_words():
    assert nearest(block_quantize, [1, 0.3, INF, -INF], 4) == [1, 0.25, INF, -INF]
    assert str(nearest(block_quantize, [1, 0.3, NAN], 4)) == "[1.0, 0.25, nan]"
    assert nearest(block_quantize, [1e38, 1], 8) == [round(1e38 / 2**120) * 2.0**120, 0]
    x = torch.tensor([1, 0.3, -0.7]).tolist()
    assert nearest(block_quantize, x, 23) == [round(value * 2**21) / 2**21 for value in x]


def test_8_holds_for_both_sides_of_a_quantizer():
    number = BlockFloatingPoint(4)
    module = Quantizer(number, number, "nearest", "nearest")
    assert module(torch.tensor([1, 0.3, INF])).tolist() == [1, 0.25, INF]
    assert gradient_of(module, [INF, 1.0, 1.0], [1, 0.3, -INF]) == [1, 0.25, -INF]


def test_9_a_block_is_rounded_once_and_may_be_empty():
    assert nearest(block_quantize, [1, 0.125 - 2**-24], 4) == [1, 0]
    for dim in (-1, 0, 1):
        assert block_quantize(torch.empty(0, 3), 8, dim).shape == (0, 3)


@pytest.mark.parametrize(
    "number", [FloatingPoint(5, 2), BlockFloatingPoint(4), FixedPoint(8, 2)], ids=str
)
def test_10_the_seed_repeats_a_run(number):
    def run(seed):
        torch.manual_seed(seed)
        x = torch.linspace(-2, 2, 500, requires_grad=True)
        y = Quantizer(number, number)(x)
        y.backward(x.detach())
        return y, x.grad, float_quantize(x, 5, 2), block_quantize(x, 4)

    for first, again, other in zip(run(1), run(1), run(2), strict=True):
        assert torch.equal(first, again)
        assert not torch.equal(first, other)


def test_11_the_mask_needs_no_backward_format():
    function = quantizer(FixedPoint(4, 2), None, "nearest", clamping_grad_zero=True)
    assert gradient_of(function, [1.8, 1.9, -2.1, -2.2], [3.0] * 4) == [3, 0, 3, 0]


def test_12_hooks_need_no_mask():
    function = quantizer(backward_hooks=[lambda g: g + 1, lambda g: g * 2])
    assert gradient_of(function, [1.0], [3.0]) == [8]


def test_13_scaling_needs_no_grad_quant_and_the_closure_is_called():
    weight = nn.Parameter(torch.ones(1))
    optimizer = OptimLP(torch.optim.SGD([weight], lr=1), grad_scaling=1 / 1024)

    def closure():
        loss = 256 * weight.sum()
        loss.backward()
        return loss

    assert optimizer.step(closure).item() == 256
    assert weight.item() == 0.75


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_14_a_resumed_run_has_the_bits_of_an_unbroken_one(kind):
    def build():
        weight = nn.Parameter(torch.linspace(-1, 1, 32))
        options = {"momentum": 0.9} if kind is torch.optim.SGD else {}
        narrow, wide = quantizer(FloatingPoint(5, 2)), quantizer(FloatingPoint(6, 9))
        inner = kind([weight], lr=0.01, **options)
        return weight, OptimLP(inner, narrow, 1.0, narrow, wide, wide)

    def train(weight, optimizer):
        torch.manual_seed(0)
        for _ in range(3):
            weight.grad = torch.randn(32)
            optimizer.step()
            optimizer.param_groups[0]["lr"] /= 2

    weight, optimizer = build()
    train(weight, optimizer)
    torch.save([weight.detach(), optimizer.state_dict()], saved := io.BytesIO())
    train(weight, optimizer)

    resumed_weight, resumed = build()
    resumed_weight.data, state = torch.load(io.BytesIO(saved.getvalue()))
    resumed.load_state_dict(state)
    train(resumed_weight, resumed)
    assert torch.equal(resumed_weight, weight)
    assert torch.equal(resumed.weight_acc[resumed_weight], optimizer.weight_acc[weight])
    assert resumed.optim.param_groups[0]["lr"] == 0.01 / 64


@pytest.mark.parametrize("make", [Quantizer, quantizer])
@pytest.mark.parametrize("number", [FloatingPoint(5, 2), BlockFloatingPoint(4)], ids=str)
def test_15_a_quantizer_pickles(make, number):
    loaded = pickle.loads(pickle.dumps(make(number, number, "nearest", "nearest")))
    assert loaded(torch.tensor([1, 1.2])).tolist() == [1, 1.25]
    assert gradient_of(loaded, [0.0, 0.0], [1, 1.2]) == [1, 1.25]


def test_15_the_output_can_be_changed_in_place():
    module = Quantizer(None, FloatingPoint(5, 2), backward_rounding="nearest")
    assert gradient_of(lambda x: module(x).relu_(), [1.0, -1.0], [1.2, 1.2]) == [1.25, 0]


def test_16_a_copy_of_a_lowered_model_has_its_own_weights():
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    nn.init.constant_(model[0].weight, 1.2)
    lower(model, ["linear"], FloatingPoint(5, 2), forward_rounding="nearest")
    copied = copy.deepcopy(model)
    nn.init.constant_(copied[0].weight, 3.1)
    assert [each(torch.ones(1)).item() for each in (model, copied)] == [1.25, 3]
