"""The optimizer classes behave as torch's do. The arithmetic is tested in test_update_bits.py."""

import copy
import inspect
import math
import pickle

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import roundel
from roundel.torch import optim
from roundel.torch.optim import _engine
from support.optimizer_runs import (
    CLASSES,
    assert_near,
    assert_same,
    make,
    parameters,
    run,
    set_gradients,
    weights,
)

LIKE_TORCH = [
    ("Adam", {"lr": 0.01, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.1}),
    ("Adam", {"weight_decay": 0.5, "decoupled_weight_decay": True, "maximize": True}),
    ("AdamW", {"lr": torch.tensor(0.02), "betas": (torch.tensor(0.5), torch.tensor(0.75))}),
    ("SGD", {"lr": 0.1, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "maximize": True}),
    ("RMSprop", {"alpha": 0.9, "eps": 0.01, "weight_decay": 0.1}),
    ("RMSprop", {"momentum": 0.5, "maximize": True}),
    ("Adagrad", {"lr_decay": 0.5, "initial_accumulator_value": 2, "eps": 0.1, "maximize": True}),
]


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD", "RMSprop", "Adagrad"])
def test_arguments_and_defaults_are_those_of_torch(name):
    def positional(cls):
        arguments = inspect.signature(cls).parameters.values()
        return [(a.name, a.default) for a in arguments if a.kind is a.POSITIONAL_OR_KEYWORD]

    ours, theirs = getattr(optim, name), getattr(torch.optim, name)
    assert positional(ours) == positional(theirs)
    assert ours(parameters()).defaults.items() >= theirs(parameters()).defaults.items()


@pytest.mark.parametrize(("name", "options"), LIKE_TORCH)
def test_each_argument_means_what_it_does_in_torch(name, options):
    ours = getattr(optim, name)(parameters(), state="float32", **options)
    theirs = getattr(torch.optim, name)(parameters(), **options)
    assert_near(run(ours, range(4)), run(theirs, range(4)))


@pytest.mark.parametrize(
    ("name", "options", "settings"),
    [
        ("Lion", {"betas": (0.8, 0.7)}, {"beta2": 0.7, "decoupled_decay": True}),
        ("LAMB", {"betas": (0.8, 0.7), "eps": 0.2}, {"beta2": 0.7, "epsilon": 0.2}),
        (
            "AdEMAMix",
            {"betas": (0.8, 0.7, 0.9), "alpha": 3, "t_alpha": 5, "t_beta3": 7, "eps": 0.2},
            {"beta2": 0.7, "beta3": 0.9, "alpha": 3, "alpha_warmup": 5, "beta3_warmup": 7}
            | {"epsilon": 0.2, "decoupled_decay": True},
        ),
        (
            "LARS",
            {"momentum": 0.8, "dampening": 0.4, "trust_coefficient": 0.5, "eps": 0.2},
            {"dampening": 0.4, "trust_coefficient": 0.5, "epsilon": 0.2},
        ),
    ],
)
def test_rules_that_torch_lacks_pass_on_each_argument(name, options, settings):
    ours = getattr(optim, name)(parameters([(9,)]), lr=0.1, weight_decay=0.3, **options)
    (weight,) = parameters([(9,)])
    kept = {"LAMB": 2, "AdEMAMix": 3}.get(name, 1)
    states = [_engine.new_state(roundel.Scheme("fp32"), 9) for _ in range(kept)]
    settings = _engine.Settings(name.lower(), 0.1, 0.8, weight_decay=0.3, **settings)
    for step in range(3):
        set_gradients([weight], step)
        _engine.step(settings, [_engine.Parameter(weight, weight.grad, step + 1, 0, *states)])
    assert_same(run(ours, range(3)), [weight])


