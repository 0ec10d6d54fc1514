"""Where torch's optimizer trains a model, Roundel's does, with no option set."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from roundel.compat.bitsandbytes import optim as bnb
from roundel.torch import optim
from support.optimizer_runs import (
    CLASSES,
    assert_near,
    make,
    parameters,
    run,
    set_gradients,
    weights,
)
from support.tensors import same

OURS = {name: partial(getattr(optim, name), **options) for name, options in CLASSES.items()}
DROP_INS = {
    f"{name}8bit": partial(
        getattr(bnb, f"{name}8bit"), **({"momentum": 0.9} if "S" in name else {})
    )
    for name in CLASSES
} | {"RMSprop8bit": bnb.RMSprop8bit}
ALL = OURS | DROP_INS
OF_TORCH = ["Adam", "AdamW", "SGD", "RMSprop", "Adagrad"]


def moved(cls, gradient, steps, dtype=torch.float32, start=0.0, **options):
    torch.manual_seed(0)
    weight = torch.full(gradient.shape, start, dtype=dtype)
    optimizer = cls([weight], **options)
    weight.grad = gradient.to(dtype)
    for _ in range(steps):
        optimizer.step()
    return start - weight.float()


@pytest.mark.parametrize("name", ["Adam", "RMSprop", "Adagrad", "AdEMAMix", "SGD", "Lion", "LARS"])
def test_no_gradient_is_starved_by_its_neighbours(name):
    decades = 16 if name not in ("SGD", "Lion", "LARS") else 8
    gradient = torch.logspace(-6, decades - 6, 8) * (1 + torch.rand(512, 8))
    ours, exact = (
        moved(OURS[name], gradient, 100, lr=1e-3, weight_decay=0, **state).mean(0)
        for state in ({}, {"state": "float32"})
    )
    # A noisy second moment lengthens the mean step by a twentieth. A starved one is off tenfold.
    torch.testing.assert_close(ours, exact, rtol=0.1, atol=0)


@pytest.mark.parametrize("name", ["Adam", "RMSprop", "Adagrad", "AdEMAMix", "SGD", "Lion"])
def test_a_huge_neighbour_changes_no_bit(name):
    gradient = torch.ones(64, 64) + torch.rand(64, 64)
    alone = moved(OURS[name], gradient, 20, lr=1e-3)
    gradient[:, 0] = 1e6
    assert same(moved(OURS[name], gradient, 20, lr=1e-3)[:, 1:], alone[:, 1:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ALL)
def test_16_bit_weights_learn_at_fine_tuning_rates(name, dtype):
    options = {"lr": 2e-2 if name == "LARS" else 2e-5, "start": 0.75}
    narrow, wide = (
        moved(ALL[name], torch.ones(2**15), 30, d, **options).mean() for d in (dtype, torch.float32)
    )
    # Rounding to nearest would move none. The noise of the mean is under 3%.
    assert abs(narrow / wide - 1) < 0.1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", OF_TORCH)
def test_gradients_that_are_not_finite_show_as_in_torch(name, dtype):
    ours, theirs = parameters(dtype=dtype), parameters()
    for tensors, cls in (ours, getattr(optim, name)), (theirs, getattr(torch.optim, name)):
        set_gradients(tensors, 0)
        for p in tensors:
            p.grad.view(-1)[:3] = torch.tensor([math.nan, math.inf, -math.inf])
        cls(tensors, **CLASSES[name]).step()
    for one, other in zip(ours, theirs, strict=True):
        assert torch.equal(one.isnan(), other.isnan())
        assert torch.equal(one.isinf(), other.isinf())


@pytest.mark.parametrize("name", ALL)
def test_a_nan_gradient_shows_unless_the_scaler_skips_the_step(name):
    weight = nn.Parameter(torch.ones(4096))
    optimizer, scaler = ALL[name]([weight], lr=0.1), torch.amp.GradScaler("cpu", init_scale=4.0)
    factors = torch.ones(4096).index_fill(0, torch.tensor(5), math.nan)
    scaler.scale(weight @ factors).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (weight == 1).all()
    assert (scaler.get_scale(), optimizer.skipped) == (2, 0)
    optimizer.step()
    assert torch.equal(weight.isnan(), factors.isnan())


@pytest.mark.parametrize("name", ALL)
def test_weights_that_are_loaded_in_mid_run_survive(name):
    model = nn.Linear(64, 64, bias=False, dtype=torch.bfloat16)
    optimizer = ALL[name](model.parameters(), lr=1e-4)
    run(optimizer, [0])
    model.load_state_dict({"weight": torch.full((64, 64), 5.0)})
    assert (run(optimizer, [1])[0] - 5).abs().max() <= 2**-5
    model.weight.data = torch.full_like(model.weight, -7)
    assert (run(optimizer, [2])[0] + 7).abs().max() <= 2**-5


SCHEDULES = {
    "below zero by rounding": partial(lr_scheduler.LinearLR, end_factor=0.0, total_iters=5),
    "past its end": partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 1 - step / 5),
    "step": partial(lr_scheduler.StepLR, step_size=2),
    "polynomial": partial(lr_scheduler.PolynomialLR, total_iters=5),
    "cosine": partial(lr_scheduler.CosineAnnealingLR, T_max=3),
    "restarts": partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=3),
    "cyclic": partial(lr_scheduler.CyclicLR, base_lr=0, max_lr=0.01, step_size_up=2),
    "one cycle": partial(lr_scheduler.OneCycleLR, max_lr=0.01, total_steps=9),
    "averaging": partial(torch.optim.swa_utils.SWALR, swa_lr=0.005, anneal_epochs=3),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("ours", [partial(optim.AdamW, state="float32"), bnb.AdamW])
def test_a_schedule_steps_as_in_torch(ours, schedule):
    optimizers = [cls(parameters(), lr=0.01) for cls in (ours, torch.optim.AdamW)]
    assert_near(*(run(each, range(8), SCHEDULES[schedule](each)) for each in optimizers))
    resumed = ours(parameters())
    resumed.load_state_dict(optimizers[0].state_dict())
    assert resumed.param_groups[0]["lr"] == optimizers[1].param_groups[0]["lr"]


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (optim.SGD, torch.optim.SGD),
        (optim.Adagrad, torch.optim.Adagrad),
        (bnb.Adagrad, torch.optim.Adagrad),
    ],
)
def test_a_sparse_embedding_trains_as_in_torch(ours, theirs):
    def train(cls):
        torch.manual_seed(0)
        table = nn.Embedding(10, 4, sparse=True)
        optimizer = cls(table.parameters(), lr=0.1)
        for rows in [1, 2, 2], [2, 7]:
            optimizer.zero_grad()
            table(torch.tensor(rows)).square().sum().backward()
            optimizer.step()
        return table.weight

    assert_near(train(ours), train(theirs))


def test_decoded_state_follows_edits_of_the_groups():
    optimizer = make("Adam")
    first, second = run(optimizer, [0])
    assert optimizer.decoded_state(second)["exp_avg"].shape == second.shape
    del optimizer.param_groups[0]["params"][0]
    assert optimizer.decoded_state(weights(optimizer)[0])["exp_avg"].shape == second.shape
    with pytest.raises(ValueError, match="not one of this optimizer's"):
        optimizer.decoded_state(first)
