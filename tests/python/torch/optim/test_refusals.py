"""What the optimizer classes refuse, and that a refusal changes nothing."""

import copy
import math

import pytest
import torch
from torch import nn

from roundel.torch import optim
from support.optimizer_runs import assert_same, parameters, run, weights


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("Adam", {"amsgrad": True}, NotImplementedError, "amsgrad"),
        ("AdamW", {"capturable": True}, NotImplementedError, "capturable"),
        ("SGD", {"differentiable": True}, NotImplementedError, "differentiable"),
        ("RMSprop", {"centered": True}, NotImplementedError, "centered"),
        ("Adam", {"lr": -1}, ValueError, "lr is -1"),
        ("Adam", {"lr": math.inf}, ValueError, "lr is inf"),
        ("Adam", {"lr": "0.1"}, TypeError, "lr is '0.1'"),
        ("Adam", {"lr": torch.ones(2)}, TypeError, "lr is tensor"),
        ("Adam", {"eps": math.nan}, ValueError, "eps is nan"),
        ("Adam", {"betas": (0.9, 1)}, ValueError, "beta2 is 1"),
        ("AdEMAMix", {"betas": (0.9, 0.99)}, ValueError, "must be 3 numbers"),
        ("SGD", {"nesterov": True}, ValueError, "nesterov needs a momentum"),
        ("RMSprop", {"alpha": 2}, ValueError, "alpha is 2"),
        ("Adagrad", {"initial_accumulator_value": -1}, ValueError, "initial_accumulator_value"),
        ("Adam", {"state": "e4m3:group=100"}, ValueError, "power of two"),
        ("Adam", {"state": "int8:group=tensor"}, ValueError, "power of two"),
        ("Adam", {"state": "udynamic8"}, ValueError, "cannot hold a momentum"),
        ("Adam", {"state": "nvfp4"}, ValueError, "two levels"),
        ("Adam", {"state": 8}, TypeError, "state is 8"),
        ("Adam", {"state": ("fp8",) * 3}, TypeError, "pair"),
        ("Adam", {"state_rounding": "random"}, ValueError, "random"),
        ("Adam", {"weight_rounding": "up"}, ValueError, "weight_rounding is 'up'"),
        ("Adam", {"min_state_size": 1.5}, TypeError, "min_state_size is 1.5"),
        ("Adam", {"seed": -1}, ValueError, "seed"),
    ],
)
def test_a_bad_option_is_refused_wherever_it_is_given(name, options, error, message):
    cls = getattr(optim, name)
    with pytest.raises(error, match=message):
        cls(parameters(), **options)
    optimizer = cls(parameters())
    with pytest.raises(error, match=message):
        optimizer.add_param_group({"params": parameters(), **options})
    (group,) = optimizer.param_groups
    group.update(options)
    with pytest.raises(error, match=message):
        run(optimizer, [0])
    assert_same(weights(optimizer), parameters())


def test_options_of_other_optimizers_are_refused():
    with pytest.raises(TypeError, match="optim_bits"):
        optim.Adam(parameters(), optim_bits=8)
    with pytest.raises(NotImplementedError, match="nesterov"):
        optim.Adam([{"params": parameters(), "nesterov": True}])


def widened(p):
    p.data, p.grad.data = p.data.double(), p.grad.double()


def aliased(p):
    p.grad = p.detach()


def reshaped(p):
    p.data = p.data.view(50, 100)


def grown(p):
    p.data, p.grad.data = torch.ones(9000), torch.ones(9000)


@pytest.mark.parametrize("state", ["fp8", "float32"])
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (widened, TypeError, "parameter 1 has dtype torch.float64"),
        (aliased, ValueError, "gradient overlaps weight"),
        (reshaped, ValueError, "gradient has shape"),
        (grown, ValueError, "state of parameter 1"),
    ],
)
def test_a_refused_step_changes_no_group(spoil, error, message, state):
    first, second = parameters([(5000,)] * 2)
    optimizer = optim.Adam([{"params": [first]}, {"params": [second]}], state=state)
    run(optimizer, [0])
    before = copy.deepcopy([first, optimizer.state_dict()])
    spoil(second)
    with pytest.raises(error, match=message):
        optimizer.step()
    assert_same([first, optimizer.state_dict()], before)


def test_an_interrupt_before_anything_moves_counts_no_step():
    class Interrupting(float):
        def __float__(self):
            raise KeyboardInterrupt

    first, second = parameters()
    optimizer = optim.Adam([{"params": [first]}, {"params": [second]}])
    run(optimizer, [0])
    optimizer.param_groups[1]["lr"] = Interrupting(0.1)
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    assert optimizer.state[first]["step"] == 1


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        (torch.ones(3, dtype=torch.complex64), TypeError, "complex64"),
        (torch.ones(1).expand(3), ValueError, "parameter 1 is expanded"),
        (torch.ones(3, device="meta"), TypeError, "holds no values"),
    ],
)
def test_a_parameter_that_cannot_step_is_refused(values, error, message):
    first, second = nn.Parameter(torch.ones(3)), nn.Parameter(values)
    first.grad, second.grad = torch.ones(3), torch.ones_like(second)
    with pytest.raises(error, match=message):
        optim.Adam([{"params": [first]}, {"params": [second]}]).step()
    assert first.tolist() == [1, 1, 1]