@pytest.mark.parametrize("name", CLASSES)
def test_each_class_fits_a_line_with_its_default_state(name):
    torch.manual_seed(0)
    model, x = nn.Linear(64, 64), torch.randn(32, 64)
    rate = {"SGD": 1.0, "LARS": 10.0, "Adagrad": 1.0, "LAMB": 0.05}.get(name, 2e-3)
    optimizer = getattr(optim, name)(model.parameters(), lr=rate, **CLASSES[name])

    def closure():
        optimizer.zero_grad()
        loss = (model(x) - x / 2).square().mean()
        loss.backward()
        return loss

    with torch.no_grad():  # The closure must get gradients all the same.
        losses = [optimizer.step(closure).item() for _ in range(40)]
    assert losses[-1] < losses[0] / 4
    assert optimizer.skipped == 0


def test_groups_override_every_setting():
    override = {"lr": 0.1, "state": "bfloat16", "state_rounding": "nearest", "min_state_size": 0}
    first, second = parameters()
    together = optim.AdamW([first], seed=1)
    together.add_param_group({"params": [second], "name": "head", **override})
    run(together, range(3))
    assert_same(first, run(make("AdamW"), range(3))[0])
    assert_same(second, run(make("AdamW", **override), range(3))[1])


def test_named_parameters_keep_their_names():
    optimizer = optim.Adam(nn.Linear(2, 2).named_parameters())
    optimizer.load_state_dict(torch.optim.Adam(nn.Linear(2, 2).parameters()).state_dict())
    assert optimizer.state_dict()["param_groups"][0]["param_names"] == ["weight", "bias"]


@pytest.mark.parametrize(
    ("name", "options"), [("Adam", {}), ("SGD", {"momentum": 0.9, "lr": torch.tensor(0.1)})]
)
def test_one_cycle_moves_the_rate_and_the_momentum(name, options):
    ours = getattr(optim, name)(parameters(), state="float32", **copy.deepcopy(options))
    theirs = getattr(torch.optim, name)(parameters(), **copy.deepcopy(options))
    assert_near(
        *(
            run(o, range(6), lr_scheduler.OneCycleLR(o, 0.05, total_steps=10))
            for o in (ours, theirs)
        )
    )


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_step_hooks_run_once(name):
    make("Adam")  # torch wraps the step of each class, and AdamW inherits it.
    optimizer, seen = make(name), []
    optimizer.register_step_pre_hook(lambda o, *_: seen.append(len(o.state)))
    optimizer.register_step_post_hook(lambda o, *_: seen.append(len(o.state)))
    run(optimizer, [0])
    assert seen == [0, 2]


def test_grad_scaler_unscales_and_skips():
    optimizer, scaler = make("AdamW"), torch.amp.GradScaler("cpu", init_scale=1024)
    for step, factor in (0, 1), (7, math.inf), (1, 1):
        set_gradients(weights(optimizer), step)
        loss = sum((p * p.grad).sum() for p in weights(optimizer)) * factor
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512
    assert_same(weights(optimizer), run(make("AdamW"), range(2)))


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_a_copy_goes_on_alone_with_the_same_bits(name, clone):
    optimizer = make(name, state=roundel.Scheme("e4m3"))
    run(optimizer, range(2))
    other = clone(optimizer)
    assert_same(run(optimizer, range(2, 4)), run(other, range(2, 4)))
    assert_same(optimizer.state_dict(), other.state_dict())


def test_channels_last_gives_the_same_bits():
    (plain,) = parameters([(16, 32, 3, 3)])
    last = nn.Parameter(plain.detach().to(memory_format=torch.channels_last))
    optimizers = [optim.Adam([p], seed=1) for p in (plain, last)]
    assert_same(*(run(o, range(3)) for o in optimizers))
    assert_same(optimizers[0].decoded_state(plain), optimizers[1].decoded_state(last))
    assert last.is_contiguous(memory_format=torch.channels_last)


def test_a_parameter_without_a_gradient_rests_and_shifts_no_random_bits():
    results = []
    for rests in True, False:
        first, second = parameters([(5000,)] * 2)
        optimizer = optim.AdamW([first, second], seed=1)
        for step in range(2):
            set_gradients([second] if rests else [second, first], step)
            optimizer.step()
        results.append(second)
        assert (first in optimizer.state) != rests
        assert torch.equal(first, parameters([(5000,)])[0]) == rests
    assert_same(*results)


