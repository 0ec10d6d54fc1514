"""The state_dict of the optimizer classes, and those of torch and bitsandbytes."""

import copy
import io
import math

import pytest
import torch
from torch import nn

import roundel
from roundel.torch import optim
from support.children import TORCH, python
from support.optimizer_runs import (
    CLASSES,
    assert_near,
    assert_same,
    copy_weights,
    make,
    parameters,
    run,
    weights,
)

NESTED = "__bnb_optimizer_quant_state__"

RESUME = """
import sys, torch
from support.optimizer_runs import make, run, weights

results = []
for name, values, saved in torch.load(sys.argv[1], weights_only=True):
    optimizer = make(name, values[0].dtype, seed=None)
    for p, value in zip(weights(optimizer), values):
        p.data.copy_(value)
    optimizer.load_state_dict(saved)
    results.append([run(optimizer, range(2, 4)), optimizer.state_dict()])
torch.save(results, sys.argv[1])
"""


def through_a_file(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_a_new_process_resumes_bit_for_bit(tmp_path):
    states = ["fp8", "float32", "bfloat16", "dynamic8", (roundel.Scheme("int4"), "uint8")]
    cases = [
        (name, make(name, dtype, state=state, weight_rounding="stochastic"))
        for name in CLASSES
        for state in states
        for dtype in (torch.float32, torch.bfloat16)
    ]
    path = tmp_path / "checkpoints.pt"
    torch.save([(name, run(o, range(2)), o.state_dict()) for name, o in cases], path)
    python("-c", RESUME, path, after=TORCH)
    expected = [[run(o, range(2, 4)), o.state_dict()] for _, o in cases]
    assert_same(torch.load(path, weights_only=True), expected)


def test_loaded_state_shares_no_memory():
    source, target = make("Adam"), make("Adam")
    run(source, [0])
    before = copy.deepcopy(saved := source.state_dict())
    target.load_state_dict(saved)
    run(target, [1])
    assert_same(saved, before)
    assert_same(source.state_dict(), before)


def test_hooks_see_and_change_the_state_dict():
    optimizer, seen = make("Adam"), []
    optimizer.register_state_dict_post_hook(
        lambda _, saved: {"inner": saved, "version": saved["param_groups"][0]["roundel"]["version"]}
    )
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["inner"])
    optimizer.register_load_state_dict_post_hook(seen.append)
    optimizer.load_state_dict(saved := optimizer.state_dict())
    assert (saved["version"], seen) == (1, [optimizer])


def test_a_momentum_can_be_turned_on_and_off_around_a_checkpoint():
    for first, then in (0, 0.9), (0.9, 0):
        source, target = make("RMSprop", momentum=first), make("RMSprop")
        run(source, [0])
        source.param_groups[0]["momentum"] = then
        copy_weights(source, target)
        target.load_state_dict(source.state_dict())
        assert_same(run(target, [1]), run(source, [1]))


