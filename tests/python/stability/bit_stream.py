"""Results of stochastic rounding, by hash."""

import hashlib
import itertools
import json
import multiprocessing
import os
from functools import partial

import numpy as np

import roundel
from oracle import products, schemes, updates
from oracle.codebooks import CODEBOOKS
from oracle.formats import NAMED, PRESETS, Integer, Recipe
from oracle.precision import DTYPES
from roundel.torch import rounded_matmul
from support.tensors import as_numpy
from support.update_cases import PLAIN, Twin, as_tensor, engine_step, formats

from .inputs import values
from .records import HERE, Record

_SEED = 0x0123456789ABCDEF
_KEYS = {
    "seed 0": {"seed": 0},
    "a seed of 64 bits": {"seed": _SEED},
    "stream 1": {"seed": 1, "stream": 1},
    "a stream of 64 bits": {"seed": 1, "stream": 2**64 - 3},
    "offset 77": {"seed": 1, "offset": 77},
    "across offset 2^32": {"seed": 1, "offset": 2**32 - 70},
    "across offset 2^35": {"seed": 1, "offset": 2**35 - 70},
    "across offset 2^64": {"seed": 1, "offset": 2**64 - 70},
}
_RECIPES = {
    **{name: NAMED[name] for name in ("e4m3", "e5m2", "e2m1", "bf16", "fp16")},
    **{name: PRESETS[name] for name in ("mxfp4", "nvfp4", "q8_0")},
    **{name: CODEBOOKS[name] for name in ("nf4", "dynamic8")},
    "fixed point": Recipe(Integer(8, fl=4)),
    "int8 by row": Recipe(Integer(8, symmetric=True), scale="absmax", group="row"),
    "uint4 with zero points": Recipe(Integer(4, signed=False), scale="minmax", group="32"),
}


def _noisy(recipe, bits=16):
    return recipe.but(rounding="stochastic", random_bits=bits)


def _rounding(recipe, dtypes, key, by_oracle):
    for dtype in dtypes:
        x = values((3, 224), 1, dtype)
        if by_oracle:
            parts = schemes.quantize(recipe, x, **key)
            yield from (parts.values(x.dtype), parts.buffers()["codes"], parts.values(x.dtype))
        else:
            packed = roundel.quantize(x, str(recipe), **key)
            yield from (roundel.round(x, str(recipe), **key), packed.data, packed.dequantize())


def _steps(rule, state, dtype, offset, by_oracle):
    optimizer = PLAIN[rule].but(seed=_SEED, stochastic_weights=True)
    twin = Twin(optimizer, values((2304,), 2, dtype), formats(state), key=3, offset=offset)
    for twin.step in (1, 2):
        gradient = values((2304,), 2 + twin.step, dtype)
        if by_oracle:
            twin.weight, twin.parts, _ = updates.step(
                optimizer, twin.weight, gradient, twin.parts, twin.step, twin.key, offset
            )
            yield from (twin.weight, *(parts.buffers()["codes"] for parts in twin.parts.values()))
        else:
            engine_step(optimizer, [twin.parameter(as_tensor(gradient))])
            yield from (as_numpy(twin.tensor), *(s.codes.numpy() for s in twin.states.values()))


def _product(accumulation, by_oracle):
    a, b = values((5, 24), 5), values((24, 19), 6)
    if by_oracle:
        yield products.matmul(a, b, accumulation, seed=_SEED)
    else:
        yield rounded_matmul(*map(as_tensor, (a, b)), **accumulation.arguments, seed=_SEED).numpy()


def _cases():
    far = {"seed": _SEED, "stream": 2**32 + 5, "offset": 2**32 - 70}
    for name, recipe in _RECIPES.items():
        yield f"round {name}", partial(_rounding, _noisy(recipe), DTYPES, far)
    for name, bits in itertools.product(("e4m3", "fixed point", "nf4"), (1, 8, 15, 17, 24, 32)):
        case = partial(_rounding, _noisy(_RECIPES[name], bits), DTYPES, far)
        yield f"round {name}, {bits} random bits", case
    for (name, key), bits in itertools.product(_KEYS.items(), (16, 32)):
        case = partial(_rounding, _noisy(NAMED["e4m3"], bits), [np.float32], key)
        yield f"round e4m3, {bits} random bits, {name}", case

    for rule in PLAIN:
        yield f"step {rule}, fp8 state", partial(_steps, rule, "fp8", np.float32, 0)
    for state in ("bfloat16", "dynamic8", "4 bits", "zero points"):
        yield f"step adam, {state} state", partial(_steps, "adam", state, np.float32, 0)
    for dtype, offset in itertools.product(("bfloat16", "float16"), (0, 2**32 - 2048)):
        case = partial(_steps, "adam", "fp8", dtype, offset)
        yield f"step adam, {dtype} weights, offset {offset}", case

    half, coarse, fixed = NAMED["fp16"], NAMED["e5m2"], Recipe(Integer(16, fl=8))
    for name, parts in {
        "sums in fp16": (_noisy(half),),
        "sums in fixed point, 32 random bits": (_noisy(fixed, 32),),
        "products in e5m2": (half, _noisy(coarse)),
        "sums, products and chunks": (_noisy(half), _noisy(coarse, 8), 7, _noisy(NAMED["bf16"])),
    }.items():
        yield f"multiply with {name}", partial(_product, products.Accumulation(*parts))


def digests(by_oracle):
    return {
        name: hashlib.sha256(b"".join(a.tobytes() for a in case(by_oracle))).hexdigest()[:32]
        for name, case in _cases()
    }


def _on_backend(name):
    os.environ["ROUNDEL_BACKEND"] = name
    found = digests(by_oracle=False)
    return roundel._core.backend(), found


# It is the oracle that writes the record, so a fault of the library cannot get into it.
RECORD = Record(HERE / "bit_stream.txt", partial(digests, by_oracle=True))


def print_every_backend():
    """For a new process, which chooses its backend on first use. Its forks share one import."""
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps(dict(pool.map(_on_backend, roundel.backends(), chunksize=1))))
