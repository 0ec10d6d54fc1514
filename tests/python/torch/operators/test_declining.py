"""The extension's direct calls decline a tensor that they cannot use, and write nothing."""

import pytest
import torch

import roundel
from roundel import _core


def freed():
    whole = torch.ones(3, 32)
    view = whole[1:]
    whole.untyped_storage().resize_(0)
    return view


UNUSABLE = {
    "meta": lambda: torch.ones(2, 32, device="meta"),
    "integer": lambda: torch.ones(2, 32, dtype=torch.int32),
    "sparse": lambda: torch.ones(2, 32).to_sparse(),
    "negated": lambda: torch._neg_view(torch.ones(2, 32)),
    "freed": freed,
}


@pytest.fixture
def packed():
    return roundel.quantize(torch.full((2, 32), 3.0), "e4m3")._stored


@pytest.mark.parametrize("kind", UNUSABLE)
def test_an_unusable_tensor(packed, kind):
    bad, good, scheme = UNUSABLE[kind](), torch.zeros(2, 32), packed.scheme._handle
    codes = packed.codes.copy()
    answers = [
        _core.try_round(scheme, bad, None, 0, 0, 0),
        _core.try_round(scheme, bad, good, 0, 0, 0),
        _core.try_round(scheme, good, bad, 0, 0, 0),
        _core.try_quantize(packed, bad, 0, 0, 0),
        _core.try_dequantize(packed, bad),
        _core.try_linear(packed, bad, None, None, None),
        _core.try_linear(packed, good, None, bad, None),
    ]
    assert [answer is None for answer in answers] == [True] * 7
    assert not good.any()
    assert (packed.codes == codes).all()


def test_a_mismatch_is_left_to_the_checks_that_can_name_it(packed):
    other, scheme = torch.zeros(32, 2), packed.scheme._handle
    assert _core.try_round(scheme, torch.ones(2, 32), other, 0, 0, 0) is None
    assert _core.try_round(scheme, torch.ones(32, 2).double(), other, 0, 0, 0) is None
    assert _core.try_quantize(packed, other, 0, 0, 0) is None
    assert _core.try_dequantize(packed, other) is None
    assert _core.try_linear(packed, torch.ones(()), None, None, None) is None
    assert not other.any()


def test_an_error_is_not_a_decline(packed):
    with pytest.raises(ValueError, match="seed"):
        _core.try_round(packed.scheme._handle, torch.ones(2), None, -1, 0, 0)