def group(saved):
    return saved["param_groups"][0]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda s: group(s).update(roundel=1), "'roundel' is 1"),
        (lambda s: group(s)["roundel"].update(version=2), "version 2"),
        (lambda s: group(s)["roundel"].update(version=torch.ones(2)), "version tensor"),
        (lambda s: group(s)["roundel"].update(rule="lamb"), "rule 'lamb'"),
        (lambda s: group(s)["roundel"].update(seed=-1), "seed is -1"),
        (lambda s: group(s).update(lr=-1), "lr is -1"),
        (lambda s: group(s).update(lr=10**400), "lr is too large"),
        (lambda s: group(s).update(amsgrad=torch.ones(2)), "amsgrad holds 2 values"),
        (lambda s: group(s).update(maximize=torch.ones(0)), "maximize holds 0 values"),
        (lambda s: group(s).pop("params"), "lists of 'params'"),
        (lambda s: s["state"].update({0: [1]}), "a dict for each parameter"),
        (lambda s: group(s)["params"].pop(), r"groups of \[1\] parameters"),
        (lambda s: s.pop("state"), "no 'state'"),
        (lambda s: s["state"].update({7: {"step": 1}}), "state for 7"),
        (lambda s: s["state"][0].pop("exp_avg_scales"), "parameter 0: .* exp_avg_scales"),
        (lambda s: s["state"][0].update(exp_avg_codes=torch.ones(4355)), "of torch.uint8"),
        (lambda s: s["state"][0].update(exp_avg_scheme="e9"), "parameter 0: .*e9"),
        (lambda s: s["state"][1].pop("exp_avg"), "parameter 1: it has no exp_avg"),
        (lambda s: s["state"][1].pop("step"), "step is None"),
        (lambda s: s["state"][1].update(step=1.5), "step is 1.5"),
        (lambda s: s["state"][1].update(exp_inf=1), "'exp_inf'"),
        (lambda s: s["state"][1].update(exp_avg=torch.ones(3, 11)), r"shape \(3, 11\)"),
        (lambda s: s["state"][1]["exp_avg"].fill_(math.nan), "exp_avg must be finite"),
        (lambda s: s["state"][1]["exp_avg_sq"].neg_(), "not negative"),
    ],
)
def test_a_refused_state_dict_changes_nothing(spoil, message):
    source, target = make("Adam", lr=0.5, seed=9, state="e4m3"), make("Adam")
    run(source, range(2))
    run(target, [0])
    before, saved = copy.deepcopy(target.state_dict()), source.state_dict()
    spoil(saved)
    with pytest.raises(ValueError, match=message):
        target.load_state_dict(saved)
    assert_same(target.state_dict(), before)


# torch


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(
    ("theirs", "ours", "options"),
    [
        ("Adam", "Adam", {"betas": (0.5, 0.9), "weight_decay": 0.1, "fused": True}),
        ("AdamW", "AdamW", {"weight_decay": 0.3}),
        ("AdamW", "Adam", {"weight_decay": 0.3}),
        ("SGD", "SGD", {"momentum": 0.8, "dampening": 0.5}),
        ("SGD", "SGD", {}),
        ("RMSprop", "RMSprop", {"momentum": 0.7}),
        ("Adagrad", "Adagrad", {"lr_decay": 0.5, "initial_accumulator_value": 1}),
    ],
)
def test_a_run_of_torch_goes_on(theirs, ours, options, steps):
    source = getattr(torch.optim, theirs)(parameters(), lr=0.02, **options)
    target = make(ours, state="float32")
    run(source, range(steps))
    copy_weights(source, target)
    target.load_state_dict(through_a_file(source.state_dict()))
    assert_near(run(target, range(2, 4)), run(source, range(2, 4)))


def test_torch_goes_on_from_float32_state():
    source, target = make("AdamW", state="float32"), torch.optim.AdamW(parameters())
    run(source, range(2))
    copy_weights(source, target)
    target.load_state_dict(through_a_file(source.state_dict()))
    assert_near(run(target, range(2, 4)), run(source, range(2, 4)))


def test_state_of_torch_is_packed_on_loading_in_row_major_order():
    def last():
        (p,) = parameters([(16, 32, 3, 3)], torch.bfloat16)
        return nn.Parameter(p.detach().to(memory_format=torch.channels_last))

    source, target = torch.optim.Adam([last()]), optim.Adam([last()], state="bfloat16")
    (p,) = run(source, range(2))
    target.load_state_dict(source.state_dict())
    assert target.state_bytes() == 4 * p.numel()
    expected = {key: source.state[p][key].float() for key in ("exp_avg", "exp_avg_sq")}
    assert_same(target.decoded_state(weights(target)[0]), expected)


@pytest.mark.parametrize("state", ["fp8", "dynamic8", "int4", "uint8", "fp16"])
def test_loading_turns_no_positive_second_moment_into_zero(state):
    source, target = torch.optim.Adam(parameters()), make("Adam", state=state)
    second = source.state[run(source, [0])[0]]["exp_avg_sq"]
    second[0, :3] = torch.tensor([1.0, 1e-20, 1e-37])
    target.load_state_dict(source.state_dict())
    assert target.decoded_state(weights(target)[0])["exp_avg_sq"].min() > 0


