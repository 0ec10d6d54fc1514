"""The QPyTorch layer against the real package, which compiles C++ when it is first imported.

Zeros are compared by value: the two differ in which of them are negative.
"""

import copy
import importlib
import inspect
import os
import shutil
import sys
import sysconfig
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from support.children import ROOT, TORCH, python

HERE = Path(__file__).resolve().parent
MODULES = ["", ".number", ".quant", ".quant.quant_function", ".quant.quant_module", ".optim"]
MODULES += [".optim.optim_low", ".auto_low", ".auto_low.auto_low"]
ENVIRONMENT = {
    # One release of torch would wait for ever on the lock file that another leaves.
    "TORCH_EXTENSIONS_DIR": str(ROOT / "build" / "test-extensions" / torch.__version__),
    "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],  # For ninja.
    "CUDA_VISIBLE_DEVICES": "",  # Or it would need a CUDA compiler too.
}


def load(package):
    modules = {suffix: importlib.import_module(package + suffix) for suffix in MODULES}
    names = {name: getattr(each, name) for each in modules.values() for name in each.__all__}
    return SimpleNamespace(modules=modules, **names)


ours = load("roundel.compat.qtorch")


@pytest.fixture(scope="module")
def real():
    if shutil.which(os.environ.get("CXX", "c++")) is None:
        refuse = pytest.fail if os.environ.get("ROUNDEL_REQUIRE_CXX") else pytest.skip
        refuse("QPyTorch needs a C++ compiler, and there is none")
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in ("TORCH_EXTENSIONS_DIR", "PATH"):
            patch.setenv(name, ENVIRONMENT[name])
        patch.setattr(torch.cuda, "is_available", lambda: False)
        package = load("qtorch")
    assert package.FixedPoint is not ours.FixedPoint
    yield package
    for name in list(sys.modules):
        if name.partition(".")[0] in ("qtorch", "quant_cpu"):
            del sys.modules[name]


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("suffix", MODULES)
def test_names_and_signatures(real, suffix):
    original, layer = real.modules[suffix], ours.modules[suffix]
    assert sorted(layer.__all__) == sorted(original.__all__)
    for name in [*original.__all__, *["Number"] * (suffix == "")]:
        expected = parameters(getattr(original, name))
        if name == "fixed_point_quantize":  # A FixedPoint can stand for wl and fl.
            expected[2] = (*expected[2][:2], None)
        assert parameters(getattr(layer, name)) == expected


def test_texts_and_attributes(real):
    def describe(q):
        numbers = [q.FixedPoint(8, 4), q.FloatingPoint(5, 2), q.BlockFloatingPoint(8, 1)]
        found = [(str(n), repr(n), vars(n), isinstance(n, q.Number)) for n in numbers]
        module = q.Quantizer(*numbers[:2])
        found.append((repr(module), list(module.children()), module.state_dict()))
        for kind in (torch.optim.SGD, torch.optim.Adam):
            inner = kind([nn.Parameter(torch.ones(()))], lr=0.5)
            outer = q.OptimLP(inner, torch.floor, 2.0, torch.ceil, torch.round, torch.trunc)
            assert outer.optim is inner
            assert outer.param_groups is inner.param_groups
            names = ["weight_quant", "grad_scaling", "grad_quant", "momentum_quant", "acc_quant"]
            found += [getattr(outer, name) for name in [*names, "momentum_keys", "defaults"]]
            found += [str(outer), repr(outer), [acc.item() for acc in outer.weight_acc.values()]]
        families = q.modules[".auto_low.auto_low"].LAYERS_TYPES
        return found, {family: set(classes) for family, classes in families.items()}

    assert describe(ours) == describe(real)


def assert_equal_away_from_ties(real, name, x, steps, margin, *arguments):
    """The original rounds twice, which makes ties of values within `margin` steps of one."""
    clear = ((x.double() / steps) % 1 - 0.5).abs() > margin
    assert clear.double().mean() > 0.4
    results = [getattr(q, name)(x, *arguments, rounding="nearest") for q in (ours, real)]
    assert results[0].stride() == results[1].stride()
    assert torch.equal(results[0][clear], results[1][clear]), arguments


def spread(rng, low, high, shape=(3000,)):
    values = rng.choice([-1, 1], shape) * 2 ** rng.uniform(low, high, shape)
    return torch.tensor(values, dtype=torch.float32)


@pytest.mark.parametrize("exp", range(1, 9))
def test_floats(real, exp, rng):
    least = 2 - 2 ** (exp - 1)
    for man in range(22):
        x = spread(rng, max(least - man - 3, -149), min(6 - least, 127.999))
        steps = 2 ** (x.double().abs().log2().floor().clamp(min=least) - man)
        assert_equal_away_from_ties(real, "float_quantize", x, steps, 2.0 ** (man - 24), exp, man)


@pytest.mark.parametrize("wl", [1, 2, 4, 8, 16, 20, 32, 33, 64])
@pytest.mark.parametrize("options", [(True, False), (True, True), (False, False)])
def test_fixed_point(real, wl, options, rng):
    for fl in (-3, 0, 1, wl - 1, wl + 5):
        # Between 2^23 and 2^24 steps, the original moves whole numbers.
        x = torch.cat([spread(rng, -4, min(wl + 2, 22)), spread(rng, 25, 70, (500,))]) * 2.0**-fl
        assert_equal_away_from_ties(
            real, "fixed_point_quantize", x, 2.0**-fl, 2**-9, wl, fl, *options
        )


