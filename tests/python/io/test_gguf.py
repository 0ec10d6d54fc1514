"""GGUF files, written and read back by the gguf package."""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import roundel
from oracle.bits import assert_same
from roundel.cli import main
from roundel.io.formats.gguf_types import block_types

FLOATS = {
    "token_embd.weight": (Type.F16, (10, 64)),
    "blk.0.attn_q.weight": (Type.F32, (3, 96)),
    "blk.0.ffn_up_exps.weight": (Type.BF16, (2, 3, 32)),
}
KEPT = {
    "blk.0.attn_norm.weight": (Type.F32, (64,)),
    "blk.0.ffn_gate_inp.weight": (Type.F32, (2, 32)),
    "blk.0.ragged.weight": (Type.F16, (3, 33)),
    "blk.0.ssm_a": (Type.F32, (2, 32)),
    "blk.0.attn_k.weight": (Type.TQ2_0, (3, 256)),
}
BLOCKS = {
    kind.name: (kind, (3, 64))
    for kind in (Type.Q8_0, Type.Q5_1, Type.Q5_0, Type.Q4_1, Type.Q4_0, Type.MXFP4)
}


def write(path, tensors, file_type=True, **options):
    """Write random tensors, and return what the package decodes them to."""
    rng, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "llama", **options)
    writer.add_custom_alignment(64)
    if file_type:
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_token_list([b"a", b"\xff", "é".encode()])
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_float64("tenth", 0.1)
    values = {}
    for name, (kind, shape) in tensors.items():
        data = gguf.quantize(rng.standard_normal(shape, np.float32), kind)
        writer.add_tensor(name, data, raw_dtype=kind)
        values[name] = gguf.dequantize(data, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def pairs_of(path):
    fields = list(gguf.GGUFReader(path).fields.values())[3:]
    return {field.name: b"".join(part.tobytes() for part in field.parts) for field in fields}


@pytest.fixture(autouse=True)
def _in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        assert main(line.split()) == status
        return "".join(capsys.readouterr())

    return run


def test_load():
    values = write("m.gguf", FLOATS | KEPT | BLOCKS)
    loaded = roundel.load("m.gguf")
    assert [loaded[name].dtype for name in FLOATS] == [np.float16, np.float32, ml_dtypes.bfloat16]
    for name in FLOATS | KEPT:
        assert_same(loaded[name].astype(np.float32), values[name])
    for name in BLOCKS:
        assert loaded[name].scheme == roundel.Scheme(name)
        assert_same(loaded[name].dequantize(), values[name])


def test_every_block_type_has_a_file_type():
    assert set(BLOCKS) <= set(block_types())
    assert {row.file_type for row in block_types().values()} <= set(gguf.LlamaFileType.__members__)


@pytest.mark.parametrize("name", BLOCKS)
def test_products_and_layouts_of_loaded_blocks(rng, name):
    write("m.gguf", BLOCKS)
    blocks, x = roundel.load("m.gguf")[name], rng.standard_normal((2, 64), np.float32)
    native = blocks.to_layout("native")
    assert native.to_layout("gguf") == blocks
    assert_same(roundel.matmul(x, blocks), roundel.matmul(x, native))


@pytest.mark.parametrize(
    ("scheme", "kind", "file_type"),
    [
        ("q8_0", Type.Q8_0, 7),
        ("q4_0", Type.Q4_0, 2),
        ("mxfp4", Type.MXFP4, 38),
        ("q4_0:scale=mse,symmetric=false", Type.Q4_0, 2),
    ],
)
@pytest.mark.parametrize("had_file_type", [True, False])
def test_requantize(run, scheme, kind, file_type, had_file_type):
    values = write("m.gguf", KEPT | FLOATS, had_file_type)
    assert "Quantized 3 of 8 tensors" in run(f"quantize m.gguf -s {scheme} -o out.gguf")
    before, after, loaded = tensors_of("m.gguf"), tensors_of("out.gguf"), roundel.load("m.gguf")
    assert list(after) == list(before)
    assert all(tensor.data_offset % 64 == 0 for tensor in after.values())
    for name in KEPT:
        assert after[name].tensor_type == before[name].tensor_type
        assert_same(np.array(after[name].data), np.array(before[name].data))
    for name in FLOATS:
        own, text = (Type.Q8_0, "q8_0") if name == "token_embd.weight" else (kind, scheme)
        assert after[name].tensor_type == own
        expected = roundel.quantize(loaded[name], text).dequantize(np.float32)
        # ggml's MXFP4 has no -0, which adding 0 removes.
        assert_same(gguf.dequantize(np.array(after[name].data), own) + 0, expected + 0)
        if text in ("q8_0", "q4_0"):
            assert after[name].data.tobytes() == gguf.quantize(values[name], own).tobytes()

    fields = gguf.GGUFReader("out.gguf").fields
    assert fields["general.file_type"].contents() == file_type
    assert fields["general.quantization_version"].contents() == 2
    old, new = pairs_of("m.gguf"), pairs_of("out.gguf")
    for pairs in old, new:
        pairs.pop("general.file_type", None)
        pairs.pop("roundel.checksums", None)
        pairs.pop("general.quantization_version", None)
    assert list(new.items()) == list(old.items())


@pytest.mark.parametrize("output", ["out.gguf", "out.safetensors"])
def test_dequantize(run, output):
    values = write("m.gguf", KEPT | BLOCKS)
    assert "Dequantized 7 of 11 tensors" in run(f"dequantize m.gguf -o {output}")
    loaded = roundel.load(output)
    for name, expected in values.items():
        assert_same(loaded[name].astype(np.float32), expected)
    if output.endswith("gguf"):
        assert {tensor.tensor_type for tensor in tensors_of(output).values()} == {0, 1}
        assert gguf.GGUFReader(output).fields["general.file_type"].contents() == 0


def test_a_quantized_file_must_be_dequantized_first(run):
    write("m.gguf", FLOATS | KEPT)
    run("quantize m.gguf -s q5_1 -o small.gguf")
    assert "run roundel dequantize" in run("quantize small.gguf -s q4_1 -o out.gguf", 1)


def test_quantize_to_safetensors(run):
    values = write("m.gguf", FLOATS | KEPT)
    run("quantize m.gguf -s nf4 -o out.safetensors")
    loaded = roundel.load("out.safetensors")
    assert loaded["blk.0.attn_q.weight"] == roundel.quantize(values["blk.0.attn_q.weight"], "nf4")
    assert_same(loaded["blk.0.attn_k.weight"], values["blk.0.attn_k.weight"])


def test_inspect_and_compare(run):
    write("m.gguf", FLOATS | KEPT | BLOCKS)
    report = json.loads(run("inspect m.gguf --json"))
    sizes = {name: tensor.n_bytes for name, tensor in tensors_of("m.gguf").items()}
    assert {tensor["name"]: tensor["bytes"] for tensor in report["tensors"]} == sizes
    text = run("inspect m.gguf")
    for part in ("TQ2_0", "(7 quantized)", "architecture: llama", "tokens: [array of 3]", "h: 0.1"):
        assert part in text
    assert "mxfp4" in run("compare m.gguf -s mxfp4")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m.gguf -s nf4 -o out.gguf", "a GGUF file cannot hold nf4; use mxfp4, q8_0"),
        ("m.gguf -s q8_0 --include *norm* -o out.gguf", "matches no"),
        ("m.gguf -s q8_0 --force -o m.gguf", "is the input"),
        ("m.npy -s q8_0 -o out.gguf", "m.npy: is not a GGUF file"),
    ],
)
def test_refusals_write_nothing(run, tmp_path, line, message):
    write("m.gguf", FLOATS | KEPT)
    np.save("m.npy", np.ones((2, 32)))
    assert message in run(f"quantize {line}", 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.gguf", "m.npy"]


@pytest.mark.parametrize("options", ["gguf -o out.safetensors", "native -o out.gguf"])
def test_the_layout_must_suit_the_name(run, options):
    write("m.gguf", FLOATS)
    assert "end in .gguf" in run(f"quantize m.gguf -s q8_0 --layout {options}", 2)
    run("quantize m.gguf -s q8_0 --layout gguf -o out.gguf")


def test_a_type_that_the_package_cannot_decode_is_named(monkeypatch):
    write("m.gguf", KEPT)
    monkeypatch.delitem(gguf.quants._type_traits, Type.TQ2_0)
    with pytest.raises(ValueError, match=r"'blk\.0\.attn_k\.weight' has type TQ2_0"):
        roundel.load("m.gguf")


def test_damage_is_reported():
    write("m.gguf", BLOCKS)
    whole = Path("m.gguf").read_bytes()
    length = whole.index(b"nested") + 14
    endless = whole[:length] + b"\xff" * 7 + whole[length + 7 :]
    for data in endless, *(whole[:size] for size in range(4, len(whole) - 64, 11)):
        Path("bad.gguf").write_bytes(data)
        with pytest.raises(ValueError, match=r"bad\.gguf: truncated, damaged"):
            roundel.load("bad.gguf")


@pytest.mark.parametrize(
    ("after", "skipped", "new", "cause"),
    [
        (b"GGUF", 0, b"\4", "version 4"),
        (b"general.alignment", 4, b"\x30", "must be a power of two"),
        (b"general.alignment", 0, b"\5", "in a uint32"),
        (b"tenth", 0, b"\x63", "no value type 99"),
        (b"Q4_0", -4, b"Q8", "have the same name"),
        (b"Q4_0", -4, b"\xff", "not valid UTF-8"),
        (b"Q4_0", 4, b"\x21", "not whole Q4_0 blocks of 32"),
        (b"Q4_0", 20, b"\xc8", "type 200"),
        (b"Q4_0", 24, b"\xff" * 8, "ends before its tensors"),
    ],
)
def test_a_damaged_field_is_named(after, skipped, new, cause):
    write("m.gguf", BLOCKS)
    whole = Path("m.gguf").read_bytes()
    at = whole.index(after) + len(after) + skipped
    Path("m.gguf").write_bytes(whole[:at] + new + whole[at + len(new) :])
    with pytest.raises(ValueError, match=cause):
        roundel.load("m.gguf")


def test_big_endian_is_refused():
    write("m.gguf", FLOATS, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(ValueError, match="big-endian"):
        roundel.load("m.gguf")


def test_a_missing_package_is_named(run, monkeypatch):
    write("m.gguf", FLOATS)
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert "pip install 'roundel[gguf]'" in run("inspect m.gguf", 1)


def write_split():
    rng, writer = np.random.default_rng(0), gguf.GGUFWriter("m.gguf", "llama", split_max_tensors=2)
    writer.add_token_list([b"a"])
    values = {f"blk.{i}.ffn_up.weight": rng.standard_normal((2, 32), np.float32) for i in range(5)}
    for name, array in values.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values, sorted(Path().glob("m-*"))


@pytest.mark.parametrize("part", [0, 2])
def test_a_part_of_a_split_file_stands_for_the_model(run, part):
    values, parts = write_split()
    assert "Left out" not in run(f"quantize {parts[part]} -s q8_0 -o out.gguf")
    expected = {name: gguf.quantize(x, Type.Q8_0).tobytes() for name, x in values.items()}
    assert {name: t.data.tobytes() for name, t in tensors_of("out.gguf").items()} == expected
    assert "tokenizer.ggml.tokens" in pairs_of("out.gguf")
    assert not [key for key in pairs_of("out.gguf") if key.startswith("split.")]
    assert "is the input" in run(f"quantize {parts[part]} -s q8_0 -f -o {parts[1]}", 1)
    assert "Left out: tokenizer.ggml.tokens" in run(f"quantize {parts[part]} -s nf4 -o out")


def test_a_split_file_must_be_whole(run):
    _, parts = write_split()
    parts[1].write_bytes(parts[2].read_bytes())
    assert f"{parts[1]}: is not part 2" in run(f"inspect {parts[0]}", 1)
    parts[1].unlink()
    assert f"{parts[1]}: No such file" in run(f"inspect {parts[0]}", 1)
    assert "NAME-00001-of-00003.gguf" in run(f"inspect {parts[0].rename('m.gguf')}", 1)


def test_changed_data_is_noticed_unless_another_tool_wrote_it(run):
    write("m.gguf", FLOATS)
    run("quantize m.gguf -s q8_0 -o q.gguf")
    run("dequantize q.gguf -o d.gguf")
    tensor = gguf.GGUFReader("d.gguf", "r+").tensors[1]
    tensor.data[0, 0] += 1
    with pytest.raises(ValueError, match=r"d\.gguf is damaged: 'blk\.0\.attn_q\.weight'"):
        roundel.load("d.gguf")
    # llama-quantize copies all metadata, and then sets the file's type, which moves to the end.
    content, reader = Path("d.gguf").read_bytes(), gguf.GGUFReader("d.gguf")
    field, end = reader.fields["general.file_type"], reader.tensors[0].field.offset
    start, stop = field.offset, field.offset + sum(part.nbytes for part in field.parts)
    moved = content[:start] + content[stop:end] + content[start:stop] + content[end:]
    Path("theirs.gguf").write_bytes(moved)
    assert_same(roundel.load("theirs.gguf")[tensor.name], np.array(tensor.data))
    assert "not known as an output" in run("dequantize q.gguf -o theirs.gguf --force", 1)
