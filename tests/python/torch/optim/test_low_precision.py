"""LowPrecision, against steps written out by hand with torch's own float8 casts."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn, optim

from roundel.torch import Quantizer, _grad_scaler_patch, lower
from roundel.torch.optim import LowPrecision
from support import children

STOCHASTIC = "e5m2:rounding=stochastic"
NOISY = {
    "weights": "uint4:rounding=stochastic",
    "gradients": STOCHASTIC,
    "state": "bf16:rounding=stochastic",
    "master": "fp16:rounding=stochastic",
}


def cast(x, dtype=torch.float8_e5m2):
    return x.detach().to(dtype).to(x.dtype)


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3)).to(dtype)


def loss_of(model):
    x = torch.linspace(-2, 2, 48).reshape(8, 6).sin().to(model[0].weight.dtype)
    return (model(x) - x[:, :3]).square().mean()


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
    return list(model.parameters())


def descend(values, gradient, **rules):
    """One parameter and plain SGD at a rate of 1, ready to step."""
    parameter = nn.Parameter(torch.as_tensor(values))
    parameter.grad = torch.as_tensor(gradient, dtype=parameter.dtype)
    return parameter, LowPrecision(optim.SGD([parameter], lr=1.0), **rules)


@pytest.mark.parametrize("rule", ["e5m2", cast])
@pytest.mark.parametrize("master", [None, "bf16"])
def test_a_step_is_the_stated_formula(rule, master):
    torch.manual_seed(0)
    parameter = nn.Parameter(torch.randn(300))
    kept = parameter.detach().clone() if master else cast(parameter)
    inner = optim.SGD([parameter], lr=0.25, momentum=0.5)
    optimizer = LowPrecision(
        inner, weights=rule, gradients=rule, state=rule, master=master, loss_scale=1000
    )
    assert_same(parameter, cast(kept))
    momentum = torch.zeros(300)
    for _ in range(4):
        parameter.grad = torch.randn(300) * 1000
        momentum = 0.5 * momentum + cast(parameter.grad) / 1000
        kept = cast(kept - 0.25 * momentum, torch.bfloat16 if master else torch.float8_e5m2)
        momentum = cast(momentum)
        optimizer.step()
        assert_same(parameter, cast(kept))
        assert_same(optimizer.state[parameter]["momentum_buffer"], momentum)


OPTIMIZERS = [optim.Adam, optim.AdamW, optim.NAdam, optim.RMSprop, optim.Adagrad, optim.Adamax]
OPTIMIZERS += [optim.ASGD, optim.Adafactor, functools.partial(optim.Adam, fused=True)]


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_any_optimizer_is_unchanged_by_exact_rules(kind):
    model, twin = network(), network()
    exact = dict.fromkeys(NOISY, "fp32")
    assert_same(
        train(model, LowPrecision(kind(model.parameters()), **exact), 3),
        train(twin, kind(twin.parameters()), 3),
    )


def test_state_is_rounded_by_key_and_counters_never():
    model = network()
    everything = LowPrecision(optim.NAdam(model.parameters()), state="e5m2")
    state = everything.state[train(model, everything, 9)[0]]
    assert_same(state["exp_avg_sq"], cast(state["exp_avg_sq"]))
    assert state["step"] == 9 != cast(state["step"])
    assert state["mu_product"] != cast(state["mu_product"])

    chosen = LowPrecision(optim.Adam(model.parameters()), state={"exp_avg": "e5m2"})
    state = chosen.state[train(model, chosen, 2)[0]]
    assert_same(state["exp_avg"], cast(state["exp_avg"]))
    assert not torch.equal(state["exp_avg_sq"], cast(state["exp_avg_sq"]))


def test_a_state_key_that_does_not_exist_is_named():
    model = network()
    optimizer = LowPrecision(optim.Adam(model.parameters()), state={"momentum": "e5m2"})
    with pytest.warns(UserWarning, match="'momentum'.* exp_avg"):
        train(model, optimizer, 1)


@pytest.mark.parametrize("scheme", ["e5m2", "e4m3", STOCHASTIC, "int8", "mxfp8", "bfp:wl=8"])
def test_a_second_moment_is_never_lost(scheme):
    parameter = nn.Parameter(torch.zeros(3))
    optimizer = LowPrecision(optim.Adam([parameter], lr=1e-3), state=scheme)
    for gradient in (0.05, 0.0):
        parameter.grad = torch.tensor([gradient, 1.0, 0.0])
        optimizer.step()
    assert -3e-3 < parameter[0] < 0
    assert parameter[2] == optimizer.state[parameter]["exp_avg_sq"][2] == 0


def test_small_updates_survive_stochastic_rounding():
    parameter, optimizer = descend(
        torch.ones(10_000), torch.full((10_000,), 0.001), weights="bf16:rounding=stochastic", seed=1
    )
    for _ in range(100):
        optimizer.step()
    # Each weight has a standard deviation under 0.02, so the mean has one under 0.0002.
    assert abs(parameter.mean() - 0.9) < 0.001


def test_bits_differ_by_seed_step_parameter_and_role():
    draws = []
    for seed in (0, 1):
        parameters = [nn.Parameter(torch.zeros(256)) for _ in range(2)]
        inner = optim.SGD(parameters, lr=0.0)
        optimizer = LowPrecision(inner, weights=STOCHASTIC, gradients=STOCHASTIC, seed=seed)
        for _ in range(2):
            for parameter in parameters:
                parameter.grad = parameter.data.fill_(1.125).clone()
            optimizer.step()
            draws += [tuple(x.tolist()) for p in parameters for x in (p, p.grad)]
    assert len(set(draws)) == 16


def test_the_seed_is_drawn_once_from_torch():
    def run(seed):
        model = network()
        torch.manual_seed(seed)
        optimizer = LowPrecision(optim.Adam(model.parameters(), 0.1), **NOISY)
        generator = torch.get_rng_state()
        weights = train(model, optimizer, 2)[0]
        assert_same(torch.get_rng_state(), generator)
        return weights

    assert_same(run(1), run(1))
    assert not torch.equal(run(1), run(2))


def test_frozen_parameters_and_missing_gradients_are_untouched():
    frozen = nn.Parameter(torch.tensor([0.3]), requires_grad=False)
    idle, busy = nn.Parameter(torch.randn(9)), nn.Parameter(torch.ones(2))
    optimizer = LowPrecision(optim.AdamW([frozen, idle, busy]), **NOISY)
    before, busy.grad = idle.detach().clone(), torch.ones(2)
    optimizer.step()
    assert_same((frozen, idle), (torch.tensor([0.3]), before))
    assert list(optimizer.state) == [busy]


def test_groups_are_shared_and_can_override():
    first, second, third = (nn.Parameter(torch.tensor([0.3])) for _ in range(3))
    inner = optim.SGD([{"params": first}, {"params": second, "low_precision": {"weights": None}}])
    optimizer = LowPrecision(inner, weights="e5m2")
    with pytest.raises(ValueError, match="'weight' is not one of"):
        optimizer.add_param_group({"params": third, "low_precision": {"weight": None}})
    optimizer.add_param_group({"params": third, "low_precision": {"weights": torch.floor}})
    assert_same(torch.cat([first, second, third]), torch.tensor([0.3125, 0.3, 0.0]))
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.param_groups is inner.param_groups
    second.grad = torch.zeros(1)
    optimizer.step()
    assert_same(second, torch.tensor([0.3]))


@pytest.mark.parametrize("on_wrapper", [True, False])
def test_a_scheduler_works_without_warning(on_wrapper):
    parameter, optimizer = descend([0.0], [1.0], master="fp32")
    scheduler = optim.lr_scheduler.StepLR(optimizer if on_wrapper else optimizer.optimizer, 1, 0.5)
    optimizer.load_state_dict(optimizer.state_dict())
    for _ in range(3):
        optimizer.step()
        scheduler.step()
    assert parameter.item() == -1.75


@pytest.mark.parametrize("kind", [optim.Adam, optim.LBFGS])
@pytest.mark.parametrize("master", [None, "fp32"])
def test_closures(kind, master):
    def run(wrap, scale):
        model, calls = network(), []
        extra = {"line_search_fn": "strong_wolfe", "max_iter": 4} if kind is optim.LBFGS else {}
        optimizer = wrap(kind(model.parameters(), **extra))

        def closure():
            optimizer.zero_grad()
            calls.append(loss_of(model))
            (loss := calls[-1] * scale).backward()
            return loss

        return [optimizer.step(closure) for _ in range(2)], calls, list(model.parameters())

    wrap = functools.partial(LowPrecision, master=master, loss_scale=8)
    assert_same(run(wrap, 8), run(lambda inner: inner, 1))


def test_every_evaluation_of_lbfgs_sees_rounded_weights():
    model, rounded = network(), []
    optimizer = LowPrecision(optim.LBFGS(model.parameters()), weights="bf16", master="fp32")

    def closure():
        optimizer.zero_grad()
        rounded.append(torch.equal(model[0].weight, cast(model[0].weight, torch.bfloat16)))
        (loss := loss_of(model)).backward()
        return loss

    assert optimizer.step(closure) > 10 * loss_of(model)
    assert len(rounded) > 2
    assert all(rounded)


def scaled_step(scaler, optimizer, parameter, gradient, clip=None):
    optimizer.zero_grad()
    scaler.scale((parameter * torch.tensor(gradient)).sum()).backward()
    if clip is not None:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_value_([parameter], clip)
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("clip", [None, 0.25])
def test_grad_scaler_protects_small_gradients(clip):
    parameter, optimizer = descend([0.0, 0.0], [0.0, 0.0], gradients="e5m2")
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**14)
    scaled_step(scaler, optimizer, parameter, [1.3 * 2**-24, 1.0], clip)
    assert parameter.tolist() == [-1.25 * 2**-24, -(clip or 1.0)]
    assert scaler.get_scale() == 2.0**14


@pytest.mark.parametrize("clip", [None, float("inf")])
@pytest.mark.parametrize(
    ("rule", "gradient"), [(None, float("inf")), ("e5m2", 64.0), ("e4m3", 0.5), (cast, 64.0)]
)
def test_an_overflow_skips_the_step_and_lowers_the_scale(rule, gradient, clip):
    parameter = nn.Parameter(torch.randn(2))
    optimizer = LowPrecision(optim.Adam([parameter]), **NOISY | {"gradients": rule})
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    scaled_step(scaler, optimizer, parameter, [0.1, 0.1], clip)

    def snapshot():
        saved = optimizer.state_dict()
        return copy.deepcopy([parameter, saved["state"], saved["low_precision"]])

    before = snapshot()
    scaled_step(scaler, optimizer, parameter, [gradient, 0.1], clip)
    assert_same(snapshot(), before)
    assert scaler.get_scale() == 512.0


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
@pytest.mark.parametrize("compiled", [False, True])
def test_grad_scaler_sees_errors_saturate(compiled):
    layer = lower(nn.Linear(2, 1), errors="e4m3")
    model = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    optimizer, start = optim.SGD(layer.parameters(), lr=1.0), layer.bias.item()
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for scale, moved in ((512, 0), (256, 0), (256, 1)):  # The largest e4m3 is 448.
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(2)).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert (scaler.get_scale(), round(start - layer.bias.item(), 5)) == (scale, moved)

    def fail(_):
        raise MemoryError

    (y := model(torch.ones(2))).register_hook(fail)
    with pytest.raises(MemoryError):
        scaler.scale(y.sum()).backward()
    optimizer.zero_grad()
    (1024 * model(torch.ones(2)).sum()).backward()
    assert layer.bias.grad == 448


def test_a_loaded_quantizer_shows_overflow_to_scalers_with_their_own_scale():
    program = """