@pytest.mark.parametrize("wl", [2, 3, 4, 8, 12, 16, 20])
@pytest.mark.parametrize("dim", [-1, 0, 1, 2, -2, -3])
def test_blocks(real, wl, dim, rng):
    x = spread(rng, -2, 2, (7, 11, 13))
    for shape in [(7, 1, 1), (11, 1), (13,)]:
        x *= spread(rng, -3, 3, shape)
    x = x.permute(2, 0, 1)
    others = [axis for axis in range(3) if dim == -1 or axis != dim % 3]
    steps = 2 ** (x.double().abs().amax(others, keepdim=True).log2().floor() + 2 - wl)
    assert_equal_away_from_ties(real, "block_quantize", x, steps, 2.0 ** (wl - 24), wl, dim)


def test_the_mask_and_the_hooks(real, rng):
    values, errors = spread(rng, -3, 3), spread(rng, -3, 3)
    results = []
    for q in (ours, real):
        numbers = q.FixedPoint(4, 2), q.FixedPoint(6, 3, symmetric=True)
        hooks = [lambda g: g + 0.3, lambda g: g / 3]
        x = values.clone().requires_grad_()
        (y := q.quantizer(*numbers, "nearest", "nearest", True, hooks)(x)).backward(errors)
        results.append([y.tolist(), x.grad.tolist()])
    assert results[0] == results[1]


def test_a_changed_number_takes_effect_in_quantizers_and_their_copies(real):
    for q in (ours, real):
        number, lowered = q.FixedPoint(8, 1), nn.ReLU()
        q.lower(lowered, ["activation"], number, None, "nearest")
        module = q.Quantizer(number, None, "nearest")
        users = [module, copy.deepcopy(module), q.quantizer(number, None, "nearest"), lowered]
        assert [each(torch.tensor([0.3])).item() for each in users] == [0.5] * 4
        number.fl = 2
        assert [each(torch.tensor([0.3])).item() for each in users] == [0.25] * 4


def test_sequential_lower_builds_the_same_tree(real):
    shared = nn.Linear(2, 2)
    inside = nn.ModuleDict({"list": nn.ModuleList([shared, nn.GELU()]), "last": nn.ReLU()})
    for model in (shared, nn.Sequential(inside, nn.Dropout(), shared)):
        before = repr(model)
        results = [q.sequential_lower(model, ["linear", "activation"]) for q in (ours, real)]
        assert repr(results[0]) == repr(results[1])
        assert list(results[0].state_dict()) == list(results[1].state_dict())
        assert repr(model) == before


def with_quantizers(q, model, *arguments):
    return nn.Sequential(*(part for layer in model for part in (layer, q.Quantizer(*arguments))))


def with_lower(q, model, *arguments):
    q.lower(model, ["linear", "activation"], *arguments)
    return model


def with_lower_twice(q, model, forward, backward, *roundings):
    return with_lower(
        q, with_lower(q, model, forward, None, *roundings), None, backward, *roundings
    )


def with_sequential_lower(q, model, *arguments):
    return q.sequential_lower(model, ["linear", "activation"], *arguments)


def train(q, prepare, kind, number):
    """The constants are irregular, so that no rounding meets a tie."""
    torch.manual_seed(1)
    model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 2))
    model[0].bias.requires_grad_(False)
    model = prepare(q, model, q.FixedPoint(10, 6), number, "nearest", "nearest")
    narrow, wide = (q.quantizer(n, None, "nearest") for n in (number, q.FixedPoint(14, 12)))
    options = {"momentum": 0.9173} if kind is torch.optim.SGD else {"amsgrad": True}
    inner = kind(model.parameters(), lr=0.0317, weight_decay=0.0113, **options)
    optimizer = q.OptimLP(inner, wide, 1 / 97.3, narrow, narrow, wide)
    history = []
    for step in range(4):
        optimizer.zero_grad()
        (97.3 * nn.functional.mse_loss(model(torch.randn(7, 5)), torch.randn(7, 2))).backward()
        optimizer.step()
        state = [value for values in inner.state.values() for value in values.values()]
        history.append([t.tolist() for t in [*model.parameters(), *optimizer.weight_acc.values()]])
        history.append([value.tolist() for value in state])
        if step == 2:  # Only for the last step: products of coarse weights are often ties.
            optimizer.weight_quant = q.quantizer(q.FixedPoint(8, 6), None, "nearest")
    return history


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize(
    "prepare", [with_quantizers, with_lower, with_lower_twice, with_sequential_lower]
)
@pytest.mark.parametrize(
    ("family", "arguments"),
    [("FixedPoint", (14, 10)), ("FloatingPoint", (5, 3)), ("BlockFloatingPoint", (6, 0))],
)
def test_training_takes_the_same_steps(real, prepare, kind, family, arguments):
    runs = [train(q, prepare, kind, getattr(q, family)(*arguments)) for q in (ours, real)]
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][-2]


@pytest.mark.usefixtures("real")
def test_an_unchanged_script_prints_the_same():
    script = HERE / "qtorch_script.py"
    original = python(script, after=TORCH, **ENVIRONMENT).stdout.split()
    # With no compiler or ninja to be found, the original could not have served this run.
    layer = python("-m", "roundel.compat", script, PATH="").stdout.split()
    assert layer == original
    assert float(layer[-2]) < float(layer[0]) / 2
