"""What the tests of update rules share: settings, and parameters that the oracle follows."""

from dataclasses import asdict

import numpy as np
import torch

import roundel
from oracle import updates
from oracle.bits import assert_same
from oracle.codebooks import CODEBOOKS
from oracle.formats import NAMED, PRESETS, Float, Integer, Recipe
from oracle.precision import BFLOAT16, narrow
from oracle.updates import Optimizer
from roundel.torch.optim import _engine
from support.tensors import as_numpy

DTYPES = (np.dtype(np.float32), BFLOAT16, np.dtype(np.float16))

_MOMENTS = {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}
PLAIN = {
    "sgd": Optimizer("sgd", 0.03, beta1=0.9),
    "adam": Optimizer("adam", 0.003, **_MOMENTS),
    "lion": Optimizer("lion", 0.003, beta1=0.9, beta2=0.99),
    "rmsprop": Optimizer("rmsprop", 0.003, beta2=0.99, epsilon=1e-8),
    "adagrad": Optimizer("adagrad", 0.03, epsilon=1e-10),
    "ademamix": Optimizer("ademamix", 0.003, **_MOMENTS, beta3=0.9999, alpha=5.0),
    "lamb": Optimizer("lamb", 0.03, **_MOMENTS),
    "lars": Optimizer("lars", 0.3, beta1=0.9, epsilon=1e-8, trust_coefficient=0.02),
}
_OWN_OPTIONS = {
    "sgd": {
        "no momentum": {"beta1": 0.0},
        "dampened": {"dampening": 0.3},
        "nesterov": {"nesterov": True},
    },
    "adam": {"no averages": {"beta1": 0.0, "beta2": 0.0}},
    "rmsprop": {"momentum": {"beta1": 0.8}},
    "adagrad": {"slowing": {"learning_rate_decay": 0.3}},
    "ademamix": {"warming": {"alpha_warmup": 2.5, "beta3_warmup": 3.0}},
}
_OWN_OPTIONS["lars"] = _OWN_OPTIONS["sgd"]


def _variants():
    for rule, plain in PLAIN.items():
        options = {"plain": {}, "decay": {"weight_decay": 0.07}} | _OWN_OPTIONS.get(rule, {})
        options["maximize"] = {"maximize": True, "weight_decay": 0.07}
        if rule not in ("lamb", "lars"):
            options["decoupled"] = {"weight_decay": 0.07, "decoupled_decay": True}
            options["held"] = {"max_update_ratio": 0.01, "weight_decay": 0.07}
            options["not held"] = {"max_update_ratio": 1e6}
        for name, changes in options.items():
            yield f"{rule}, {name}", plain.but(**changes)


VARIANTS = dict(_variants())

_BLOCKS = {"scale": "absmax", "group": "flat256", "scale_min": 2.0**-100}
_POWERS = {"scale": "pow2_ceil", "group": "flat256", "quotient": "reciprocal"}
_ZERO_POINT = Recipe(Integer(8, signed=False), scale="minmax", group="2048")
_FIXED = Recipe(Integer(12), scale=2.0**-9, zero_point=-100)
# The recipes of the momenta and of the second moment.
FORMATS = {
    "float32": (NAMED["fp32"], NAMED["fp32"]),
    "bfloat16": (NAMED["bf16"], NAMED["bf16"]),
    "fp8": (NAMED["e4m3"].but(**_BLOCKS), Recipe(Float(5, 3, 15, "fnu"), **_BLOCKS)),
    "fp8_e6": (
        Recipe(Float(6, 1, 31, "fn"), **_POWERS, scale_min=2.0**-90),
        Recipe(Float(7, 1, 63, "fnu"), **_POWERS, scale_min=2.0**-60),
    ),
    "dynamic8": (CODEBOOKS["dynamic8"], CODEBOOKS["udynamic8"]),
    "small tables": (CODEBOOKS["bnb_fp4"], CODEBOOKS["nf4"]),
    "4 bits": (
        Recipe(Integer(4, symmetric=True), scale="absmax", group="128"),
        Recipe(Integer(4, signed=False), scale="absmax", group="flat8"),
    ),
    "zero points": (_ZERO_POINT, Recipe(Integer(5), scale="minmax", group="64")),
    "microscaled": (PRESETS["mxfp4"], PRESETS["mxfp6"]),
    "gguf": (PRESETS["q4_0"], PRESETS["q8_0"]),
    "fixed scales": (_FIXED, _FIXED),
    "unscaled": (NAMED["fp16"], NAMED["e5m2"]),
    "wide": (Recipe(Integer(32), scale="absmax", group="16"), Recipe(Float(8, 10, 200))),
}