@pytest.mark.parametrize("name", CLASSES)
def test_empty_and_scalar_parameters(name):
    given = parameters([(0,), (3, 0), ()])
    optimizer = getattr(optim, name)(given, min_state_size=0, **CLASSES[name])
    run(optimizer, [0])
    optimizer.load_state_dict(optimizer.state_dict())
    run(optimizer, [0])
    assert given[2] != parameters([()])[0]
    assert {m.shape for m in optimizer.decoded_state(given[1]).values()} == {(3, 0)}


def test_tied_parameters_step_once_for_each_listing():
    def tied(cls, **options):
        (p,) = parameters([(40,)])
        with pytest.warns(UserWarning, match="duplicate"):
            return run(cls([p, p, nn.Parameter(p.detach())], lr=0.01, **options), range(3))

    assert_near(tied(optim.Adam), tied(torch.optim.Adam, foreach=False))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rounding", "mean"), [("nearest", 1.0), ("stochastic", 1 - 20 * 2**-14)])
def test_small_updates_of_16_bit_weights_survive_only_stochastic_rounding(dtype, rounding, mean):
    p = nn.Parameter(torch.ones(2**14, dtype=dtype))
    optimizer = optim.SGD([p], lr=2**-14, weight_rounding=rounding, seed=0)
    p.grad = torch.ones_like(p)
    for _ in range(20):
        optimizer.step()
    # Six standard deviations of the mean, in bfloat16.
    assert p.double().mean().item() == pytest.approx(mean, abs=1e-4)


def test_the_seed_comes_from_torch_unless_it_is_given():
    def result(torch_seed, seed):
        torch.manual_seed(torch_seed)
        return run(make("Adam", seed=seed), range(3))[0]

    assert torch.equal(result(1, None), result(1, None))
    assert not torch.equal(result(1, None), result(2, None))
    assert torch.equal(result(1, 2**64 - 1), result(2, 2**64 - 1))


