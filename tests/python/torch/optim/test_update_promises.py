"""What narrow optimizer state is known to get wrong, through the public classes."""

import math
from itertools import cycle, product

import pytest
import torch

from roundel.torch import optim
from support.tensors import same, sample

SIZE, RATE = 512, 1e-3
RULES = {
    "Adam": {},
    "AdamW": {},
    "SGD": {"momentum": 0.9},
    "Lion": {},
    "RMSprop": {"momentum": 0.5},
    "Adagrad": {},
    "AdEMAMix": {},
    "LAMB": {},
    "LARS": {"momentum": 0.9},
}
ADAPTIVE = ["Adam", "AdamW", "RMSprop", "Adagrad", "AdEMAMix", "LAMB"]
EIGHT_BITS = ["fp8_e6", "fp8_e5", "fp8", "dynamic8", "uint8"]
STATES = ["float32", "bfloat16", *EIGHT_BITS, "int4:group=32"]
ROUNDINGS = ["stochastic", "nearest"]

every_rule = pytest.mark.parametrize("rule", RULES)


def pairs(rules, states):
    """Adam with every state, and each other rule with the default and one more."""
    chosen = [*product(["Adam"], states), *product(rules, [None]), *zip(rules, cycle(states))]
    return pytest.mark.parametrize(("rule", "state"), list(dict.fromkeys(chosen)))


class Run:
    def __init__(self, rule, state, weight=None, **options):
        self.weight = sample(SIZE) if weight is None else weight
        defaults = {"lr": RATE, "weight_decay": 0, "min_state_size": 0, "seed": 1}
        options = defaults | RULES[rule] | options
        self.optimizer = getattr(optim, rule)([self.weight], state=state, **options)

    def step(self, gradient, count=1):
        """Returns how far each weight moved."""
        before = self.weight.clone()
        self.weight.grad = gradient.to(self.weight.dtype)
        for _ in range(count):
            self.optimizer.step()
        return (self.weight - before).abs()

    @property
    def states(self):
        decoded = self.optimizer.decoded_state(self.weight)
        return {key: value for key, value in decoded.items() if key != "step"}

    @property
    def second_moment(self):
        (key,) = self.states.keys() & {"exp_avg_sq", "square_avg", "sum"}
        return self.states[key]


def ones_but_even(value):
    gradient = torch.ones(SIZE)
    gradient[::2] = value
    return gradient


@pairs(RULES, STATES)
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_a_weight_whose_gradient_is_always_zero_never_moves(rule, state, rounding):
    for dtype in (torch.float32, torch.bfloat16):
        start = sample(SIZE, dtype=dtype)
        options = {"state_rounding": rounding, "weight_rounding": rounding, "lr": 0.5}
        run = Run(rule, state, start.clone(), **options)
        for step in range(10):
            run.step(sample(SIZE, seed=step) * ones_but_even(0))
        assert same(run.weight[::2], start[::2])
        assert not same(run.weight[1::2], start[1::2])


@pairs(RULES, STATES)
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_one_bad_gradient_shows_in_its_weight_and_harms_no_other(rule, state, bad):
    run, gradient = Run(rule, state, lr=0.1), sample(SIZE, seed=1)
    run.step(gradient)
    before = run.states
    gradient[7] = bad
    moved = run.step(gradient)
    assert run.optimizer.skipped == 1
    assert (~moved.isfinite()).nonzero().tolist() == [[7]]
    assert (moved > 0).sum() > 0.9 * SIZE
    for key, values in run.states.items():
        assert values.isfinite().all()
        # A new scale may round the old value once more: by a seventh of the largest, in int4.
        slack = 0 if state in ("float32", "bfloat16") else values.abs().max() / 7
        assert abs(values[7] - before[key][7]) <= slack
    run.weight[7] = 1
    assert run.step(sample(SIZE, seed=1))[7] > 0
    assert run.optimizer.skipped == 1


