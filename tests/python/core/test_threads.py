"""Strided tensors, large enough for five threads, give the bytes of dense ones on one thread."""

import numpy as np
import pytest

import roundel

# Shares that would end inside a byte of codes, scales or zero points, a group or a GGUF block.
CASES = [
    ((661, 997), "e3m2", "native"),
    ((661, 997), "uint3:group=7,scale_format=(e3m2),rounding=stochastic", "native"),
    ((220001, 3), "uint5:group=flat11,scale_format=(e2m1)", "native"),
    ((7, 94001), "uint3:group=row", "native"),
    ((31, 101, 211), "int4:group=axis1,scale=signed_max", "native"),
    ((31, 101, 211), "uint7:group=3x8,scale_format=(e3m2:group=2x5,scale_format=(e3m2))", "native"),
    ((6829, 96), "nvfp4", "native"),
    ((6829, 96), "q4_0", "gguf"),
    ((6829, 96), "q8_0", "gguf"),
    ((6829, 96), "mxfp4", "gguf"),
    ((661, 997), "int4:scale=mse", "native"),
    ((661, 997), "int4:scale=mse,group=100x70", "native"),
]


@pytest.fixture(autouse=True)
def _restore_threads():
    before = roundel.get_num_threads()
    yield
    roundel.set_num_threads(before)


@pytest.mark.parametrize("threads", [2, 3, 5])
@pytest.mark.parametrize(("shape", "scheme", "layout"), CASES)
def test_threads_and_strides_change_no_byte(rng, shape, scheme, layout, threads):
    x = rng.standard_normal(shape, np.float32).round(1)  # Many ties for the largest magnitude.
    roundel.set_num_threads(1)
    packed = roundel.quantize(x, scheme, seed=1).to_layout(layout)
    rounded = roundel.round(x, scheme, seed=1).tobytes()
    stale = roundel.quantize(-3 * x, scheme, seed=1).to_layout(layout)

    roundel.set_num_threads(threads)
    strided = np.empty(shape[::-1], np.float32).T[::-1]
    strided[...] = x
    assert roundel.quantize(strided, scheme, seed=1, out=stale) == packed
    assert roundel.round(strided, scheme, seed=1, out=strided).tobytes() == rounded
    strided[...] = np.nan
    assert packed.dequantize(out=strided).tobytes() == rounded


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(32, 48), (37, 53), (3, 40, 1000)])
def test_transposed_input_and_output_go_through_whole_and_partial_tiles(rng, shape, dtype):
    x = rng.standard_normal(shape).astype(dtype)
    expected = roundel.round(x, "e4m3", rounding="stochastic", seed=1)
    transposed = np.ascontiguousarray(x.swapaxes(-1, -2)).swapaxes(-1, -2)
    for source, out in [(transposed, np.empty_like(x)), (x, np.empty_like(transposed))]:
        roundel.round(source, "e4m3", rounding="stochastic", seed=1, out=out)
        assert out.tobytes() == expected.tobytes()


@pytest.mark.parametrize("gap", [0, 64, 2048])
@pytest.mark.parametrize("scheme", ["e4m3", "int8", "int8:group=axis1"])
def test_a_streamed_output_has_the_same_bytes_wherever_it_lies_in_its_page(rng, scheme, gap):
    # Outputs of 16 MiB bypass the cache, and run backward if they lie just after the input.
    shape, count = (1025, 4099), 1025 * 4099
    start = (count // 1024 + 1) * 1024 + gap // 4
    memory = np.empty(start + count, np.float32)
    x, out = memory[:count].reshape(shape), memory[start:].reshape(shape)
    rng.standard_normal(dtype=np.float32, out=x)
    roundel.round(x, scheme, out=out)
    assert out.tobytes() == roundel.round(x, scheme, out=x).tobytes()