def test_autograd_sees_that_the_weights_changed():
    optimizer = make("SGD")
    loss = weights(optimizer)[0].square().sum()
    run(optimizer, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_compiled_step_gives_the_same_bits():
    optimizer = make("Adam")
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    for number in range(2):
        set_gradients(weights(optimizer), number)
        step()
    assert_same(weights(optimizer), run(make("Adam"), range(2)))


def test_a_lazily_negated_gradient_is_read_as_its_values():
    optimizer = make("Adam")
    set_gradients(weights(optimizer), 0)
    for p in weights(optimizer):
        p.grad = torch._neg_view(-p.grad)
    optimizer.step()
    assert_same(weights(optimizer), run(make("Adam"), [0]))


# State.


@pytest.mark.parametrize(
    ("state", "size"),
    [
        ("float32", 2 * 4 * 4096),
        ("bfloat16", 2 * 2 * 4096),
        ("dynamic8", 2 * (4096 + 4 * 16)),
        ("int8", 2 * (4096 + 4 * 16)),
        ("e3m2", 2 * (3072 + 4 * 16)),
        (("int4:group=128", "bfloat16"), 2048 + 4 * 32 + 2 * 4096),
        ("uint8", 2 * (4096 + 5 * 16)),
    ],
)
def test_state_bytes(state, size):
    optimizer = optim.Adam(parameters([(4096,), (4095,)]), state=state)
    assert optimizer.state_bytes() == 0
    run(optimizer, [0])
    assert optimizer.state_bytes() == size + 2 * 4 * 4095


def test_the_default_state_is_at_most_2_1_bytes_a_value():
    optimizer = optim.AdamW(parameters([(4096,)]))
    run(optimizer, [0])
    assert optimizer.state_bytes() <= 2.1 * 4096


@pytest.mark.parametrize("state", ["fp8", "int3", "uint4:group=8", "dynamic8", "float32"])
def test_a_step_keeps_the_tensors_of_the_state(state):
    optimizer = make("Adam", state=state)
    large, _ = run(optimizer, [0])
    before = dict(optimizer.state[large])
    run(optimizer, [1])
    assert all(optimizer.state[large][key] is before[key] for key in before.keys() - {"step"})


def test_the_default_state_trains_gradients_far_below_their_neighbours():
    sizes = torch.tensor([1, 1e-2, 1e-4, 1e-6, 1e-9, 0, 0, 0])
    weight = nn.Parameter(torch.zeros(1024, 8))
    optimizer = optim.Adam([weight], lr=1e-3, eps=1e-15, seed=0)
    for _ in range(50):
        weight.grad = sizes.repeat(1024, 1)
        optimizer.step()
    speed = weight.detach().mean(0) / -0.05  # 1 in exact arithmetic, but for the zeros.
    assert (speed[:5] - 1).abs().max() < 0.05  # The noise of the second moment adds 3%.
    assert not weight[:, 5:].any()
    second = optimizer.decoded_state(weight)["exp_avg_sq"]
    assert second[:, 5:].max() < 1e-30 * second.max()


def test_decoded_state_is_a_copy_under_the_names_of_torch():
    optimizer = make("SGD", state="bfloat16", state_rounding="nearest")
    large, small = weights(optimizer)
    assert optimizer.decoded_state(large) == {}
    assert not optimizer.state
    run(optimizer, [0])
    optimizer.decoded_state(small)["momentum_buffer"].zero_()
    assert_same(optimizer.decoded_state(small), {"momentum_buffer": small.grad})
    assert_same(optimizer.decoded_state(large), {"momentum_buffer": large.grad.bfloat16().float()})
    with pytest.raises(ValueError, match="not one of this optimizer's parameters"):
        optimizer.decoded_state(large.detach())


def test_a_new_format_converts_the_state_at_the_next_step():
    optimizer, other = make("Adam", state="dynamic8"), make("Adam", state="float32")
    run(optimizer, [0])
    for p, q in zip(weights(optimizer), weights(other), strict=True):
        q.data.copy_(p)
        other.state[q] = optimizer.decoded_state(p) | {"step": torch.tensor(1.0)}
    optimizer.param_groups[0]["state"] = "float32"
    assert_same(run(optimizer, [1]), run(other, [1]))
    assert_same(optimizer.state_dict(), other.state_dict())


def test_values_that_are_not_finite_are_counted():
    optimizer = make("Adam")
    large, small = weights(optimizer)
    for step in range(2):
        set_gradients([large, small], step)
        large.grad[0, 0], small.grad[:2] = math.nan, math.inf
        optimizer.step()
    assert optimizer.skipped == 6
    assert large.isnan().sum() + small.isnan().sum() == 3
    resumed = make("Adam")
    resumed.load_state_dict(optimizer.state_dict())
    assert resumed.skipped == copy.deepcopy(optimizer).skipped == 6


# Wrappers.


def test_low_precision_keeps_master_weights_over_packed_state():
    def wrapped():
        return optim.LowPrecision(make("AdamW", torch.bfloat16), master="fp32", seed=2)

    optimizer, plain = wrapped(), make("AdamW")
    for p in weights(plain):
        p.data = p.data.bfloat16().float()
    for step in range(3):
        if step == 2:
            saved, trained, optimizer = optimizer.state_dict(), weights(optimizer), wrapped()
            for p, q in zip(weights(optimizer), trained, strict=True):
                p.data.copy_(q)
            optimizer.load_state_dict(saved)
        for p, q in zip(weights(plain), run(optimizer, [step]), strict=True):
            p.grad = q.grad.float()
        plain.step()
    assert_same(weights(optimizer), [p.bfloat16() for p in weights(plain)])


def test_accelerate_wraps_it():
    accelerate = pytest.importorskip("accelerate", reason="the test extra is not installed")
    inner = make("AdamW", torch.bfloat16)
    run(inner, [0])
    optimizer = accelerate.Accelerator(cpu=True).prepare(inner)
    run(optimizer, [1])
    optimizer.load_state_dict(optimizer.state_dict())
    assert_same(run(optimizer, [2]), run(make("AdamW", torch.bfloat16), range(3)))
