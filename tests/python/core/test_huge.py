"""Tensors of more than 2^31 and 2^32 values. `make huge` runs these, on Linux.

A tensor is one block many times over, and then a short tail that holds its extremes. The block's
size divides no power of two, so an index that wrapped would land on another value. The oracle is
asked about the tail and the windows: the blocks at the start, at 2^31, at 2^32 and at the end.
To save memory, the other blocks of an unpacked tensor are all mappings of the same pages.
"""

import ctypes
import math
import mmap
import os
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import roundel
from oracle import updates
from oracle.bits import assert_same
from oracle.codebooks import CODEBOOKS
from oracle.formats import NAMED, PRESETS, Integer, Recipe
from oracle.schemes import quantize
from roundel._compare import compare, mean
from roundel._int8.graph import Observer
from roundel._storage import buffer_shapes
from roundel.torch.optim import _engine
from support.update_cases import PLAIN, engine_step, formats

pytestmark = pytest.mark.huge

BLOCK = 3 * 37 * 2048
MAP_FIXED = 0x10
SEED = 0x0123456789ABCDEF
INT3, INT4 = Recipe(Integer(3), scale="absmax"), Recipe(Integer(4), scale="absmax")


@dataclass
class Pattern:
    """`block`, `repeats` times along axis 0, and then `tail`."""

    block: np.ndarray
    repeats: int
    tail: np.ndarray

    @classmethod
    def past(cls, power, rng, row=()):
        """Has a whole block after the one that holds index 2^power."""
        block = rng.uniform(-1, 1, BLOCK).reshape(-1, *row)
        tail = rng.uniform(-1, 1, (5 if row else 1003, *row))
        tail[-2], tail[-1] = -1.75, 1.5
        return cls(block.astype("f2"), 2**power // BLOCK + 2, tail.astype("f2"))

    @property
    def shape(self):
        return (self.repeats * len(self.block) + len(self.tail), *self.block.shape[1:])

    @property
    def short(self):
        return np.concatenate([self.block, self.tail])

    @property
    def windows(self):
        return {0, 2**31 // BLOCK, min(2**32 // BLOCK, self.repeats - 1), self.repeats - 1}

    def split(self, x):
        cut = len(x) - len(self.tail)
        return x[:cut].reshape(self.repeats, *self.block.shape), x[cut:]

    def zeros(self, padding=0, backward=False):
        """Rows lie `padding` values apart. A block must fill whole pages."""
        row = [size + padding for size in self.block.shape[1:]]
        size = len(self.block) * math.prod(row) * self.block.itemsize
        memory = mmap.mmap(-1, (self.repeats + 1) * size, mmap.MAP_PRIVATE)
        x = np.frombuffer(memory, self.block.dtype).reshape(-1, *row)
        others = set(range(self.repeats)) - self.windows
        slots = [self.repeats - number if backward else number for number in others]
        share_pages([x.ctypes.data + slot * size for slot in slots], size)
        x = (x[::-1] if backward else x)[: self.shape[0]]
        return x[:, :-padding] if padding else x

    def tensor(self, **layout):
        x = self.zeros(**layout)
        blocks, tail = self.split(x)
        blocks[[1, *self.windows]], tail[...] = self.block, self.tail  # 1 fills all the others.
        return x


def share_pages(addresses, size):
    remap = ctypes.CDLL(None).mmap
    remap.restype = ctypes.c_size_t
    remap.argtypes = [ctypes.c_size_t] * 2 + [ctypes.c_int] * 3 + [ctypes.c_long]
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | mmap.MAP_POPULATE
    with open(os.memfd_create("block"), "wb") as file:
        file.truncate(size)
        for address in addresses:
            assert remap(address, size, access, flags | MAP_FIXED, file.fileno(), 0) == address


def assert_blocks(blocks, wanted, label):
    bits = f"u{wanted.itemsize}"
    for number, block in enumerate(blocks):
        if not np.array_equal(block.view(bits), wanted.view(bits)):
            assert_same(block, wanted, f"{label}, block {number}")


class Expected:
    """What the oracle makes of a pattern."""

    def __init__(self, recipe, pattern):
        self.pattern = pattern
        self.stochastic = recipe.rounding == "stochastic"
        self.parts = {
            number: quantize(recipe, pattern.short, seed=SEED, offset=number * BLOCK)
            for number in (pattern.windows if self.stochastic else [pattern.repeats - 1])
        }
        self.values = {number: each.values(np.dtype("f2")) for number, each in self.parts.items()}

    def check_values(self, x, label):
        blocks, tail = self.pattern.split(x)
        for number in self.pattern.windows:
            wanted = self.values[number if self.stochastic else len(blocks) - 1]
            assert_same(blocks[number], wanted[: blocks.shape[1]], f"{label}, block {number}")
        assert_same(tail, self.values[len(blocks) - 1][-len(tail) :], f"{label}, the tail")

    def check_bytes(self, quantized):
        """Scales that the whole tensor shares have no bytes for a block, and are all tail."""
        repeats = self.pattern.repeats
        for number, parts in self.parts.items():
            for name, short in parts.buffers().items():
                stored = quantized._buffers[name].ravel()
                size = (stored.size - short.size) // (repeats - 1)
                blocks = stored[: repeats * size].reshape(repeats, size)
                if self.stochastic:
                    assert_same(blocks[number], short[:size], f"{name}, block {number}")
                else:
                    assert_blocks(blocks, short[:size], name)
                if number == repeats - 1:
                    assert_same(stored[repeats * size :], short[size:], f"{name}, the tail")


def stochastic(recipe):
    return recipe.but(rounding="stochastic")


# The scheme, the power of two to pass, the shape of a row, the layout, and whether it is torch's.
CASES = {
    "one row, one scale": (INT4, 32, (), {}, False),
    "one row, 3 bits": (INT3.but(group="row", scale="signed_max"), 32, (), {}, True),
    "one row, stochastic": (stochastic(PRESETS["mxfp4"]), 32, (), {}, False),
    "short rows, backward": (INT3.but(group="row"), 32, (111,), {"backward": True}, False),
    "columns, padded": (
        INT4.but(group="axis1", scale="minmax"),
        32,
        (2368,),
        {"padding": 64},
        True,
    ),
    "flat groups": (CODEBOOKS["nf4"].but(group="flat256"), 32, (444,), {}, False),
    "two levels": (PRESETS["nvfp4"], 32, (2368,), {}, True),
    "tiles": (NAMED["e4m3"].but(scale="absmax", group="32x128"), 31, (2368,), {}, False),
    "unscaled": (stochastic(NAMED["e4m3"]), 32, (), {}, True),
}


@pytest.mark.parametrize("name", CASES)
def test_round_quantize_and_dequantize(rng, name):
    recipe, power, row, layout, on_torch = CASES[name]
    pattern, wrap = Pattern.past(power, rng, row), torch.from_numpy if on_torch else np.asarray
    expected = Expected(recipe, pattern)
    x = pattern.tensor(**layout)
    assert x.size > 2**power

    out = pattern.zeros(**layout)
    roundel.round(wrap(x), str(recipe), seed=SEED, out=wrap(out))
    expected.check_values(out, "round")

    quantized = roundel.quantize(wrap(x), str(recipe), seed=SEED)
    expected.check_bytes(quantized)
    out = pattern.zeros(**layout)
    quantized.dequantize(out=wrap(out))
    expected.check_values(out, "dequantize")


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_a_broadcast_tensor_rounds_into_new_memory(rng, wrap):
    pattern = Pattern.past(31, rng)
    x = wrap(np.lib.stride_tricks.as_strided(pattern.block, (pattern.repeats, BLOCK), (0, 2)))
    wanted = quantize(NAMED["e5m2"], pattern.block).values(np.dtype("f2"))
    assert_blocks(np.asarray(roundel.round(x, "e5m2")), wanted, "round")


def test_a_refusal_names_an_index_past_2_to_the_32():
    x = np.zeros(2**32 + 100_000, "f2")
    x[2**32 + 70_001] = x[-1] = np.nan
    with pytest.raises(ValueError, match=rf"index \[{2**32 + 70_001}\] is NaN"):
        roundel.quantize(x, "e2m1")
    with pytest.raises(ValueError, match=rf"index \[{2**31 + 35_000}, 1\] is NaN"):
        roundel.quantize(torch.from_numpy(x).view(-1, 2), "e2m1")
    with pytest.raises(ValueError, match=f"value {2**32 + 70_001} of the batch"):
        Observer().observe(x)


def test_a_file_of_more_than_4_gib(rng, tmp_path):
    pattern, recipe = Pattern.past(32, rng), PRESETS["mxfp8"]
    pattern.block, pattern.tail = pattern.block[None], np.empty((0, BLOCK), "f2")
    x = np.broadcast_to(pattern.block, pattern.shape)
    path, after = tmp_path / "huge.safetensors", np.arange(7, dtype=np.uint8)
    try:
        roundel.save(path, {"huge": roundel.quantize(x, str(recipe)), "later": after})
        assert path.stat().st_size > 2**32
        loaded = roundel.load(path)
    finally:
        path.unlink(missing_ok=True)
    assert loaded["huge"].shape == x.shape
    Expected(recipe, pattern).check_bytes(loaded["huge"])
    assert_same(loaded["later"], after)


def test_observers_and_sums_count_past_2_to_the_32():
    """A count that wrapped would leave the ones outnumbered."""
    x = np.broadcast_to(np.ones(2**16, "f2"), (2**16 + 1, 2**16))
    observer = Observer("percentile", percentile=99)
    observer.observe(x)
    observer.observe(np.full(2**20, 64, "f2"))
    assert 1 <= observer.range()[1] <= 1 + 2**-9  # The width of a bin.
    assert mean(x) == 1
    zeros = np.broadcast_to(np.zeros(2**16, "f2"), x.shape)
    assert compare(x, zeros) == (x.size, x.size, 1, 0, x.size)


@pytest.mark.parametrize(("rule", "name", "power"), [("adam", "fp8", 31), ("sgd", "4 bits", 32)])
def test_optimizer_steps(rng, rule, name, power):
    """The second step reads state that was rounded at random."""
    optimizer, pattern = PLAIN[rule].but(seed=SEED), Pattern.past(power, rng)
    weight, _ = pattern.split(pattern.tensor())
    gradient = rng.standard_normal(BLOCK).astype("f2")
    recipes = dict(zip(optimizer.states, formats(name), strict=False))
    states = {}
    for key, recipe in recipes.items():
        shapes = buffer_shapes(str(recipe), weight.size)
        buffers = {part: np.zeros(math.prod(shape), np.uint8) for part, shape in shapes.items()}
        tensors = {part: torch.from_numpy(buffer) for part, buffer in buffers.items()}
        states[key] = _engine.State(roundel.Scheme(str(recipe)), **tensors)
    zeros = {key: updates.store(recipe, np.zeros(BLOCK, "f4")) for key, recipe in recipes.items()}
    twins = dict.fromkeys(pattern.windows, (pattern.block, zeros))

    for step in (1, 2):
        tensors = torch.from_numpy(weight), torch.from_numpy(gradient).expand(weight.shape)
        assert engine_step(optimizer, [_engine.Parameter(*tensors, step, 0, **states)]) == 0
        for number, (old, parts) in twins.items():
            new, parts, _ = updates.step(optimizer, old, gradient, parts, step, 0, number * BLOCK)
            twins[number] = new, parts
            assert_same(weight[number], new, f"weights of block {number} after step {step}")
            for key, state in states.items():
                for part, data in parts[key].buffers().items():
                    stored = getattr(state, part).numpy().reshape(pattern.repeats, -1)[number]
                    assert_same(stored, data, f"{part} of the {key}, block {number}, step {step}")
