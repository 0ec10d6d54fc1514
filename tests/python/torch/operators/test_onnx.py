"""Models through torch's two ONNX exporters, and then through onnxruntime."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import roundel
import roundel.torch
from oracle import samples
from oracle.bits import assert_same
from oracle.precision import DTYPES
from roundel.torch import Quantizer
from support.children import TORCH, python
from support.onnx_runs import deterministic, run, sessions
from support.sweeps import swept
from support.torch_features import TORCHSCRIPT

pytestmark = [
    # The exporters warn of their own deprecations.
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]
both_exporters = pytest.mark.parametrize("dynamo", [True, False], ids=["default", "torchscript"])


class Calls(nn.Module):
    """Rounds each input to its own scheme."""

    def __init__(self, *schemes):
        super().__init__()
        self.schemes = schemes

    def forward(self, *inputs):
        return tuple(map(roundel.round, inputs, self.schemes))


def as_tensor(x):
    return torch.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name))


@pytest.fixture
def export(tmp_path):
    def export(model, inputs=(), *, dynamo=True, dynamic=False, **options):
        """With `dynamic`, every axis of every input is."""
        path = tmp_path / "model.onnx"
        if dynamic and dynamo:
            axes = tuple([torch.export.Dim.DYNAMIC] * x.ndim for x in inputs)
            options["dynamic_shapes"] = {"inputs": axes}
        elif dynamic:
            options["input_names"] = names = [f"x{index}" for index in range(len(inputs))]
            options["dynamic_axes"] = {
                name: {axis: f"{name}_{axis}" for axis in range(x.ndim)}
                for name, x in zip(names, inputs, strict=True)
            }
        if isinstance(model, nn.Module):
            model.eval()
        torch.onnx.export(model, tuple(map(as_tensor, inputs)), path, dynamo=dynamo, **options)
        exported = onnx.load(path)
        onnx.checker.check_model(exported, full_check=True)
        assert {node.domain for node in exported.graph.node} <= {""}
        assert not exported.functions
        return exported.SerializeToString()

    return export


def check_calls(exported, schemes, *batches):
    for session in sessions(exported):
        for inputs in batches:
            for scheme, x, y in zip(schemes, inputs, run(session, *inputs), strict=True):
                assert_same(y, roundel.round(x, scheme), f"{scheme} on {x.dtype}", x)


def check_model(exported, model, *inputs):
    for session in sessions(exported):
        for x in inputs:
            with torch.no_grad():
                assert_same(run(session, x)[0], model(as_tensor(x)).numpy())


def hostile(rng, shape, dtype):
    """With every special value in the first row."""
    x = samples.hostile(rng, shape, dtype, "row")
    x.flat[:14] = samples.specials(dtype)
    return x


@both_exporters
def test_named_schemes_with_dynamic_shapes(rng, export, dynamo):
    schemes = ["mxfp4", "nvfp4", "q4_0", "e4m3", "e8m0", "uint8:group=axis0", "bfp:wl=6,group=2x3"]
    schemes += ["fixed:wl=8,fl=4,overflow=wrap", "int8:group=flat7"]

    def batch(*shape):
        return [hostile(rng, shape, DTYPES[index % 4]) for index in range(len(schemes))]

    exported = export(Calls(*schemes), batch(4, 64), dynamo=dynamo, dynamic=True)
    check_calls(exported, schemes, batch(4, 64), batch(1, 33), batch(9, 70), batch(0, 64))


@pytest.mark.parametrize(
    "dynamo", swept([True, False], keep=[False]), ids=["default", "torchscript"]
)
def test_random_schemes(rng, export, dynamo):
    schemes, inputs = [], []
    for index in range(4 if dynamo else 12):  # The default exporter is ten times as slow.
        shape = samples.random_shape(rng)
        recipe = deterministic(samples.random_computed_scale, rng, shape, 1 + index // 2 % 2)
        if index % 4 == 1:
            recipe = deterministic(samples.random_fixed_scale, rng)
        schemes.append(str(recipe))
        inputs.append(samples.hostile(rng, shape, samples.pick(rng, *DTYPES), recipe.group))
    check_calls(export(Calls(*schemes), inputs, dynamo=dynamo), schemes, inputs)


@both_exporters
def test_constants_that_tempt_an_optimiser(rng, export, dynamo):
    schemes = ["fp32:scale=1.000001", "fp32:scale=0.999999,quotient=reciprocal"]
    schemes += ["fixed:wl=32,fl=31,group=row", "fixed:wl=8,fl=200", "int8:scale=1", "bf16"]
    inputs = [hostile(rng, (30, 14), DTYPES[index % 2]) for index in range(len(schemes))]
    schemes += ["fp16", "int4:group=8"]
    inputs += [np.array(1 + 2.0**-11 + 2.0**-40), np.array(-0.3, np.float32)]
    check_calls(export(Calls(*schemes), inputs, dynamo=dynamo), schemes, inputs)


class Weights(Calls):
    """Rounds constants, which the exporters and the runtime do ahead of time, each in its way."""

    def __init__(self, weight, *schemes):
        super().__init__(*schemes)
        self.weight = nn.Parameter(as_tensor(weight))

    def forward(self, x):
        return x.neg(), *super().forward(*[self.weight] * len(self.schemes))


@both_exporters
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # As errors, they would stop the folding.
def test_folded_weights(rng, export, dynamo):
    schemes = ["q4_0", "nvfp4", "e5m2:rounding=odd"]
    weight, x = hostile(rng, (12, 20), np.float32), np.ones(1, np.float32)
    for session in sessions(export(Weights(weight, *schemes), [x], dynamo=dynamo)):
        for scheme, y in zip(schemes, run(session, x)[1:], strict=True):
            assert_same(y, roundel.round(weight, scheme), scheme, weight)


@both_exporters
def test_only_the_forward_scheme_of_a_quantizer_matters(rng, export, dynamo):
    model = nn.Sequential(
        Quantizer("e5m2", "e5m2:rounding=stochastic", zero_clipped_gradient=True),
        Quantizer(None, "int8:rounding=stochastic"),
        Quantizer("e3m2", backward_hooks=[torch.neg]),
    )
    x = hostile(rng, (8, 32), np.float32)
    exported = export(model, [x], dynamo=dynamo)
    assert b"Random" not in exported
    check_model(exported, model, x)


@both_exporters
def test_a_lowered_model(rng, export, dynamo):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, bias=False), nn.ReLU(), nn.Flatten(), nn.Linear(36, 5, bias=False)
    )
    # Sums of such narrow products are exact in float32, so their order cannot matter.
    roundel.torch.lower(
        model,
        types=[nn.Conv2d, nn.Linear],
        weights="mxfp4",
        inputs="fixed:wl=6,fl=3",
        outputs="e4m3",
        errors="e5m2:rounding=stochastic",
    )
    batches = [rng.standard_normal((size, 2, 5, 5), np.float32) for size in (3, 1, 7)]
    if dynamo:
        options = {"dynamic_shapes": [{0: "batch"}]}
    else:
        options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    check_model(export(model, batches[:1], dynamo=dynamo, **options), model, *batches)


@pytest.mark.parametrize("opset", [14, 17, 18])
def test_older_opsets(rng, export, opset):
    x = hostile(rng, (3, 40), np.float32)
    exported = export(Calls("q4_0"), [x], dynamo=False, opset_version=opset)
    check_calls(exported, ["q4_0"], [x])


class Mixed(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.quantizer = Quantizer("e5m2", "e4m3", **options)

    def forward(self, x):
        return roundel.round(self.quantizer(x), "mxfp6")


@both_exporters
@pytest.mark.filterwarnings("ignore:no signature found")
def test_a_program_that_holds_the_operators(rng, export, dynamo):
    if not (dynamo or TORCHSCRIPT):
        pytest.skip("this torch has no TorchScript")
    x = hostile(rng, (4, 40), np.float32)
    trace = torch.export.export if dynamo else torch.jit.trace
    program = trace(Mixed(), (as_tensor(x),))
    check_model(export(program, [x], dynamo=dynamo), Mixed(), x)
    program = trace(Mixed(zero_clipped_gradient=True), (as_tensor(x),))
    with pytest.raises(Exception, match=r"Quantizer\('e5m2', .* clip mask: give .* the module"):
        export(program, [x], dynamo=dynamo)


@both_exporters
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Quantizer("e4m3:rounding=stochastic"), "e4m3:rounding=stochastic .*=nearest"),
        (lambda: Quantizer("int4:scale=mse"), "int4:scale=mse to ONNX, because .* search"),
        (
            lambda: roundel.torch.RoundedLinear(4, 2, accumulator="fp16"),
            r"rounded_matmul with fp16 to ONNX, because .* partial sums: .*nn\.Linear",
        ),
        (
            lambda: roundel.torch.RoundedConv2d(1, 2, 3, accumulator="fp16", product="bf16"),
            "rounded_convolution with fp16 and bf16 to ONNX",
        ),
    ],
    ids=["stochastic", "mse", "linear", "convolution"],
)
def test_refusals(export, tmp_path, dynamo, make, message):
    with pytest.raises(Exception, match=f"cannot export {message}"):
        export(make(), [np.ones((1, 1, 4, 4), np.float32)], dynamo=dynamo)
    assert not list(tmp_path.iterdir())


def test_an_old_opset_is_refused(export):
    with pytest.raises(ValueError, match=r"e4m3 .* opset 13 is too old: pass opset_version=14"):
        export(Calls("e4m3"), [np.ones(3, np.float32)], dynamo=False, opset_version=13)


def test_the_first_use_of_a_tensor_may_be_in_an_export(tmp_path):
    script = """if True:
        import sys, torch, roundel

        class Model(torch.nn.Module):
            def forward(self, x):
                return roundel.round(x, "e4m3")

        torch.onnx.export(Model().eval(), (torch.ones(3),), sys.argv[1])
    """
    python("-c", script, tmp_path / "model.onnx", after=TORCH)
    exported = onnx.load(tmp_path / "model.onnx").SerializeToString()
    check_calls(exported, ["e4m3"], [np.float32([0.3, -0.0, 500])])
