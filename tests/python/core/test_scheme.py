"""Scheme as a Python value."""

import copy
import pickle
import re

import ml_dtypes
import numpy as np
import pytest

import roundel
from oracle.codebooks import CODEBOOKS
from oracle.formats import MODES, NAMED, PRESETS, RULES
from roundel import Scheme


def test_spellings_of_one_scheme_are_equal_and_hash_alike():
    texts = ["e4m3", " E4M3 ", "torch.float8_e4m3fn", "float:exp=4,man=3,specials=fn"]
    assert {Scheme(text) for text in texts} == {Scheme("e4m3")}
    assert Scheme("e4m3") != Scheme("float8_e4m3")
    assert Scheme("e4m3") != "e4m3"
    assert str(Scheme(texts[-1])) == "e4m3"
    assert repr(Scheme(texts[-1])) == "Scheme('e4m3')"
    assert Scheme(Scheme("e4m3")) == Scheme("e4m3")


@pytest.mark.parametrize("name", Scheme.names())
def test_every_name_survives_its_texts_and_pickling(name):
    scheme = Scheme(name)
    assert Scheme(str(scheme)) == Scheme(scheme.expansion) == scheme
    assert pickle.loads(pickle.dumps(scheme)) == copy.deepcopy(scheme) == scheme


def test_the_oracle_knows_every_name():
    families = {"int8", "int4", "uint8", "uint4"}
    missing = set(Scheme.names()) - {*NAMED, *PRESETS, *CODEBOOKS, *families}
    assert not missing, "add these to oracle/formats.py"


@pytest.mark.parametrize(
    ("key", "known"),
    [("rounding", {*MODES, "offset_half_up"}), ("scale", {*RULES, "mse", "none", "NUMBER"})],
)
def test_the_oracle_knows_every_rounding_mode_and_scale_rule(key, known):
    with pytest.raises(ValueError, match="choices:") as refusal:
        Scheme(f"int8:{key}=xxxxxxxx")
    assert set(re.findall(r"\w+", str(refusal.value).partition("choices:")[2])) == known


def test_a_pickle_holds_the_expansion_and_no_private_name():
    pickled = pickle.dumps(Scheme("mxfp4"))
    assert Scheme("mxfp4").expansion.encode() in pickled
    assert b"mxfp4" not in pickled
    assert b"roundel._" not in pickled


@pytest.mark.parametrize("name", ["bits", "_handle", "anything"])
def test_a_scheme_is_immutable(name):
    with pytest.raises(AttributeError, match="immutable"):
        setattr(Scheme("e4m3"), name, 3)
    with pytest.raises(AttributeError, match="immutable"):
        delattr(Scheme("e4m3"), name)


ATTRIBUTES = {
    "e5m2": {
        "kind": "float",
        "bits": 8,
        "bits_per_value": 8,
        "precision": 3,
        "max": 57344,
        "min": -57344,
        "min_positive": 2.0**-16,
        "min_normal": 2.0**-14,
        "nan_code": 0x7E,
        "inf_code": 0x7C,
        "has_negative_zero": True,
        "rounding": "nearest",
        "random_bits": 0,
        "overflow": "inf",
        "group": None,
        "scale": None,
        "scale_format": None,
    },
    "uint4:group=32,rounding=stochastic,random_bits=5": {
        "kind": "uint",
        "bits_per_value": 4 + (32 + 4) / 32,
        "max": 15,
        "min": 0,
        "nan_code": None,
        "inf_code": None,
        "has_negative_zero": False,
        "rounding": "stochastic",
        "random_bits": 5,
        "overflow": "saturate",
        "group": "32",
        "scale": "minmax",
        "scale_format": Scheme("fp32"),
    },
    "nvfp4": {"bits": 4, "bits_per_value": 4.5, "scale_format": Scheme("e4m3:group=tensor")},
    "fixed:wl=8,fl=4,clamp=false": {"kind": "fixed", "max": np.inf, "min": -np.inf},
}


@pytest.mark.parametrize(("text", "expected"), ATTRIBUTES.items())
def test_attributes(text, expected):
    assert {name: getattr(Scheme(text), name) for name in expected} == expected


def test_values_are_the_distinct_finite_ones_in_order():
    decoded = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float64)
    values = Scheme("mxfp8").values()
    assert values.dtype == np.float64
    assert values.tolist() == np.unique(decoded[np.isfinite(decoded)]).tolist()


def test_values_of_a_wide_element_are_refused():
    with pytest.raises(ValueError, match="24"):
        Scheme("fp32").values()


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("mxfp44", ValueError, "mxfp4"),
        ("float:exp=0,man=3", ValueError, "exp"),
        ("e4m3\0:group=32", ValueError, "NUL"),
        pytest.param("e4m3" + " " * 40_000, ValueError, "32768", id="long"),
        pytest.param("x" + "é" * 1000, ValueError, "x", id="not-ascii"),
        (b"e4m3", TypeError, "a scheme must be .* not b'e4m3'"),
        (["e4m3"], TypeError, "a scheme must be"),
        (None, TypeError, "not None"),
    ],
)
def test_a_bad_scheme_gets_one_line(text, error, message):
    for call in (Scheme, lambda scheme: roundel.round(1.0, scheme)):
        with pytest.raises(error, match=message) as caught:
            call(text)
        assert caught.type is error
        assert "\n" not in str(caught.value)


def test_a_scheme_outlives_its_place_in_the_cache():
    scheme = Scheme("int8:scale=0.5")
    for scale in range(1, 1100):
        Scheme(f"int8:scale={scale}")
    assert Scheme("int8:scale=0.5") is not scheme
    assert Scheme("int8:scale=0.5") == scheme
    assert roundel.round(1.3, scheme) == 1.5
