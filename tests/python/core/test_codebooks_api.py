"""Codebooks as text, in files, in torch, and beside the real bitsandbytes."""

import copy
import pickle

import bitsandbytes.functional as bnb
import numpy as np
import pytest
import torch

import roundel
from oracle.bits import assert_same
from oracle.codebook_samples import KINDS, random_table
from oracle.codebooks import CODEBOOKS
from oracle.formats import Recipe
from roundel import Quantized, Scheme
from roundel.torch import Quantizer, Report, lower, rounded_matmul

names = pytest.mark.parametrize("name", CODEBOOKS)


def text_of(entries, keys=""):
    return f"codebook:table=({', '.join(map(repr, np.asarray(entries).tolist()))}){keys}"


LONG = text_of(np.random.default_rng(0).standard_normal(256) * 1e-5, ",group=flat100")
STORED = [
    *CODEBOOKS,
    "nf4:scale_format=(udynamic8)",
    "codebook:table=(0.5,-1,0.5,3,0)",
    "codebook:table=(-1,1),group=row,scale_format=(codebook:table=(0.25,0.5,1),group=tensor)",
    pytest.param(LONG, id="256 reprs"),
]
THEIR_TABLES = {
    "dynamic8": lambda: bnb.create_dynamic_map(),
    "udynamic8": lambda: bnb.create_dynamic_map(signed=False),
    "nf4": lambda: bnb.get_4bit_type("nf4", device="cpu"),
    "bnb_fp4": lambda: bnb.get_4bit_type("fp4", device="cpu"),
}


@names
def test_tables_equal_those_of_bitsandbytes(name):
    theirs = THEIR_TABLES[name]().numpy()
    assert_same(Scheme(name).table, theirs)
    assert_same(np.float32(CODEBOOKS[name].element.table), theirs)


@pytest.mark.parametrize(("name", "kind"), [("nf4", "nf4"), ("bnb_fp4", "fp4")])
def test_4_bit_codes_and_scales_equal_those_of_bitsandbytes(rng, name, kind):
    x = torch.from_numpy(rng.standard_normal((64, 1024), np.float32))
    packed, state = bnb.quantize_4bit(x, quant_type=kind)
    ours = roundel.quantize(x.numpy(), f"{name}:quotient=reciprocal")
    assert_same(ours.codes, torch.cat([packed >> 4, packed & 15], 1).view(x.shape).numpy())
    assert_same(ours.scales, state.absmax.numpy())
    # Its native decoder reads FP4's code 8 as -0, though its table holds +0.
    assert_same(ours.dequantize(), bnb.dequantize_4bit(packed, state).numpy() + np.float32(0))


@pytest.mark.parametrize("name", ["dynamic8", "udynamic8"])
def test_8_bit_codes_of_bitsandbytes_decode_alike(rng, name):
    x = torch.from_numpy(rng.standard_normal(5000, np.float32))
    codes, state = bnb.quantize_blockwise(x, THEIR_TABLES[name](), blocksize=256)
    theirs = Quantized.from_parts(name, x.shape, codes=codes.numpy(), scales=state.absmax.numpy())
    assert_same(theirs.dequantize(), bnb.dequantize_blockwise(codes, state).numpy())
    assert_same(roundel.quantize(x.numpy(), name).scales, theirs.scales)


def test_attributes():
    nf4, own = Scheme("nf4"), Scheme("codebook:table=(2, -3, 0x1p-2, 2^1, -0)")
    assert (nf4.kind, nf4.bits, nf4.bits_per_value) == ("codebook", 4, 4.5)
    assert (nf4.group, nf4.scale, nf4.overflow) == ("flat64", "absmax", "saturate")
    assert (own.bits, own.min, own.max, own.min_positive, own.scale) == (3, -3, 2, 0.25, None)
    assert (own.nan_code, own.inf_code, own.has_negative_zero) == (None, None, False)
    assert_same(own.table, np.float32([2, -3, 0.25, 2, 0]))
    assert own.values().tolist() == [-3, 0, 0.25, 2]
    assert Scheme("e4m3").table is None


def test_a_table_cannot_be_changed_through_its_array():
    table = Scheme("nf4").table
    table.setflags(write=True)
    table[:] = 7
    assert Scheme("nf4").table[0] == -1


@pytest.mark.parametrize(("count", "bits"), [(1, 1), (2, 1), (3, 2), (16, 4), (17, 5), (256, 8)])
def test_a_code_has_the_fewest_bits_and_one_past_the_table_is_zero(count, bits):
    scheme = Scheme(text_of(np.arange(1, count + 1)))
    assert scheme.bits == bits
    decoded = Quantized.from_parts(scheme, 2**bits, codes=np.arange(2**bits)).dequantize()
    assert_same(decoded, np.pad(scheme.table, (0, 2**bits - count)))


@names
def test_a_table_equal_to_a_named_one_has_its_name(name):
    table, group = Scheme(name).table, CODEBOOKS[name].group
    assert str(Scheme(text_of(table, f",group={group}"))) == name
    assert Scheme(text_of(table)) == Scheme(f"{name}:scale=none")
    assert Scheme(text_of(table[::-1], f",group={group}")) != Scheme(name)