@pytest.mark.parametrize(
    ("cls", "options", "error", "message"),
    [
        (torch.optim.Adam, {"amsgrad": True}, NotImplementedError, "amsgrad"),
        (torch.optim.RMSprop, {}, ValueError, "'square_avg'"),
    ],
)
def test_what_cannot_go_on_is_refused(cls, options, error, message):
    source = cls(parameters(), **options)
    run(source, [0])
    with pytest.raises(error, match=message):
        make("Adam").load_state_dict(source.state_dict())


# bitsandbytes


@pytest.fixture(scope="module")
def bnb():
    return pytest.importorskip("bitsandbytes", reason="the test extra is not installed")


BNB = {
    "Adam": {"betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0.3},
    "AdamW": {"weight_decay": 0.3},
    "SGD": {"momentum": 0.8, "weight_decay": 0.3},
    "Lion": {"betas": (0.5, 0.9), "weight_decay": 0.3},
    "RMSprop": {"alpha": 0.9, "eps": 0.01},
    "Adagrad": {"eps": 0.01},
    "AdEMAMix": {"betas": (0.5, 0.9, 0.99), "alpha": 2.0, "t_alpha": 8, "t_beta3": 6},
}


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("bits", [8, 32])
@pytest.mark.parametrize("name", BNB)
def test_a_run_of_bitsandbytes_goes_on(bnb, name, bits, flat):
    # AdEMAMix32bit cannot step on a CPU, but the plain class has the same state.
    suffix = "" if (name, bits) == ("AdEMAMix", 32) else f"{bits}bit"
    source = getattr(bnb.optim, name + suffix)(parameters(), lr=0.02, **BNB[name])
    target = make(name, state="float32")
    run(source, range(2))
    copy_weights(source, target)
    saved = through_a_file(source.state_dict())
    assert (saved["state"][0][NESTED]["state1"].dtype == torch.uint8) == (bits == 8)
    for state in saved["state"].values() if flat else ():
        state.update(state.pop(NESTED))
    target.load_state_dict(saved)
    # A weight moves by the new state before that is rounded, so 8 bits agree for one step.
    assert_near(run(target, [2]), run(source, [2]))


@pytest.mark.parametrize("name", ["LAMB", "LARS"])
def test_the_moments_of_rules_that_bitsandbytes_steps_otherwise(bnb, name):
    options = {"momentum": 0.8} if name == "LARS" else {}
    source, target = getattr(bnb.optim, name + "32bit")(parameters(), 0.02, **options), make(name)
    _, small = run(source, range(2))
    target.load_state_dict(source.state_dict())
    expected = [
        source.state[small][key] for key in ("state1", "state2") if key in source.state[small]
    ]
    assert_same(list(target.decoded_state(weights(target)[1]).values()), expected)


def test_settings_saved_by_bitsandbytes_before_its_first_step(bnb):
    target = make("SGD")
    target.load_state_dict(bnb.optim.SGD8bit(parameters(), lr=0.3, momentum=0.7).state_dict())
    assert (target.param_groups[0]["lr"], target.param_groups[0]["momentum"]) == (0.3, 0.7)


def test_the_blocks_of_2048_that_bitsandbytes_once_had(bnb):
    source, target = bnb.optim.Lion8bit(parameters()), make("Lion", state="float32")
    large, _ = run(source, [0])
    saved = source.state_dict()
    codes, described = bnb.functional.quantize_blockwise(large.grad, blocksize=2048)
    saved["state"][0][NESTED].update(state1=codes, absmax1=described.absmax)
    target.load_state_dict(saved)
    expected = bnb.functional.dequantize_blockwise(codes, described)
    assert_same(target.decoded_state(weights(target)[0]), {"exp_avg": expected})

    saved["state"][0][NESTED]["absmax1"] = torch.ones(5)
    with pytest.raises(ValueError, match="absmax1 has 5 values"):
        target.load_state_dict(saved)


@pytest.mark.parametrize(("theirs", "ours"), [("Adam8bit", "Lion"), ("Lion8bit", "Adam")])
def test_another_rule_of_bitsandbytes_is_refused(bnb, theirs, ours):
    source = getattr(bnb.optim, theirs)(parameters())
    run(source, [0])
    with pytest.raises(ValueError, match="state2"):
        make(ours).load_state_dict(source.state_dict())
