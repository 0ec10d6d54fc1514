"""The bitsandbytes layout, and the mean that its nested scales need."""

import math

import ml_dtypes
import numpy as np
import pytest

import roundel
from roundel._compare import mean


@pytest.fixture(params=[1, 3])
def threads(request):
    before = roundel.get_num_threads()
    roundel.set_num_threads(request.param)
    yield
    roundel.set_num_threads(before)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("shape", [(), (0, 3), (3, 5), (2, 4096), (601, 667)])
@pytest.mark.parametrize(
    ("scheme", "zero"),
    [("nf4", 7), ("bnb_fp4:group=flat33", 0), ("uint4:group=row", 0), ("nvfp4", 0), ("e2m1", 0)],
)
def test_bytes(scheme, zero, shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    native = roundel.quantize(x, scheme)
    codes = np.append(native.codes, np.uint8([zero] * (x.size % 2)))
    converted = native.to_layout("bitsandbytes")
    assert np.array_equal(converted.data, 16 * codes[::2] + codes[1::2])
    assert converted.to_layout("native") == native
    assert converted.dequantize().tobytes() == native.dequantize().tobytes()

    direct = native.to_layout("bitsandbytes")
    direct.data[...] = 0xFF
    assert roundel.quantize(x, scheme, out=direct) == converted
    parts = {name: getattr(native, name) for name in ("scales", "zero_points", "outer_scales")}
    for given in {"data": converted.data}, {"codes": native.codes}:
        built = roundel.Quantized.from_parts(scheme, shape, layout="bitsandbytes", **parts, **given)
        assert built == converted


def test_files_keep_it(tmp_path):
    packed = roundel.quantize(np.arange(15.0).reshape(3, 5), "nf4").to_layout("bitsandbytes")
    roundel.save(tmp_path / "a.safetensors", {"a": packed})
    assert roundel.load(tmp_path / "a.safetensors")["a"] == packed


def test_other_widths_are_refused():
    with pytest.raises(ValueError, match="4-bit codes, not the 8 bits of int8"):
        roundel.quantize(np.ones(4), "int8").to_layout("bitsandbytes")


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1), (5, 7), (601, 667)])
def test_the_mean_has_one_order(shape, dtype):
    x = np.random.default_rng(1).standard_normal(shape).astype(dtype).T
    flat, total = x.astype(np.float64).ravel(), 0.0
    for start in range(0, x.size, 65536):
        panel = flat[start : start + 65536]
        total += np.cumsum([np.cumsum(panel[i::16])[-1] for i in range(min(16, len(panel)))])[-1]
    assert mean(x) == mean(x.copy()) == total / x.size


def test_means_that_are_not_finite():
    assert mean(np.array([1, np.inf])) == math.inf
    assert all(math.isnan(mean(np.array(x))) for x in ([], [1, np.nan], [np.inf, -np.inf]))
