"""`roundel.compat.bitsandbytes.functional` against the real package."""

import inspect
import itertools

import pytest
import torch

from roundel.compat.bitsandbytes import functional as F
from support.bitsandbytes_original import assert_same, original, pure_backend

REAL = original.functional
DTYPES = torch.float32, torch.bfloat16, torch.float16


@pytest.fixture(autouse=True, scope="module")
def _pure():
    with pure_backend():
        yield


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape))).to(dtype)


def near_thresholds(code, length):
    """Blocks whose quotients lie at and beside each midpoint, under an awkward maximum."""
    middles = (code.sort().values[1:] + code.sort().values[:-1]) / 2 * 3.3
    values = torch.cat([middles.nextafter(middles + side) for side in (-1, 0, 1)])
    block = torch.zeros(length)
    block[0], block[1 : len(values) + 1] = 3.3, values
    return block


@pytest.mark.parametrize("name", F.__all__)
def test_signatures(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters for module in (F, REAL))
    assert [(p.name, p.default) for p in ours.values()] == [
        (p.name, p.default) for p in theirs.values()
    ]


def test_maps():
    both, widths = (True, False), range(2, 9)
    cases = [("create_linear_map", *case) for case in itertools.product(both, widths, both)]
    cases += [("create_dynamic_map", True, x, bits) for bits in widths for x in range(1, bits)]
    cases += [("create_dynamic_map", False, bits - 1, bits) for bits in widths]
    for signed, bits in itertools.product(both, widths):
        cases += [("create_fp8_map", signed, e, bits - signed - e, bits) for e in range(1, bits)]
    cases += [("get_4bit_type", name, "cpu") for name in ("nf4", "fp4", "af4")]
    cases += [("create_normal_map", *case) for case in itertools.product((0.9677083, 0.9), both)]
    for name, *arguments in cases:
        ours, theirs = (getattr(module, name)(*arguments) for module in (F, REAL))
        assert torch.equal(ours, theirs), (name, arguments)
    assert (F.get_4bit_type("int4") * 7).tolist() == [*range(7, -1, -1), *range(0, -8, -1)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "blocksize"),
    [((), 64), ((7, 301), 256), ((3, 5, 64), 64), ((9001,), 4096), ((99,), 7)],
)
def test_blockwise(shape, blocksize, dtype):
    x = noise(*shape, dtype=dtype)
    (codes, state), (real_codes, real) = (
        module.quantize_blockwise(x, blocksize=blocksize) for module in (F, REAL)
    )
    assert_same(codes, real_codes)
    assert_same(state.absmax, real.absmax)
    assert state[1:] == real[1:]
    assert_same(F.dequantize_blockwise(codes, state), REAL.dequantize_blockwise(codes, real))


@pytest.mark.parametrize(
    "code",
    [
        F.create_dynamic_map(),
        F.create_dynamic_map(False),
        F.create_dynamic_map(True, 3, 5),
        F.create_linear_map(),
        F.create_fp8_map(True, 4, 3),
        F.create_normal_map(),
        F.get_4bit_type("nf4"),
    ],
)
def test_blockwise_at_thresholds_in_whole_and_short_blocks(code):
    block = near_thresholds(code, 1024)
    for x in torch.cat([block, torch.zeros(1024), block[:-1]]), torch.zeros(1030):
        (codes, state), (real_codes, real) = (
            module.quantize_blockwise(x, code, blocksize=1024) for module in (F, REAL)
        )
        assert_same(codes, real_codes)
        assert_same(state.absmax, real.absmax)
        ours, theirs = (
            module.dequantize_blockwise(codes, absmax=real.absmax, code=code, blocksize=1024)
            for module in (F, REAL)
        )
        assert_same(ours, theirs)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_four_bits(kind, dtype):
    block = near_thresholds(F.get_4bit_type(kind), 64)
    edges = torch.cat([block, torch.zeros(64), block[:-1]])
    for x, blocksize in [
        (edges, None),
        (torch.zeros(5), 32),
        (noise(33, 131), 128),
        (noise(96, 64).t(), 4096),
        (noise(3, 5, 7), 32),
    ]:
        (packed, state), (real_packed, real) = (
            getattr(module, f"quantize_{kind}")(x.to(dtype), blocksize=blocksize)
            for module in (F, REAL)
        )
        assert_same(packed, real_packed)
        assert_same(state.absmax, real.absmax)
        assert_same(state.code, real.code)
        assert_same(F.dequantize_4bit(packed, state), REAL.dequantize_4bit(packed, real))


