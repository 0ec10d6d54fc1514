"""A scheme as fields, and schemes derived from others."""

import pytest

from roundel import Scheme
from roundel._scheme import Grouping, derive, sets, with_defaults


@pytest.mark.parametrize(
    ("text", "grouping"),
    [
        ("tensor", Grouping("tensor")),
        ("row", Grouping("row")),
        ("axis-2", Grouping("axis", axis=-2)),
        ("32", Grouping("run", length=32)),
        ("flat64", Grouping("flat", length=64)),
        ("4x128", Grouping("tile", rows=4, length=128)),
    ],
)
def test_a_grouping_goes_both_ways(text, grouping):
    scheme = Scheme(f"int8:group={text}")
    assert scheme._fields.grouping == grouping
    assert derive("int8", group=grouping) == scheme


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("e4m3", {"exp": 4, "man": 3, "bias": 7, "specials": "fn", "scale_rule": "none"}),
        ("fixed:wl=8,fl=3", {"fraction_bits": 3, "symmetric": False, "specials": None}),
        ("nvfp4", {"scale_rule": "absmax", "scale_min": 2**-6, "reciprocal": True}),
        ("q4_0", {"scale_rule": "signed_max", "exact_scale": True, "scale_format": Scheme("fp16")}),
        (
            "uint8:scale=0.25,zero_point=3",
            {"scale_rule": "fixed", "fixed_scale": 0.25, "fixed_zero_point": 3},
        ),
    ],
)
def test_fields(text, expected):
    assert {name: getattr(Scheme(text)._fields, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("base", "keys", "expected"),
    [
        (Scheme("e4m3"), {"group": 16, "scale": None}, "e4m3:group=16,scale=absmax"),
        (
            Scheme("int8:group=row"),
            {"group": 8, "symmetric": False},
            "int8:group=8,symmetric=false",
        ),
        ("nvfp4", {"scale_format": Scheme("fp16")}, "nvfp4:scale_format=(fp16)"),
        ("codebook", {"table": [-1.0, 0.1]}, "codebook:table=(-1,0.1)"),
    ],
)
def test_derive(base, keys, expected):
    assert derive(base, **keys) == Scheme(expected)


def test_a_bad_change_is_named():
    with pytest.raises(ValueError, match="'grup' is not supported"):
        derive("int8", grup=4)
    with pytest.raises(ValueError, match="'grup' is not supported"):
        sets("int8", "grup")


@pytest.mark.parametrize("text", ["int4: GROUP=tensor", "q4_0", "nf4", "int4:scale=2", "bfp:wl=8"])
def test_a_default_yields_to_the_text_and_its_name(text):
    assert with_defaults(text, group=8) == Scheme(text)


def test_a_default_looks_past_the_keys_of_the_scale_format():
    text = "int4:scale_format=(e4m3:group=tensor)"
    assert with_defaults(text, group=8) == Scheme(f"{text},group=8")