@pairs(ADAPTIVE, STATES)
def test_a_gradient_whose_square_overflows_is_skipped(rule, state):
    run = Run(rule, state)
    moved = run.step(ones_but_even(1e30))
    assert run.optimizer.skipped == SIZE // 2
    assert (moved[::2] == 0).all()
    assert (moved[1::2] > 0).all()


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_a_float16_weight_overflows_as_in_torch(rounding):
    weight = torch.full((SIZE,), 65504, dtype=torch.float16)
    Run("SGD", "float32", weight, lr=1, weight_rounding=rounding).step(-100 * ones_but_even(0))
    assert weight[:2].tolist() == [65504, math.inf]


@pairs(ADAPTIVE, [*STATES, "e4m3:scale=none", "float16"])
@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_a_positive_second_moment_is_never_stored_as_zero(rule, state, rounding):
    run = Run(rule, state, state_rounding=rounding)
    run.step(torch.logspace(-15, 0, 16).repeat(SIZE // 16))
    for _ in range(3):
        assert (run.second_moment > 0).all()
        run.step(ones_but_even(0))


@pytest.mark.parametrize("state", [*STATES, "e4m3:scale=none", "e5m2:scale=none"])
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("neighbours", [0.05, 1, 1000])
def test_a_small_second_moment_does_not_throw_the_weight(state, rounding, neighbours):
    run = Run("Adam", state, torch.zeros(SIZE), state_rounding=rounding)
    run.step(neighbours * ones_but_even(0.05 / neighbours))
    # In exact arithmetic the second move is 0.67 of the rate.
    assert run.step(torch.zeros(SIZE)).max() < 3 * RATE


@pytest.mark.parametrize("state", ["bfloat16", *EIGHT_BITS])
def test_state_does_not_stall_once_its_gradient_stops(state):
    run = Run("Adam", state, torch.zeros(SIZE))
    run.step(torch.ones(SIZE), 10)
    at_first = run.second_moment[::2].mean()
    run.step(ones_but_even(0), 690)
    assert run.step(ones_but_even(0), 10)[::2].max() < 1e-6 * RATE
    assert run.second_moment[::2].mean() < 0.75 * at_first  # 0.999^700 is a half.


def test_state_does_stall_when_it_is_rounded_to_nearest():
    run = Run("Adam", "dynamic8", torch.zeros(SIZE), state_rounding="nearest")
    run.step(torch.ones(SIZE), 10)
    run.step(ones_but_even(0), 690)
    assert run.step(ones_but_even(0), 10)[::2].min() > 1e-6 * RATE


@pytest.mark.parametrize(("rounding", "mean"), [("stochastic", 0.9), ("nearest", 1)])
@pytest.mark.parametrize(
    ("rule", "options"), [("SGD", {"momentum": 0}), ("Lion", {}), ("Adam", {}), ("AdamW", {})]
)
@pytest.mark.parametrize("state", ["float32", "fp8"])
def test_small_updates_of_bfloat16_weights(rule, options, state, rounding, mean):
    weight = torch.ones(10_000, dtype=torch.bfloat16)
    Run(rule, state, weight, weight_rounding=rounding, **options).step(torch.ones(10_000), 100)
    # A step adds noise of at most 2^-9 to a weight, so the mean's deviation is under 2e-4.
    assert abs(weight.double().mean() - mean) < 1e-3


@every_rule
def test_a_parameter_without_a_gradient_is_untouched(rule):
    run, idle = Run(rule, "fp8", weight_decay=0.1), sample(SIZE)
    run.optimizer.add_param_group({"params": [idle]})
    assert run.step(torch.ones(SIZE)).max() > 0
    assert same(idle, sample(SIZE))


@every_rule
def test_the_global_seed_decides_the_bits(rule):
    def weights(seed):
        torch.manual_seed(seed)
        run = Run(rule, "fp8", seed=None)
        for step in range(5):
            run.step(sample(SIZE, seed=step))
        return run.weight

    assert same(weights(1), weights(1))
    assert not same(weights(1), weights(2))
