"""Sharing a test's cases between `make test` and `make sweep`."""

import pytest


def swept(cases, keep):
    """Parameters of which `make test` runs those in `keep`, and `make sweep` the others."""
    cases = list(cases)
    assert all(case in cases for case in keep), f"{keep} must be among {cases}"
    return [pytest.param(case, marks=() if case in keep else pytest.mark.sweep) for case in cases]


def batches(count, keep):
    """Repeat a test `count` times, each with its own `rng`. `make test` runs `keep` of them."""
    return pytest.mark.parametrize("batch", swept(range(count), range(keep)))