def test_storage_types_transposes_and_buffers():
    x = noise(8, 48)
    packed, state = F.quantize_nf4(x, quant_storage=torch.bfloat16)
    real_packed, real = REAL.quantize_nf4(x, quant_storage=torch.bfloat16)
    assert_same(packed.view(torch.int16), real_packed.view(torch.int16))
    values = REAL.dequantize_4bit(packed, real)
    assert_same(F.dequantize_4bit(packed.t(), state), values.t())

    out, absmax = torch.empty(192, 1, dtype=torch.uint8), torch.empty(6)
    packed, state = F.quantize_nf4(x, absmax, out)
    assert packed is out
    assert state.absmax is absmax
    target = torch.empty(48, 8).t()
    assert F.dequantize_nf4(out, absmax=absmax, out=target) is target
    assert_same(target, values)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_checkpoints_both_ways(kind, nested):
    x = noise(129, 257, dtype=torch.bfloat16)
    for writer, reader in (F, REAL), (REAL, F):
        packed, state = writer.quantize_4bit(x, compress_statistics=nested, quant_type=kind)
        for form in False, True:
            saved = state.as_dict(form)
            given = {f"weight.{key}": value for key, value in saved.items()} if form else saved
            loaded = reader.QuantState.from_dict(dict(given), "cpu")
            assert_same(
                reader.dequantize_4bit(packed, loaded), writer.dequantize_4bit(packed, state)
            )
            again = loaded.as_dict(form)
            assert list(again) == list(saved)
            for key, value in saved.items():
                assert (
                    torch.equal(again[key], value)
                    if torch.is_tensor(value)
                    else again[key] == value
                )
            assert writer.QuantState.from_dict(again, "cpu") == state


def test_nested_codes_given_the_offset():
    x = noise(40_001)
    for state, plain, size in [
        (F.quantize_nf4(x, compress_statistics=True)[1], REAL.quantize_nf4(x)[1], 256),
        (
            F.quantize_blockwise(x, blocksize=64, nested=True)[1],
            REAL.quantize_blockwise(x, blocksize=64)[1],
            64,
        ),
    ]:
        assert_same(state.offset, plain.absmax.double().mean().float())
        codes, inner = REAL.quantize_blockwise(plain.absmax - state.offset, blocksize=size)
        assert_same(state.absmax, codes)
        assert_same(state.state2.absmax, inner.absmax)


def test_an_empty_tensor_and_a_nan():
    for quantize, dequantize in [
        (F.quantize_blockwise, F.dequantize_blockwise),
        (F.quantize_4bit, F.dequantize_4bit),
    ]:
        assert dequantize(*quantize(torch.empty(0, 3))).shape == (0, 3)
        x = torch.ones(128)
        x[3] = torch.nan
        assert dequantize(*quantize(x, blocksize=64)).isnan().tolist() == [True] * 64 + [False] * 64


def test_refusals():
    x = noise(100)
    packed, state = F.quantize_4bit(x)
    saved = state.as_dict(packed=True)
    out = torch.zeros(50, 1, dtype=torch.uint8)
    for message, call in {
        "float64": lambda: F.quantize_blockwise(x.double()),
        "blocksize is 0": lambda: F.quantize_blockwise(x, blocksize=0),
        "blocksize is 48": lambda: F.quantize_4bit(x, blocksize=48),
        "'int4'": lambda: F.quantize_4bit(x, quant_type="int4"),
        "largest magnitude 2": lambda: F.quantize_blockwise(x, 2 * F.create_linear_map()),
        "50 bytes": lambda: F.quantize_4bit(x, quant_storage=torch.float32),
        "absmax is": lambda: F.quantize_4bit(x, torch.empty(3), out),
        "49 bytes": lambda: F.dequantize_4bit(packed[1:], state),
        "need 2 floats": lambda: F.dequantize_4bit(packed, absmax=x, out=x.clone()),
        "lacks": lambda: F.QuantState.from_dict({"absmax": x}, "cpu"),
        "unknown": lambda: F.QuantState.from_dict(saved | {"more": 1}, "cpu"),
        "JSON": lambda: F.QuantState.from_dict({"quant_state.bitsandbytes__fp4": out}, "cpu"),
        "max_exponent_bits is 5": lambda: F.create_dynamic_map(False, 5),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert not out.any()
