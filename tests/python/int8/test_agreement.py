"""The measure by which int8 conversions are steered and refused."""

import math

import numpy as np
import pytest

from roundel._int8.agreement import Comparison

RNG = np.random.default_rng(0)


def measure(want, got, pieces=1):
    comparison = Comparison(["y"])
    for pair in zip(np.array_split(want, pieces), np.array_split(got, pieces), strict=True):
        comparison.add(pair[:1], pair[1:])
    return comparison.result()


@pytest.mark.parametrize("pieces", [1, 5])
def test_the_measures_are_the_usual_ones(pieces):
    want = RNG.standard_normal((40, 20))
    got = want + 0.2 * RNG.standard_normal(want.shape)
    agreement = measure(want, got, pieces)
    (output,) = agreement.outputs
    norm = np.linalg.norm
    assert output.sqnr == pytest.approx(20 * math.log10(norm(want) / norm(got - want)))
    cosines = [a @ b / norm(a) / norm(b) for a, b in zip(want, got, strict=True)]
    assert output.cosine == pytest.approx(np.mean(cosines))
    assert output.top1 == np.mean(want.argmax(1) == got.argmax(1))
    assert not agreement.is_ruined()
    assert str(agreement).startswith(f"y: SQNR {output.sqnr:.1f} dB, cosine 0.9")


def test_scores_erased_beside_boxes_ruin_a_model():
    want = RNG.random((8, 5, 30)) * np.array([640, 640, 640, 640, 1])[:, None]
    agreement = measure(want, np.round(want / 2.5) * 2.5)
    assert agreement.outputs[0].sqnr > 50
    assert agreement.is_ruined()
    error = agreement.refusal("layer 'cat'", "Do this.")
    assert "layer 'cat' is most to blame" in str(error)
    assert "(0.0 dB in [:, 4])" in str(error)


def test_one_erased_score_among_many_coordinates_ruins_a_model():
    want = RNG.random((8, 37, 30)) * 640
    want[:, 4] /= 640
    assert measure(want, np.round(want / 2.5) * 2.5).is_ruined()


def test_one_huge_token_does_not_hide_the_rest():
    want = RNG.standard_normal((1, 8, 32))
    got = want + RNG.standard_normal(want.shape)
    want[0, 0, 0] = got[0, 0, 0] = 1e4
    assert measure(want, got).is_ruined()


def test_one_huge_sample_does_not_hide_the_rest():
    want = RNG.standard_normal(40)
    want[0] = 1e4
    agreement = measure(want, np.round(want / 80) * 80, pieces=4)
    assert agreement.is_ruined()
    assert "(0.0 dB in the median sample)" in str(agreement)
    rare = np.where(want > 1, 0.9, 1e-4)
    assert not measure(rare, np.round(rare * 255) / 255).is_ruined()


def test_small_probabilities_and_dead_channels_do_not_ruin_a_model():
    scores = np.exp(RNG.standard_normal((64, 50)) + np.linspace(0, 30, 50))
    want = scores / scores.sum(1, keepdims=True)
    assert not measure(want, np.round(want * 255) / 255).is_ruined()
    want = RNG.standard_normal((64, 384))
    want[:, :3] *= 1e-9
    assert not measure(want, np.round(want * 32) / 32).is_ruined()


def test_values_that_are_not_finite_count_only_where_the_float_model_has_none():
    want = RNG.standard_normal((4, 4))
    got = want.copy()
    got[0, 0] = np.nan
    assert measure(want, got).score == -math.inf
    want[0, 0] = -np.inf
    assert measure(want, got).score == math.inf