def test_an_entry_is_rounded_to_float32_once():
    just_over_a_tie = "1.00000005960464477539062500000001"
    assert Scheme(f"codebook:table=({just_over_a_tie})").table[0] == 1 + 2**-23


@pytest.mark.parametrize("kind", KINDS)
def test_any_table_survives_its_texts(rng, kind):
    for _ in range(5):
        scheme = Scheme(str(Recipe(random_table(rng, kind))))
        for again in (Scheme(str(scheme)), Scheme(scheme.expansion), copy.deepcopy(scheme)):
            assert again == scheme
            assert_same(again.table, scheme.table)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("codebook", "table"),
        ("codebook:table=()", "table"),
        ("codebook:table=1", "table"),
        ("codebook:table=(1,,2)", "table"),
        ("codebook:table=(1,2", "table|parenthes"),
        ("codebook:table=(1,nan)", "(?i)nan"),
        ("codebook:table=(1,-inf)", "inf"),
        ("codebook:table=(1,1e39)", "1e39"),
        ("codebook:table=(1,two)", "two"),
        ("codebook:table=(0,-0)", "zero"),
        ("codebook:table=(-3e38,3e38)", "apart"),
        pytest.param(text_of(range(257)), "256", id="257 entries"),
        ("e4m3:table=(1,2)", "table"),
        ("nf4:rounding=odd", "odd"),
        ("nf4:rounding=offset_half_up", "offset_half_up"),
        ("nf4:overflow=wrap", "wrap"),
        ("nf4:overflow=nan", "nan"),
        ("nf4:scale=minmax", "minmax"),
        ("nf4:scale=pow2_even", "pow2_even"),
        ("udynamic8:scale=signed_max", "signed_max"),
        ("codebook:table=(0,1),scale=2,zero_point=1", "zero_point"),
        ("int8:scale_format=(codebook:table=(-1,0))", "positive"),
    ],
)
def test_a_bad_codebook_gets_one_line(text, message):
    with pytest.raises(ValueError, match=message) as caught:
        Scheme(text)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("text", STORED)
def test_a_packed_tensor_survives_files_pickles_and_its_parts(rng, tmp_path, text):
    x = rng.standard_normal((7, 131), np.float32)
    quantized = roundel.quantize(x, text)
    assert_same(quantized.dequantize(), roundel.round(x, text))
    roundel.save(tmp_path / "x.safetensors", {"x": quantized})
    assert roundel.load(tmp_path / "x.safetensors")["x"] == quantized
    assert pickle.loads(pickle.dumps(quantized)) == quantized
    parts = {"scales": quantized.scales, "outer_scales": quantized.outer_scales}
    assert Quantized.from_parts(text, x.shape, quantized.data, **parts) == quantized
    assert Quantized.from_parts(text, x.shape, codes=quantized.codes, **parts) == quantized


def test_a_scale_that_is_not_in_its_table_is_refused():
    text = "int8:scale_format=(codebook:table=(1,2))"
    with pytest.raises(ValueError, match=r"1\.5"):
        Quantized.from_parts(text, 2, codes=[1, 2], scales=1.5)


@pytest.mark.parametrize("text", ["nf4", "dynamic8:rounding=up", pytest.param(LONG, id="long")])
def test_a_lowered_model_trains_and_reports(text):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(40, 8, bias=False), torch.randn(3, 40)
    weight = torch.from_numpy(roundel.round(layer.weight.detach().numpy(), text))
    model = lower(torch.nn.Sequential(layer), weights=text)
    with Report(model) as report:
        y = model(x)
        y.sum().backward()
    assert torch.equal(y, torch.nn.functional.linear(x, weight))
    assert [row.scheme for row in report.rows()] == [str(Scheme(text))]
    assert max(map(len, str(report).splitlines())) < 200


@pytest.mark.parametrize(
    ("text", "values", "kept"),
    [
        ("codebook:table=(-1,0,2)", [-1.01, -1, 2, 2.01, torch.inf, torch.nan], [0, 1, 1, 0, 0, 1]),
        ("nf4", [-3.0, 3.0, 0.1], [1, 1, 1]),
        ("dynamic8", [-3.0, 3.0, -2.9], [0, 1, 1]),
        ("udynamic8", [-0.1, 3.0, -0.0], [0, 1, 1]),
        ("codebook:table=(1,2),group=tensor", [0.0, 0.0], [1, 1]),
    ],
)
def test_a_value_past_either_end_is_clipped(text, values, kept):
    x = torch.tensor(values, requires_grad=True)
    Quantizer(text, zero_clipped_gradient=True)(x).backward(torch.ones_like(x))
    assert x.grad.tolist() == kept


def test_a_codebook_is_no_accumulator():
    with pytest.raises(ValueError, match="codebook"):
        rounded_matmul(torch.ones(2, 2), torch.ones(2, 2), accumulator="nf4:scale=none")
