"""Optimizer steps equal the oracle bit for bit. Run as a script, this checks one backend."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

import roundel
from oracle.bits import assert_same
from oracle.codebooks import CODEBOOK_MODES
from oracle.elements import decode
from oracle.formats import DETERMINISTIC_MODES, Codebook
from oracle.precision import largest, narrow
from support import children
from support.sweeps import swept
from support.tensors import as_numpy
from support.update_cases import (
    DTYPES,
    FORMATS,
    PLAIN,
    VARIANTS,
    Twin,
    as_state,
    as_tensor,
    check_step,
    check_steps,
    engine_step,
    formats,
    spread,
)

SIZE = 811
SEED = 0x0123456789ABCDEF
NOISY = {"seed": SEED, "stochastic_weights": True}

# Rules share the code that stores states, so only Adam meets every format.
_PAIRS = [
    *itertools.product(["adam"], FORMATS),
    *itertools.product(PLAIN, ["fp8", "fp8_e6"]),
    *zip(itertools.cycle(reversed(PLAIN)), FORMATS),
]
rules_and_formats = pytest.mark.parametrize(("rule", "name"), list(dict.fromkeys(_PAIRS)))


@pytest.fixture
def _restore_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_option_of_every_rule(rng, variant):
    optimizer = VARIANTS[variant].but(seed=SEED)
    recipes = [formats("float32", "nearest"), formats("fp8")]
    check_steps(rng, optimizer, [Twin(optimizer, spread(rng, SIZE), pair) for pair in recipes])


@rules_and_formats
def test_rules_and_formats(rng, rule, name):
    optimizer = PLAIN[rule].but(seed=SEED)
    recipes = [formats(name, "nearest"), formats(name, "stochastic")]
    check_steps(rng, optimizer, [Twin(optimizer, spread(rng, SIZE), pair) for pair in recipes], 2)


@pytest.mark.parametrize("name", FORMATS)
def test_a_state_is_rounded_as_its_scheme_says(rng, name):
    optimizer = PLAIN["adam"].but(**NOISY)
    first, second = formats(name)
    modes = CODEBOOK_MODES if isinstance(first.element, Codebook) else DETERMINISTIC_MODES
    recipes = [FORMATS[name], *(formats(name, mode) for mode in modes)]
    recipes.append((first.but(random_bits=3), second.but(random_bits=32)))
    recipes.append((first.but(random_bits=17), second.but(rounding="up")))
    twins = [Twin(optimizer, spread(rng, SIZE, DTYPES[1]), pair) for pair in recipes]
    check_steps(rng, optimizer, twins, 1)


def test_each_state_has_a_format_of_its_own(rng):
    optimizer, twins = PLAIN["ademamix"].but(seed=SEED), []
    names = list(FORMATS)
    for first, second, slow in zip(names, np.roll(names, 1), np.roll(names, 3), strict=True):
        twins.append(Twin(optimizer, spread(rng, 2500), (formats(first)[0], formats(second)[1])))
        twins[-1].set_state("slow_momentum", formats(slow)[0], spread(rng, 2500))
    check_steps(rng, optimizer, twins, 2)


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("rule", PLAIN)
def test_every_dtype_of_weight_and_gradient(rng, rule, stochastic):
    optimizer = PLAIN[rule].but(seed=SEED, stochastic_weights=stochastic, weight_decay=0.07)
    recipes = formats("fp8", "nearest" if stochastic else "stochastic")
    twins = [Twin(optimizer, spread(rng, SIZE, dtype), recipes) for dtype in DTYPES]
    for dtype in DTYPES:
        check_steps(rng, optimizer, twins, 1, dtype)


@pytest.mark.parametrize("name", ["float32", "fp8", "4 bits", "zero points"])
def test_many_short_tensors_in_one_call(rng, name):
    optimizer = PLAIN["lamb" if name == "fp8" else "adam"].but(**NOISY)
    shapes = [(), 0, (3, 0), *range(1, 18), 31, 32, 33, 127, 129, 255, 256, 257, 2047, 2048, 2049]
    twins = [
        Twin(optimizer, spread(rng, shape, DTYPES[key % 3]), formats(name), step=1 + key, key=key)
        for key, shape in enumerate(shapes)
    ]
    check_steps(rng, optimizer, twins, 2)


@pytest.mark.usefixtures("_restore_threads")
@pytest.mark.parametrize(
    ("variant", "name", "threads"),
    [
        ("adam, decoupled", "fp8", 1),
        ("lamb, decay", "4 bits", 2),
        ("lars, nesterov", "zero points", 3),
        ("lion, held", "bfloat16", 5),
    ],
)
def test_long_tensors_on_several_threads(rng, variant, name, threads):
    torch.set_num_threads(threads)
    optimizer = VARIANTS[variant].but(**NOISY)
    twins = [
        Twin(optimizer, spread(rng, size, DTYPES[key % 3]), formats(name), key=key)
        for key, size in enumerate([16383, 5, 16384, 65536 + 2049])
    ]
    check_steps(rng, optimizer, twins, 2)


def _with_gaps(tensor):
    wider = tensor.new_zeros(*tensor.shape[:-1], 3 * tensor.shape[-1] + 1)
    return wider[..., 1::3].copy_(tensor)


LAYOUTS = {
    "dense": lambda tensor: tensor,
    "channels last": lambda tensor: tensor.contiguous(memory_format=torch.channels_last),
    "transposed": lambda tensor: tensor.mT.contiguous().mT,
    "with gaps": _with_gaps,
}


@pytest.mark.parametrize(("of_weight", "of_gradient"), list(itertools.product(LAYOUTS, repeat=2)))
def test_strides_change_no_bit(rng, of_weight, of_gradient):
    optimizer, shape = VARIANTS["lamb, decay"].but(**NOISY), (5, 19, 13, 15)
    twins = [
        Twin(optimizer, spread(rng, shape, dtype), formats("fp8"), lay_out=LAYOUTS[of_weight])
        for dtype in DTYPES[:2]
    ]
    gradient = LAYOUTS[of_gradient](as_tensor(spread(rng, shape)))
    check_step(optimizer, twins, [gradient, gradient])


def test_a_broadcast_gradient(rng):
    optimizer = PLAIN["lars"]
    twin = Twin(optimizer, spread(rng, (70, 99)), formats("fp8"))
    check_step(optimizer, [twin], [as_tensor(spread(rng, 99)).expand(70, 99)])


def test_steps_keys_and_offsets_choose_the_random_bits(rng):
    optimizer = PLAIN["adam"].but(seed=2**64 - 1, stochastic_weights=True)
    places = [(1, 2**32 - 1, 0), (1000, 7, 5), (2**32 + 5, 1, 2**40 + 77), (2**62, 0, 2**64 - 300)]
    twins = [
        Twin(optimizer, spread(rng, 2500, DTYPES[1]), formats("fp8"), step=t, key=key, offset=at)
        for t, key, at in places
    ]
    check_steps(rng, optimizer, twins, 2)


def test_shards_with_their_offsets_get_the_bits_of_the_whole(rng):
    optimizer = PLAIN["adam"].but(**NOISY)
    weight, gradient = spread(rng, 6144, DTYPES[1]), as_tensor(spread(rng, 6144))
    cuts = [slice(0, None), slice(0, 768), slice(768, None)]
    twins = [Twin(optimizer, weight[cut], formats("fp8"), offset=cut.start) for cut in cuts]
    for step in range(1, 4):
        parameters = [twin.parameter(gradient[cut]) for twin, cut in zip(twins, cuts, strict=True)]
        engine_step(optimizer, [parameter._replace(step=step) for parameter in parameters])
    whole, *shards = (as_numpy(twin.tensor) for twin in twins)
    assert_same(np.concatenate(shards), whole)


def _spoiled(rng, dtype):
    values = spread(rng, SIZE, np.float64)
    top = largest(dtype)
    extremes = [np.nan, np.inf, -np.inf, top, -top, top**0.6, 2.0**-70, 2.0**-149]
    values[rng.choice(256, len(extremes), replace=False)] = extremes
    values[512:768] *= 2.0 ** rng.choice([-68, -130])  # Subnormal states and scales.
    values[-1] = np.nan
    return narrow(values, dtype)


@rules_and_formats
def test_extreme_gradients(rng, rule, name):
    optimizer = PLAIN[rule].but(**NOISY)
    kinds = [(DTYPES[0], "nearest"), (DTYPES[0], "stochastic"), (DTYPES[1], "stochastic")]
    twins = [
        Twin(optimizer, spread(rng, SIZE, dtype), formats(name, mode)) for dtype, mode in kinds
    ]
    check_steps(rng, optimizer, twins, 1)
    for _ in range(2):
        gradients = [as_tensor(_spoiled(rng, twin.weight.dtype)) for twin in twins]
        assert check_step(optimizer, twins, gradients) >= 8


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
@pytest.mark.parametrize("name", ["fp8", "fp8_e6", "bfloat16", "dynamic8"])
@pytest.mark.parametrize("variant", ["adam, decoupled", "lion, plain"])
def test_the_usual_states_at_every_magnitude(rng, variant, name, rounding):
    optimizer = VARIANTS[variant].but(seed=SEED)
    exponents = np.repeat(np.arange(-152, 128, 8), 256)
    twin = Twin(optimizer, spread(rng, exponents.size), formats(name, rounding))
    for shift in (0, -20, -300, -1):
        gradient = narrow(
            spread(rng, exponents.size, float) * 2.0 ** (exponents + shift), DTYPES[0]
        )
        gradient[rng.choice(gradient.size, 3)] = np.nan, np.inf, -np.inf
        check_step(optimizer, [twin], [as_tensor(gradient)])


def _scramble(rng, twin, name):
    """Any codes in the first groups, NaN among them, and scales that no step would store."""
    parts = twin.parts[name]
    parts.elements[:300] = decode(parts.recipe.element, rng.integers(256, size=300))
    odd = np.float32([3, 0, 2.0**-140, 2.0**120, np.inf, np.nan, -1])
    scales = rng.permutation(odd)[: parts.scales.size // 2]
    parts.scales[-scales.size :] = parts.inner_scales[-scales.size :] = scales
    twin.parts[name] = replace(parts)  # Its codes are cached.
    twin.states[name] = as_state(twin.parts[name])


@pytest.mark.parametrize("group", swept([64, 128, 256, 512, 1024, 2048], keep=[64, 256, 2048]))
@pytest.mark.parametrize("name", ["fp8", "fp8_e6"])
def test_adam_on_whole_groups_of_fp8(rng, name, group):
    """These take a kernel of their own, which must hand back what it cannot do."""
    for variant, dtype in zip(["plain", "decay", "maximize"], rng.permutation(3), strict=True):
        optimizer = VARIANTS[f"adam, {variant}"].but(seed=SEED, stochastic_weights=group % 3 == 1)
        twins = []
        for rounding, least in [
            ("stochastic", 2.0**-100),
            ("nearest", 2.0**-100),
            ("stochastic", 0.0),
        ]:
            pair = [r.but(group=f"flat{group}", scale_min=least) for r in formats(name, rounding)]
            twins.append(Twin(optimizer, spread(rng, 6144, DTYPES[dtype]), pair))
        check_steps(rng, optimizer, twins, 2)
        for twin in twins:
            _scramble(rng, twin, rng.choice(optimizer.states))
        check_steps(rng, optimizer, twins, 1)


@pytest.mark.parametrize("variant", VARIANTS)
def test_extreme_weights(rng, variant):
    optimizer = VARIANTS[variant].but(seed=SEED, stochastic_weights=len(variant) % 2 == 0)
    twins = [Twin(optimizer, _spoiled(rng, dtype), formats("bfloat16")) for dtype in DTYPES]
    gradients = [as_tensor(_spoiled(rng, dtype)) for dtype in DTYPES]
    assert check_step(optimizer, twins, gradients) >= 12


@pytest.mark.parametrize("variant", ["lamb, decay", "lars, decay", "adam, held"])
def test_norms_of_zero(rng, variant):
    optimizer, zeros, values = VARIANTS[variant], np.zeros(SIZE, np.float32), spread(rng, SIZE)
    twins = [Twin(optimizer, weight, formats("fp8")) for weight in (zeros, zeros, values)]
    check_step(optimizer, twins, map(as_tensor, (zeros, values, zeros)))


def check_backend():
    rng = np.random.default_rng(0)
    for name, rule in zip(FORMATS, itertools.cycle(PLAIN)):
        test_extreme_gradients(rng, rule, name)
    test_every_dtype_of_weight_and_gradient(rng, "ademamix", stochastic=True)
    for name, group in ("fp8", 64), ("fp8", 256), ("fp8_e6", 256), ("fp8_e6", 2048):
        test_adam_on_whole_groups_of_fp8(rng, name, group)
    for name, rounding in itertools.product(
        ["fp8", "fp8_e6", "bfloat16", "dynamic8"], ["nearest", "stochastic"]
    ):
        test_the_usual_states_at_every_magnitude(rng, "adam, decoupled", name, rounding)


@pytest.mark.parametrize("backend", roundel.backends()[:-1])
def test_the_other_backends(backend):
    children.call(check_backend, after=children.TORCH, ROUNDEL_BACKEND=backend)