def formats(name, rounding="stochastic"):
    return [recipe.but(rounding=rounding) for recipe in FORMATS[name]]


def as_tensor(array):
    integers = torch.from_numpy(array.view(f"i{array.itemsize}").copy())
    return integers.view(getattr(torch, array.dtype.name))


def spread(rng, shape, dtype=np.float32):
    """Values of many magnitudes, with zeros of both signs and a stretch of nothing else."""
    values = rng.standard_normal(shape) * 2.0 ** rng.integers(-14, 2, shape)
    values = np.asarray(values * (rng.random(shape) > 0.05))
    values.reshape(-1)[256:512] = 0
    return narrow(values, np.dtype(dtype))


def as_state(parts):
    buffers = {name: torch.from_numpy(data.copy()) for name, data in parts.buffers().items()}
    return _engine.State(roundel.Scheme(str(parts.recipe)), **buffers)


def engine_step(optimizer, parameters):
    return _engine.step(_engine.Settings(**asdict(optimizer)), parameters)


class Twin:
    """A parameter held twice: as tensors for the library, and as arrays for the oracle."""

    def __init__(self, optimizer, weight, recipes, *, step=1, key=0, offset=0, lay_out=None):
        self.step, self.key, self.offset = step, key, offset
        self.weight, self.tensor = weight, as_tensor(weight)
        if lay_out:
            self.tensor = lay_out(self.tensor)
        self.parts, self.states = {}, {}
        for name in optimizer.states:
            self.set_state(name, recipes[name == "second_moment"], np.zeros(weight.size, "f4"))

    def set_state(self, name, recipe, values):
        self.parts[name] = updates.store(recipe, values)
        self.states[name] = as_state(self.parts[name])

    def parameter(self, gradient):
        return _engine.Parameter(
            self.tensor, gradient, self.step, self.key, offset=self.offset, **self.states
        )

    def follow(self, optimizer, gradient):
        """Takes the step that the library has taken, and compares. Returns the skipped count."""
        label = f"step {self.step} of {optimizer} on {self.weight.dtype}{list(self.weight.shape)}"
        gradient = as_numpy(gradient)
        self.weight, self.parts, skipped = updates.step(
            optimizer, self.weight, gradient, self.parts, self.step, self.key, self.offset
        )
        self.step += 1
        assert_same(as_numpy(self.tensor), self.weight, f"weights after {label}", gradient)
        for name, parts in self.parts.items():
            for buffer, data in reversed(parts.buffers().items()):
                stored = getattr(self.states[name], buffer).numpy()
                assert_same(stored, data, f"{buffer} of the {name} in {parts.recipe} after {label}")
        return skipped


def check_step(optimizer, twins, gradients):
    """One call for all the twins. Returns the number of values skipped."""
    pairs = list(zip(twins, gradients, strict=True))
    skipped = engine_step(optimizer, [twin.parameter(gradient) for twin, gradient in pairs])
    assert skipped == sum(twin.follow(optimizer, gradient) for twin, gradient in pairs)
    return skipped


def check_steps(rng, optimizer, twins, count=3, dtype=None):
    """Steps on random gradients, by default of each weight's dtype."""
    for _ in range(count):
        gradients = [spread(rng, twin.weight.shape, dtype or twin.weight.dtype) for twin in twins]
        check_step(optimizer, twins, map(as_tensor, gradients))
