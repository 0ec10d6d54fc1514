"""The Quantizer, by the direct call and by the operator."""

import contextlib
import copy
import pickle

import pytest
import torch
from torch.overrides import BaseTorchFunctionMode

import roundel
from roundel.torch import Quantizer
from support.tensors import NOISY, reference, same, sample, seeds_after, value_and_gradient

X, UPSTREAM = sample(6, 32), sample(6, 32, seed=1)


@pytest.fixture(params=[contextlib.nullcontext, BaseTorchFunctionMode], ids=["direct", "operator"])
def either_path(request):
    with request.param():
        yield


both_paths = pytest.mark.usefixtures("either_path")


@both_paths
@pytest.mark.parametrize("forward", [None, "mxfp4", NOISY])
@pytest.mark.parametrize("backward", [None, "int4:group=row", NOISY])
def test_each_side_rounds_to_its_scheme_from_one_seed(forward, backward):
    seeds = seeds_after(5, 2)
    y, gradient = value_and_gradient(Quantizer(forward, backward), X, UPSTREAM)
    assert same(y, reference(X, forward, seed=seeds[0]) if forward else X)
    expected = reference(UPSTREAM, backward, seed=seeds[0], stream=1) if backward else UPSTREAM
    assert same(gradient, expected)
    assert torch.randint(2**62, ()) == seeds[NOISY in (forward, backward)]


@both_paths
def test_a_seed_is_drawn_even_when_no_gradient_will_use_it():
    seeds = seeds_after(5, 2)
    with torch.no_grad():
        Quantizer(backward=NOISY)(X)
    assert torch.randint(2**62, ()) == seeds[1]


@both_paths
@pytest.mark.parametrize(
    ("scheme", "values", "kept"),
    [
        ("e2m1", [6.0, 6.9, 7.0, -100.0, 0.01], [1, 1, 0, 0, 1]),
        ("e5m2", [57344.0, 1e6, torch.nan], [1, 0, 1]),
        ("fixed:wl=4,fl=0", [7.4, 7.6, -8.4, -8.6], [1, 0, 1, 0]),
        ("mxfp4", [15.0, 13.0, 1.0], [0, 1, 1]),
        ("int8", [1e9, -1.0], [1, 1]),
        (None, [1e38], [1]),
    ],
)
def test_a_clipped_value_gets_no_gradient(scheme, values, kept):
    x = torch.tensor([values, values]).t().contiguous().t()
    quantizer = Quantizer(scheme, zero_clipped_gradient=True)
    _, gradient = value_and_gradient(quantizer, x, torch.full_like(x, torch.inf))
    assert gradient.tolist() == [[torch.inf if keep else 0 for keep in kept]] * 2


@both_paths
def test_the_gradient_is_hooked_in_order_then_rounded_then_zeroed():
    hooks = [lambda g: g + 1, lambda g: g * 3]
    quantizer = Quantizer("e2m1", "int4", zero_clipped_gradient=True, backward_hooks=hooks)
    upstream = torch.where(X.abs() >= 7, 40.0, UPSTREAM)  # Zeroing first would change the scale.
    _, gradient = value_and_gradient(quantizer, X, upstream)
    assert same(gradient, reference((upstream + 1) * 3, "int4").masked_fill(X.abs() >= 7, 0))


@both_paths
@pytest.mark.parametrize("forward", [None, "e4m3"])
@pytest.mark.parametrize("hooks", [[], [torch.clone]])
def test_the_output_may_be_changed_in_place(forward, hooks):
    quantizer, x = Quantizer(forward, "e2m1", backward_hooks=hooks), X.clone()
    _, gradient = value_and_gradient(lambda x: quantizer(x).mul_(3), x, UPSTREAM)
    assert same(gradient, reference(UPSTREAM * 3, "e2m1"))
    quantizer(x).zero_()
    assert same(x, X)


@both_paths
def test_double_backward_goes_straight_through_the_gradients_rounding():
    x, upstream = X.clone().requires_grad_(), UPSTREAM.clone().requires_grad_()
    y = Quantizer("e2m1", "e2m1", zero_clipped_gradient=True)(x)
    (gradient,) = torch.autograd.grad(y, x, upstream, create_graph=True)
    (second,) = torch.autograd.grad(gradient, upstream, torch.full_like(X, 0.3))
    assert same(second, torch.where(X.abs() >= 7, 0.0, 0.3))


@both_paths
def test_a_batch_of_gradients_is_rounded_one_by_one():
    x, batch = X[0].clone().requires_grad_(), UPSTREAM
    y = Quantizer(backward="int4")(x)
    (gradients,) = torch.autograd.grad(y, x, batch, is_grads_batched=True)
    assert same(gradients, reference(batch, "int4:group=row"))


@both_paths
def test_a_change_of_scheme_reaches_only_later_calls():
    quantizer, x = Quantizer(backward="e2m1"), X.clone().requires_grad_()
    y = quantizer(x)
    quantizer.backward_scheme = "e4m3"
    assert quantizer.backward_scheme == roundel.Scheme("e4m3")
    assert same(torch.autograd.grad(y, x, UPSTREAM)[0], reference(UPSTREAM, "e2m1"))
    assert same(value_and_gradient(quantizer, X, UPSTREAM)[1], reference(UPSTREAM, "e4m3"))


@pytest.mark.parametrize("context", [contextlib.nullcontext(), torch.device("cpu")])
def test_observers_see_both_sides_and_change_nothing(context):
    quantizer, seen = Quantizer("e2m1", NOISY), {}
    torch.manual_seed(0)
    expected = value_and_gradient(quantizer, X, UPSTREAM)
    quantizer._observers = {
        side: lambda *parts, side=side: seen.update({side: parts})
        for side in ("forward", "backward")
    }
    torch.manual_seed(0)
    with context:
        assert all(map(same, value_and_gradient(quantizer, X, UPSTREAM), expected))
    assert all(map(same, seen["forward"], (X, expected[0], X.abs() >= 7)))
    assert all(map(same, seen["backward"], (UPSTREAM, expected[1])))
    assert not any(part.requires_grad for parts in seen.values() for part in parts)


def test_it_pickles_and_copies_without_its_observers():
    quantizer = Quantizer("e2m1", "mxfp4", zero_clipped_gradient=True, backward_hooks=[torch.neg])
    expected = value_and_gradient(quantizer, X, UPSTREAM)
    quantizer._observers = {"forward": lambda *_: None}
    for other in (pickle.loads(pickle.dumps(quantizer)), copy.deepcopy(quantizer)):
        assert (other._observers, other.state_dict()) == (None, {})
        assert all(map(same, value_and_gradient(other, X, UPSTREAM), expected))
    assert quantizer._observers
    assert repr(Quantizer(backward="E4M3")) == "Quantizer(backward='e4m3')"


@both_paths
def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="e9m9"):
        Quantizer("e9m9")
    with pytest.raises(TypeError, match="a scheme must be"):
        Quantizer(backward=8)
    with pytest.raises(TypeError, match="backward_hooks must be a list"):
        Quantizer(backward_hooks=torch.neg)
    with pytest.raises(TypeError, match="must be callable, not 3"):
        Quantizer(backward_hooks=[3])
    with pytest.raises(TypeError, match="x must be a torch tensor, not tuple"):
        Quantizer("e4m3")((X, X))
    with pytest.raises(TypeError, match=r"x has dtype torch\.int64"):
        Quantizer("e4m3")(X.long())
    with pytest.raises(TypeError, match="must return a tensor, not None"):
        value_and_gradient(Quantizer(backward_hooks=[lambda g: None]), X, UPSTREAM)