import pickle, sys, torch
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
quantizer, x = pickle.loads(bytes.fromhex(sys.argv[1])), torch.ones(1, requires_grad=True)
class Later(torch.amp.GradScaler):
    def scale(self, loss):
        self._lazy_init_scale_growth_tracker(loss.device)
        return loss * self._scale
for kind in (ShardedGradScaler, Later):
    print(torch.autograd.grad(kind("cpu").scale(quantizer(x).sum()), x)[0].item())
"""
    saved = pickle.dumps(Quantizer(backward="e4m3"))
    assert children.python("-c", program, saved.hex(), after=children.TORCH).stdout.split() == [
        "inf",
        "inf",
    ]


@pytest.mark.parametrize("scheme", ["e4m3", "e2m1", "int8", "mxfp4", "nf4", "fixed:wl=8,fl=4"])
def test_a_nan_gradient_shows(scheme):
    parameter, optimizer = descend([0.5, 1.0], [torch.nan, 0.5], **dict.fromkeys(NOISY, scheme))
    optimizer.step()
    assert parameter[0].isnan()


def test_a_changed_gradscaler_is_refused(monkeypatch):
    monkeypatch.setattr(torch.amp.GradScaler, "step", lambda self, optimizers: None)
    with pytest.raises(RuntimeError, match=r"has changed GradScaler\.step.*upgrade Roundel"):
        _grad_scaler_patch.install.__wrapped__()


def test_clipping_under_a_computed_scale_is_no_overflow():
    parameter, optimizer = descend([0.0], [0.0], gradients="mxfp4")
    scaled_step(torch.amp.GradScaler("cpu"), optimizer, parameter, [7.5])
    assert parameter.item() == -6.0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sixteen_bit_parameters_have_float32_masters(dtype):
    parameter, optimizer = descend(
        torch.ones(1, dtype=dtype), [2.0**-13 * 1024], master="fp32", loss_scale=1024
    )
    for _ in range(64):
        optimizer.step()
    assert parameter.dtype == parameter.grad.dtype == dtype
    assert parameter.item() == 1 - 2**-7


def test_state_that_exists_already_is_widened_with_its_parameter():
    model = network(torch.bfloat16)
    optimizer = LowPrecision(optim.Adagrad(model.parameters()), master="fp32")
    assert optimizer.state[train(model, optimizer, 1)[0]]["sum"].dtype == torch.float32


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_a_compiled_step_has_the_same_bits():
    model, optimizer = noisy_run(torch.float32, 1, "fp32")
    twin = copy.deepcopy((model, optimizer))
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    assert_same(train(model, optimizer, 2), train(*twin, 2))


def test_a_complex_parameter_is_refused():
    with pytest.raises(TypeError, match="parameter 0 is complex"):
        descend([1j], [1j], gradients="e5m2")


def test_weights_loaded_before_the_first_step_reach_the_masters():
    parameter, optimizer = descend([0.3], [0.0], weights="e5m2", master="fp32")
    parameter.data.fill_(2.0)
    optimizer.step()
    assert parameter.item() == 2.0


@pytest.mark.parametrize("rule", ["e5m2", STOCHASTIC, cast, None])
@pytest.mark.parametrize("when", ["running", "before saving", "after loading"])
def test_an_edited_weight_survives_and_the_others_keep_their_masters(rule, when):
    parameter, optimizer = descend([1.0, 1.0], [2.0**-6] * 2, weights=rule, master="fp32")
    optimizer.step()
    if when == "after loading":
        optimizer.load_state_dict(optimizer.state_dict())
    parameter.data[0] = 3.0
    if when == "before saving":
        optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    masters = optimizer.state_dict()["low_precision"]["masters"]
    assert masters[0].tolist() == [3 - 2**-6, 1 - 2**-5]
    assert parameter[0] >= 2.5


@pytest.mark.parametrize("kind", [functools.partial(optim.SGD, momentum=0.5), optim.SparseAdam])
def test_sparse_gradients_are_summed_and_then_rounded(kind):
    table = nn.Embedding(4, 1, sparse=True)
    optimizer = LowPrecision(
        kind(table.parameters()), gradients="e5m2", state="e5m2", master="fp32", loss_scale=2
    )
    for _ in range(2):
        optimizer.zero_grad()
        table(torch.tensor([1, 1, 2])).backward(torch.tensor([[0.56], [0.61], [0.3]]))
        optimizer.step()
    assert table.weight.grad.to_dense().flatten().tolist() == [0, 1.25 / 2, 0.3125 / 2, 0]
    for value in optimizer.state[table.weight].values():
        if isinstance(value, torch.Tensor):
            assert_same(value.to_dense(), cast(value.to_dense()))


def test_channels_last_has_the_same_bits_and_keeps_its_layout():
    results = []
    for layout in (torch.contiguous_format, torch.channels_last):
        torch.manual_seed(0)
        parameter = nn.Parameter(torch.randn(4, 3, 2, 2).contiguous(memory_format=layout))
        optimizer = LowPrecision(optim.SGD([parameter], 0.5, 0.5), **NOISY)
        parameter.grad = torch.randn(4, 3, 2, 2).contiguous(memory_format=layout)
        optimizer.step()
        assert parameter.is_contiguous(memory_format=layout)
        results.append(parameter)
    assert_same(*results)


def noisy_run(dtype, seed, master, weights=None):
    model = network(dtype)
    if weights is not None:
        model.load_state_dict(weights)
    inner = optim.Adam(model.parameters(), 0.05, eps=1e-4)
    return model, LowPrecision(inner, **NOISY | {"master": master}, seed=seed)


RESUMED = [
    (dtype, master, model_first)
    for dtype in (torch.float32, torch.bfloat16)
    for master in (None, NOISY["master"])
    for model_first in (False, True)
]


def resume(path):
    results = []
    for case, saved in zip(RESUMED, torch.load(path, weights_only=True), strict=True):
        dtype, master, model_first = case
        model, optimizer = noisy_run(dtype, 99, master, saved[0] if model_first else None)
        optimizer.load_state_dict(saved[1])
        if not model_first:
            model.load_state_dict(saved[0])
        results.append(train(model, optimizer, 3))
    torch.save(results, path)


def test_a_run_resumed_in_a_new_process_has_the_bits_of_an_unbroken_one(tmp_path):
    saved, expected = [], []
    for dtype, master, _ in RESUMED:
        model, optimizer = noisy_run(dtype, 2**64 - 1, master)
        train(model, optimizer, 3)
        saved.append(copy.deepcopy((model.state_dict(), optimizer.state_dict())))
        expected.append(train(model, optimizer, 3))
    torch.save(saved, path := tmp_path / "run.pt")
    children.call(resume, path, after=children.TORCH)
    assert_same(torch.load(path), expected)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_copy_carries_on_alone(duplicate, steps):
    model, optimizer = noisy_run(torch.float32, 1, "fp32")
    optim.lr_scheduler.StepLR(optimizer, 1)
    train(model, optimizer, steps)
    twin = duplicate((model, optimizer))
    assert_same(train(*twin, 2), train(model, optimizer, 2))


def test_masters_of_parameters_with_no_state_survive_in_the_state_and_the_groups():
    """Those two are all that torch.distributed.checkpoint keeps."""

    def start():
        model = network()
        groups = [{"params": model[0].parameters(), "momentum": 0.5}]
        groups += [{"params": model[2].parameters()}]
        return model, LowPrecision(optim.SGD(groups, lr=0.1), weights="e4m3", master="fp32")

    (model, optimizer), (twin, resumed) = start(), start()
    train(model, optimizer, 3)
    saved = copy.deepcopy(optimizer.state_dict())
    resumed.load_state_dict({key: saved[key] for key in ("state", "param_groups")})
    twin.load_state_dict(model.state_dict())
    assert_same(resumed.state_dict()["low_precision"], saved["low_precision"])
    assert_same(train(twin, resumed, 3), train(model, optimizer, 3))


def test_a_plain_checkpoint_loads():
    model, twin = network(), network()
    plain = optim.Adam(twin.parameters())
    optimizer = LowPrecision(optim.Adam(model.parameters()), master="fp32")
    train(twin, plain, 2)
    model.load_state_dict(twin.state_dict())
    optimizer.load_state_dict(copy.deepcopy(plain.state_dict()))
    assert_same(train(model, optimizer, 2), train(twin, plain, 2))


def test_a_state_dict_that_does_not_fit_is_refused():
    saved = descend([0.0], [0.0], master="fp32")[1].state_dict()
    with pytest.raises(ValueError, match="keeps none"):
        descend([0.0], [0.0])[1].load_state_dict(saved)
    with pytest.raises(ValueError, match=r"shape \(1,\), but must have \(2,\)"):
        descend([0.0, 0.0], [0.0, 0.0], master="fp32")[1].load_state_dict(saved)
    saved["low_precision"]["version"] += 1
    with pytest.raises(ValueError, match="version 2"):
        descend([0.0], [0.0], master="fp32")[1].load_state_dict(saved)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weights": "e9m9"}, ValueError, "e9m9"),
        ({"master": True}, TypeError, "master must be a scheme"),
        ({"state": {"exp_avg": 8}}, TypeError, "state\\['exp_avg'\\]"),
        ({"loss_scale": 0}, ValueError, "loss_scale is 0"),
        ({"seed": -1}, ValueError, "seed is -1"),
        ({"weights": torch.sum}, ValueError, r"returned \(\), but must"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        descend([0.0], [0.0], **arguments)
