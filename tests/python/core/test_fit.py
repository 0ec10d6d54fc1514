"""`importance=` and `hessian=`, against the errors that they are to minimise, in float64."""

import gguf
import numpy as np
import pytest
import torch

import roundel

SCALED = [
    *("q4_0", "q4_1", "q5_0", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"),
    *("nvfp4", "mxfp4", "mxfp6", "bfp:wl=4", "nf4", "nf4:scale_format=(udynamic8)", "dynamic8"),
    *(
        "int4:group=128",
        "uint3:group=48",
        "int2:group=row",
        "uint4:group=row",
        "int3:group=flat100",
    ),
    *("int3", "uint4:group=8x24", "int4:group=axis1", "int12:group=32", "e2m1:group=tensor"),
    *(
        "int4:group=32,scale=minmax",
        "int4:group=32,scale_format=(e8m0)",
        "int4:group=32,scale_min=0.3",
    ),
]
UNSCALED = ["e3m2", "int4:scale=0.5", "uint4:scale=0.5,zero_point=7", "fixed:wl=5,fl=1"]


@pytest.fixture(scope="module")
def layer():
    """Weights with heavy tails, and the Hessian of correlated inputs with some loud channels."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2048, 24)) @ rng.standard_normal((24, 256))
    x = (x + rng.standard_normal(x.shape)) * rng.lognormal(0, 0.7, 256)
    return rng.standard_t(6, (70, 256)).astype(np.float32), x.T @ x


def errors(w, packed):
    return packed.dequantize(np.float32).astype(np.float64) - w


def output_error(w, packed, hessian):
    e = errors(w, packed)
    return ((e @ hessian) * e).sum()


@pytest.mark.parametrize("scheme", SCALED)
def test_the_search_beats_the_rule_and_feedback_beats_the_search(layer, scheme):
    w, hessian = layer
    importance = hessian.diagonal()
    plain = roundel.quantize(w, scheme)
    searched = roundel.quantize(w, scheme, importance=importance)
    before, after = (errors(w, each) ** 2 @ importance for each in (plain, searched))
    assert after.sum() < before.sum()
    if roundel.Scheme(scheme)._fields.grouping.kind in ("row", "run"):
        assert (after <= before * (1 + 1e-5)).all()  # The library sums in float32.
    fed = roundel.quantize(w, scheme, hessian=hessian)
    assert output_error(w, fed, hessian) < 0.5 * output_error(w, searched, hessian)
    assert (fed.scheme, fed.nbytes) == (plain.scheme, plain.nbytes)


@pytest.mark.parametrize(
    "scheme", ["q4_0", "q4_k", "iq4_xs", "uint3:group=row", "nvfp4", *UNSCALED]
)
def test_each_code_is_the_nearest_to_the_best_value_given_those_before_it(layer, scheme):
    w, hessian = layer
    packed = roundel.quantize(w, scheme, hessian=hessian)
    length = {"nvfp4": 16}.get(scheme, 32 if scheme[0] in "qi" and ":" not in scheme else 1)
    loudness = hessian.diagonal()
    order = sorted(
        range(256), key=lambda k: (-loudness.reshape(-1, length)[k // length].sum(), -loudness[k])
    )
    damped = hessian + 0.01 * loudness.mean() * np.eye(256)
    result, levels = packed.dequantize(np.float64), roundel.Scheme(scheme).values()

    def spread(part, otherwise):
        part = np.asarray(otherwise if part is None else part, np.float64)
        part = part.reshape(70 if part.ndim else 1, -1)
        return np.broadcast_to(np.repeat(part, 256 // part.shape[1], 1), w.shape)

    scales, shifts = spread(packed.scales, 1), spread(packed.zero_points, 0)
    offsets = spread(packed.offsets, 0)
    for at in (0, 1, 31, 32, 100, 129, 254, 255):
        done, rest, k = order[:at], order[at:], order[at]
        pull = damped[np.ix_(rest, done)] @ (w - result)[:, done].T
        best = w[:, k] + np.linalg.solve(damped[np.ix_(rest, rest)], pull)[0]
        choices = scales[:, k, None] * (levels - shifts[:, k, None]) - offsets[:, k, None]
        least = abs(choices - best[:, None]).min(1)
        # float32 may take the other side of a near tie.
        assert (abs(result[:, k] - best) <= least + 1e-3).all()


@pytest.mark.parametrize("scheme", ["q4_0", "q4_k", "nvfp4", "uint4:group=32"])
def test_given_scales_are_kept(layer, scheme):
    w, hessian = layer
    given = roundel.quantize(w, scheme)
    fed = roundel.quantize(w, scheme, scales=given, hessian=hessian)
    for part in ("scales", "offsets", "zero_points", "outer_scales"):
        assert np.array_equal(getattr(fed, part), getattr(given, part))
    assert output_error(w, fed, hessian) < 0.5 * output_error(w, given, hessian)


def test_a_diagonal_hessian_feeds_nothing_back(layer):
    w, _ = layer
    searched = roundel.quantize(w, "iq4_nl", importance=np.ones(256))
    assert roundel.quantize(w, "iq4_nl", scales=searched, hessian=np.eye(256)) == searched


def test_nvfp4_may_put_a_block_s_largest_value_at_four():
    w = np.zeros((1, 32), np.float32)
    w[0, :4], w[0, 16] = [4, 3, 3, 3], 448 * 6
    assert not np.array_equal(roundel.round(w, "nvfp4"), w)
    assert np.array_equal(roundel.quantize(w, "nvfp4", importance=np.ones(32)).dequantize(), w)


def test_scales_keep_the_signs_and_powers_that_other_readers_expect(layer):
    w, hessian = layer
    for scheme in ("nf4", "int4:group=32,symmetric=false", "uint4:group=32"):
        assert (roundel.quantize(w, scheme, hessian=hessian).scales > 0).all()
    assert (
        np.frexp(roundel.quantize(w, "bfp:wl=4,group=32", hessian=hessian).scales)[0] == 0.5
    ).all()


@pytest.mark.parametrize("scheme", ["q2_k", "q3_k", "q4_k", "q6_k", "iq4_xs", "q5_1"])
def test_the_gguf_package_decodes_the_result(layer, scheme):
    w, hessian = layer
    out = roundel.quantize(w, scheme).to_layout("gguf")
    assert roundel.quantize(w, scheme, hessian=hessian, out=out) is out
    decoded = gguf.dequantize(out.data, gguf.GGMLQuantizationType[scheme.upper()])
    assert np.array_equal(decoded, roundel.quantize(w, scheme, hessian=hessian).dequantize())


@pytest.mark.parametrize(
    "scheme", ["q4_0", "q4_k", "nvfp4", "mxfp4", "nf4", "uint4:group=row", "int4"]
)
@pytest.mark.parametrize("size", [0, 1e-42, 1e-25, 1e25, 3e37])
def test_extreme_weights_are_no_worse_than_by_the_rule(layer, scheme, size):
    w, hessian = layer
    w = (w[:5] * size).clip(-3e38, 3e38).astype(np.float32)
    w[1], w[2, :64] = 0, w[2, 0]
    found = [roundel.quantize(w, scheme, **keys) for keys in ({}, {"hessian": hessian})]
    assert np.isfinite(found[1].dequantize()).all()
    assert not found[1].dequantize()[1].any()
    assert output_error(w, found[1], hessian) <= output_error(w, found[0], hessian) * 1.01


def test_tensors_dtypes_and_shapes(layer):
    w, hessian = layer
    x = torch.from_numpy(w).bfloat16().requires_grad_()
    packed = roundel.quantize(x.view(7, 10, 256), "q4_0", hessian=torch.from_numpy(hessian))
    wanted = roundel.quantize(x.detach().float().numpy(), "q4_0", hessian=hessian)
    assert packed.dtype == torch.bfloat16
    assert np.array_equal(packed.data.numpy().reshape(70, -1), wanted.data)
    assert roundel.quantize(w[:0], "q4_0", hessian=hessian).shape == (0, 256)
    assert roundel.quantize([1.0, 2.0], "int8", importance=[1, 2]).dtype == np.float64


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"importance": [1, 1, 1]}, r"shape \(3,\), but the columns of x need \(2,\)"),
        ({"importance": [1, -1]}, r"importance\[1\] is -1.0, but must be at least 0"),
        ({"importance": [0, 0]}, "0 for every column"),
        ({"hessian": [[1, np.nan], [0, 1]]}, r"hessian\[0, 1\] is nan, but must be finite"),
        ({"hessian": [[1, 0], [0, -1]]}, r"hessian\[1, 1\] is -1.0"),
        ({"hessian": [[1, 3], [3, 1]]}, "negative eigenvalue"),
        ({"hessian": np.eye(2), "importance": [1, 1]}, "not both"),
        ({"importance": [1, 1], "rounding": "stochastic"}, "does not round to nearest"),
    ],
)
def test_refusals(keys, message):
    with pytest.raises((TypeError, ValueError), match=message):
        roundel.quantize(np.ones((2, 2), np.float32), "int4", **keys)
