"""The commands, run in this process on small files."""

import json
import math
import os
import re
import shlex
from pathlib import Path
from unittest.mock import ANY

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import roundel
from roundel.cli import main

MODEL = "model.safetensors"
OUT = "out.safetensors"
HOSTILE = "[/bold] [red]:smile: $\\frac$ \x1b[2J\n\u202e"


@pytest.fixture(autouse=True)
def tensors(tmp_path, monkeypatch):
    """Work in an empty directory that holds one model."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)
    generator = np.random.default_rng(0)
    content = {
        "embed.weight": generator.standard_t(2, (8, 64)).astype(np.float32),
        "layer.weight": generator.standard_normal((4, 96)).astype(ml_dtypes.bfloat16),
        "layer.bias": generator.standard_normal(4).astype(np.float32),
        "positions": np.arange(6).reshape(2, 3),
        "mask": np.eye(2, dtype=bool),
        "empty": np.zeros((0, 3), np.float32),
        "temperature": np.array(0.7),
    }
    safetensors.numpy.save_file(content, MODEL, {"format": "pt", "author": "é"})
    return content


@pytest.fixture
def fail(capsys):
    def one_line(line):
        before = snapshot()
        status = main(shlex.split(line))
        output = capsys.readouterr()
        assert status in (1, 2)
        assert output.out == ""
        assert re.fullmatch(r"roundel: error: [^\n]+\n", output.err)
        assert snapshot() == before
        return output.err

    return one_line


def snapshot(folder="."):
    paths = Path(folder).rglob("*")
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in paths}


def rows(table):
    return [line.split() for line in table.splitlines()]


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def quantized_names(path):
    loaded = roundel.load(path)
    return [name for name, tensor in loaded.items() if isinstance(tensor, roundel.Quantized)]


@pytest.fixture
def sharded(tensors):
    folder = Path("big")
    (folder / "1_Pooling").mkdir(parents=True)
    weight_map = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        part = {name: tensors[name] for name in tensors if weight_map[name] == file}
        safetensors.numpy.save_file(part, folder / file, {"format": "pt"})
    index = {"metadata": {"total_size": 1, "total_parameters": 7}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for name in ("config.json", "vocab.txt", "1_Pooling/config.json", "pytorch_model.bin"):
        (folder / name).write_bytes(b"\xef\xbb\xbf{}\r\n")
    return folder


def test_formats_lists_every_name_within_80_columns(run):
    table = run("formats")
    assert {row[0] for row in rows(table) if row} >= set(roundel.Scheme.names())
    assert ["e4m3", "8", "4", "448", "2^-9", "nan", "-0"] in rows(table)
    assert max(map(len, table.splitlines())) <= 80


def test_formats_describes_one_scheme(run):
    facts = [" ".join(row) for row in rows(run("formats e5m2") + run("formats mxfp4"))]
    assert "range -57344 to 57344" in facts
    assert "infinity code 0x7c" in facts
    assert "least normal 2^-14 = 6.103515625e-05" in facts
    assert "bits per value 4.25" in facts
    assert "values -6 -4 -3 -2 -1.5 -1 -0.5 0 0.5 1 1.5 2 3 4 6" in facts
    assert "-inf to inf" in run("formats fixed:wl=4,fl=2,clamp=false")
    assert ["offset", "format", "fp16"] in rows(run("formats q4_1"))


def test_formats_describes_a_codebook(run):
    assert ["nf4", "4.5", "1", "0.0795803", "flat64"] in rows(run("formats"))
    facts = [" ".join(row) for row in rows(run("formats 'codebook:table=(-0.1, -2, 0)'"))]
    assert "element codebook, 2 bits" in facts
    assert "least positive none" in facts
    assert "entries by code -0.1 -2 0" in facts


def test_round_to_a_codebook(run):
    assert rows(run("round 'codebook:table=(1,-0.5,0)' -0.4 7 nan"))[2:] == [
        ["-0.4", "0x1", "01", "-0.5", "-0.1"],
        ["7", "0x0", "00", "1.0", "-6"],
        ["nan", "none", "nan"],
    ]


def test_a_long_codebook_is_abridged_in_tables_and_whole_in_json(run, tensors):
    text = f"codebook:table=({','.join(map(str, range(-100, 100)))}),group=row"
    scheme = roundel.Scheme(text)
    for line in (
        f"quantize {MODEL} -s '{text}' -o {OUT}",
        f"inspect {OUT}",
        f"compare {MODEL} -s nf4 -s '{text}'",
    ):
        assert "codebook:table=(-100,...198 more...,99),group=row" in run(line)
    listed = strict_json(run(f"inspect {OUT} --json"))["tensors"]
    assert {tensor["scheme"] for tensor in listed} == {None, str(scheme)}
    assert roundel.load(OUT)["embed.weight"] == roundel.quantize(tensors["embed.weight"], scheme)


def test_round_shows_code_value_and_error(run):
    assert rows(run("round e4m3 0.3 -1e-3 1000 -inf nan -0 -2^-9 0x1.8p1"))[2:] == [
        ["0.3", "0x2a", "00101010", "0.3125", "0.0125"],
        ["-1e-3", "0x81", "10000001", "-0.001953125", "-0.000953"],
        ["1000", "0x7e", "01111110", "448.0", "-552"],
        ["-inf", "0xfe", "11111110", "-448.0"],
        ["nan", "0x7f", "01111111", "nan"],
        ["-0", "0x80", "10000000", "-0.0", "0"],
        ["-2^-9", "0x81", "10000001", "-0.001953125", "0"],
        ["0x1.8p1", "0x44", "01000100", "3.0", "0"],
    ]


def test_round_reads_float64_and_shares_scales(run):
    assert rows(run(f"round bf16 {1 + 2**-8 + 2**-40}"))[2][3] == "1.0078125"
    table = rows(run("round int4 14 -3.9"))
    assert [row[1:4] for row in table[2:]] == [["0x7", "0111", "14.0"], ["0xe", "1110", "-4.0"]]


def test_round_shows_values_that_have_no_code(run):
    table = rows(run("round e2m1 nan 1"))
    assert table[2:] == [["nan", "none", "nan"], ["1", "0x2", "0010", "1.0", "0"]]
    assert rows(run("round fixed:wl=4,fl=0,clamp=false 99"))[2] == ["99", "none", "99.0", "0"]


def test_round_repeats_for_a_seed(run):
    line = "round e2m1:rounding=stochastic" + " 1.25" * 40
    assert run(line) == run(line + " --seed 0") != run(line + " --seed 1")


def test_quantize_then_dequantize(run, tensors):
    assert "2 of 7 tensors" in run(f"quantize {MODEL} -s mxfp4 -o {OUT}")
    assert quantized_names(OUT) == ["embed.weight", "layer.weight"]
    run(f"dequantize {OUT} -o back.safetensors")
    back = safetensors.numpy.load_file("back.safetensors")
    assert back.keys() == tensors.keys()
    for name, array in tensors.items():
        scheme = {"embed.weight": "q8_0", "layer.weight": "mxfp4"}.get(name)
        expected = roundel.round(array, scheme) if scheme else array
        assert (back[name].dtype, back[name].shape) == (array.dtype, array.shape)
        assert back[name].tobytes() == expected.tobytes()
    with safetensors.safe_open("back.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "pt", "author": "é", "roundel.checksums": ANY}


def test_dequantize_to_another_dtype(run):
    run(f"quantize {MODEL} -s int8 -o {OUT}")
    run(f"dequantize {OUT} -o back.safetensors --dtype float16")
    back = safetensors.numpy.load_file("back.safetensors")
    assert (back["layer.weight"].dtype, back["layer.bias"].dtype) == (np.float16, np.float32)


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ("--exclude 'embed*'", ["layer.weight"]),
        ("--include 'layer.*'", ["layer.bias", "layer.weight"]),
        ("--include '*' --exclude '*.weight' --exclude layer.bias", ["temperature"]),
    ],
)
def test_patterns(run, patterns, expected):
    run(f"quantize {MODEL} -s int8 -o {OUT} {patterns}")
    assert quantized_names(OUT) == expected


def test_a_second_pass_adds_another_scheme(run, fail):
    run(f"quantize {MODEL} -s int8 -o first.safetensors --include 'embed*'")
    run(f"quantize first.safetensors -s mxfp4 -o {OUT}")
    report = strict_json(run(f"inspect {OUT} --json"))
    schemes = {tensor["name"]: tensor["scheme"] for tensor in report["tensors"] if tensor["scheme"]}
    assert schemes == {"embed.weight": "int8:group=row", "layer.weight": "mxfp4"}
    assert "no unquantized float tensor of rank 2" in fail(f"compare {OUT}")


def test_a_lone_vector_is_taken(run):
    np.save("v.npy", np.arange(5, dtype=">f8"))
    run(f"quantize v.npy -s e4m3 -o {OUT}")
    assert roundel.load(OUT)["v"].dequantize().tolist() == [0, 1, 2, 3, 4]


def test_stochastic_output_depends_only_on_seed_and_name(run):
    same = np.full((4, 64), 1.25, np.float32)
    np.savez("both.npz", a=same, b=same)
    np.savez("one.npz", b=same)
    for number, line in enumerate(["both.npz", "one.npz", "one.npz --seed 1"]):
        run(f"quantize {line} -s e2m1:rounding=stochastic --include '*' -o {number}.safetensors")
    both, one, reseeded = (roundel.load(f"{number}.safetensors") for number in range(3))
    assert both["a"] != both["b"] == one["b"] != reseeded["b"]


def test_a_directory_gives_a_directory(run, sharded, tensors):
    run("quantize big -s e4m3 -o small")
    run("dequantize small -o back")
    original = snapshot(sharded)
    del original["pytorch_model.bin"]
    for folder in (Path("small"), Path("back")):
        assert snapshot(folder).keys() == original.keys()
        assert (folder / "1_Pooling/config.json").read_bytes() == original["config.json"]
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        files = {p.name: safetensors.numpy.load_file(p) for p in folder.glob("*.safetensors")}
        assert index["weight_map"] == {name: file for file in files for name in files[file]}
        size = sum(array.nbytes for file in files.values() for array in file.values())
        assert index["metadata"] == {"total_size": size, "total_parameters": 7}
    expected = roundel.round(tensors["embed.weight"], "e4m3")
    assert roundel.load("back")["embed.weight"].tobytes() == expected.tobytes()


def test_shards_merge_into_one_file(run, fail, sharded, tensors):
    run(f"quantize big -s e4m3 -o {OUT}")
    assert roundel.load(OUT).keys() == tensors.keys()
    part = sharded / "part-0.safetensors"
    roundel.save(part, roundel.load(part), {"format": "np"})
    assert "disagree on metadata 'format'" in fail(f"quantize big -s e4m3 -o {OUT} --force")


@pytest.mark.parametrize(("source", "output"), [(MODEL, OUT), ("big", "small")])
def test_only_force_replaces(run, fail, sharded, source, output):
    run(f"quantize {source} -s e4m3 -o {output}")
    assert "pass --force" in fail(f"quantize {source} -s int4 -o {output}")
    run(f"quantize {source} -s int4 -o {output} --force")
    assert str(roundel.load(output)["layer.weight"].scheme) == "int4:group=32,scale_format=(fp16)"
    assert sorted(os.listdir()) == sorted(["big", MODEL, output])


def test_force_never_deletes_other_work(run, fail, sharded):
    Path("small").mkdir()
    run("quantize big -s e4m3 -o small")
    Path("small/thesis.tex").write_text("years of work")
    assert "thesis.tex, which would be lost" in fail("quantize big -s e4m3 -o small --force")
    assert "working directory" in fail("quantize big -s e4m3 -o . --force")
    assert "is the input" in fail("quantize big -s e4m3 -o big --force")
    assert "is the input" in fail("quantize big -s e4m3 -o big/part-0.safetensors --force")


@pytest.mark.parametrize("output", [OUT, "small"])
def test_a_refused_tensor_is_named_and_the_old_output_stays(run, fail, sharded, output):
    run(f"quantize big -s e2m1 -o {output}")
    part = roundel.load(sharded / "part-1.safetensors")
    part["layer.weight"][3, 5] = np.nan
    roundel.save(sharded / "part-1.safetensors", part, {"format": "pt"})
    assert "tensor 'layer.weight'" in fail(f"quantize big -s e2m1 -o {output} --force")
    assert "tensor 'layer.weight' under e2m1" in fail("compare big -s e2m1")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("frobnicate", "invalid choice"),
        ("round e4m3", "required: VALUE"),
        ("round e4m3 1,5", "'1,5' is not a number"),
        ("round e4m3 1e999", "beyond the range of float64"),
        ("round e4m3 1 --seed -1", "'-1' is not an integer"),
        ("formats mxpf4", "mxfp4"),
        ("inspect ''", "empty"),
        ("inspect modle.safetensors", "modle.safetensors: No such file"),
        ("inspect ./gone/model", "gone/model: No such file"),
        (f"quantize {MODEL} -s nvpf4 -o {OUT}", "nvfp4"),
        (f"quantize {MODEL} -s int8:group=axis2 -o {OUT}", "tensor 'embed.weight'"),
        (f"quantize {MODEL} -s fixed:wl=8,fl=4,clamp=false -o {OUT}", "clamp"),
        (f"quantize {MODEL} -s int8 -o {OUT} --include weight", "try '*weight*'"),
        (f"quantize {MODEL} -s int8 -o {OUT} --include positions", "matches no unquantized float"),
        (f"quantize {MODEL} -s int8 -o {OUT} --exclude lm_head", "'lm_head' matches no tensor"),
        (f"quantize {MODEL} -s int8 -o {OUT} --exclude '*'", "leaves no tensor"),
        (f"quantize {MODEL} -s int8 -o gone/{OUT}", "gone: No such directory"),
        (f"quantize {MODEL} -s int8 -o out.npz", "cannot end .npz"),
        (f"quantize {MODEL} -s int8 -o .", "Is a directory"),
        (f"quantize {MODEL} -s int8 -o {MODEL} --force", "is the input"),
        (f"dequantize {MODEL} -o {OUT}", "no tensor that Roundel quantized"),
        (f"compare {MODEL} --plot plot.doc", ".png, .svg, .pdf"),
    ],
)
def test_errors_take_one_line_and_change_nothing(fail, line, message):
    assert message in fail(line)


def test_compare_agrees_with_the_files_that_quantize_writes(run, tensors):
    scheme = "int4:group=32,rounding=stochastic"
    report = strict_json(run(f"compare {MODEL} -s {scheme} --seed 5 --json"))
    run(f"quantize {MODEL} -s {scheme} --seed 5 --include '*.weight' -o {OUT}")
    loaded = roundel.load(OUT)
    exact = {name: tensors[name].astype(np.float64) for name in quantized_names(OUT)}
    errors = {name: loaded[name].dequantize().astype(np.float64) - exact[name] for name in exact}

    def decibels(*names):
        signal, noise = (sum(np.sum(of[name] ** 2) for name in names) for of in (exact, errors))
        return 10 * math.log10(signal / noise)

    (result,) = report["results"]
    assert (report["tensors"], report["weights"], report["bytes"]) == (2, 896, 2816)
    assert (result["bits_per_weight"], result["bytes"]) == (5, 560)
    assert result["max_error"] == max(np.abs(error).max() for error in errors.values())
    assert result["worst_tensor"] == min(exact, key=decibels)
    # NumPy adds the same float64 terms in another order.
    assert result["sqnr_db"] == pytest.approx(decibels(*exact), rel=1e-12)
    assert result["worst_sqnr_db"] == pytest.approx(min(map(decibels, exact)), rel=1e-12)


def test_speed_is_source_bytes_over_the_best_time(run, monkeypatch):
    clock = iter([0, 4e-6, 0, 1e-6, 0, 2e-6] * 2)
    monkeypatch.setattr("roundel.cli.measuring.measure.perf_counter", lambda: next(clock))
    (result,) = strict_json(run(f"compare {MODEL} -s e4m3 --json"))["results"]
    assert result["gb_per_second"] == 2816 / 2e-6 / 1e9


def test_compare_reports_exact_and_non_finite_results(run):
    np.save("w.npy", np.array([[1e6, 1]], np.float32))
    report = strict_json(run("compare w.npy -s fp32 -s fp16 -s float32 --json"))
    figures = [(result["sqnr_db"], result["not_finite"]) for result in report["results"]]
    assert figures == [(None, 0), (None, 1)]
    assert "exact" in run("compare w.npy -s fp32")
    table = run("compare w.npy -s fp16")
    assert "exact" not in table
    assert "1 value that came out NaN or infinite" in table


def test_tables_fit_80_columns_and_lose_nothing(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    roundel.save(MODEL, {"Z" * 150: np.linspace(0, 1, 64, dtype=np.float32).reshape(2, 32)})
    for line, times in [(f"compare {MODEL} -s mxfp4 -s q8_0", 2), (f"inspect {MODEL}", 1)]:
        table = run(line)
        assert max(map(len, table.splitlines())) <= 80
        assert table.count("Z") == 150 * times
        assert "…" not in table


@pytest.mark.parametrize(
    ("suffix", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")]
)
def test_plot(run, fail, suffix, start):
    # As mathematics this title would not parse, and the font lacks its last letter.
    Path(MODEL).rename("$\\oops$ 模.safetensors")
    line = f"compare '$\\oops$ 模.safetensors' -s mxfp4 -s fp32 --plot error.{suffix}"
    run(line)
    assert Path(f"error.{suffix}").read_bytes().startswith(start)
    assert "pass --force" in fail(line)


def test_plot_without_matplotlib(fail, monkeypatch):
    monkeypatch.setattr("roundel.cli.measuring.plot.find_spec", lambda _: None)
    assert "needs matplotlib" in fail(f"compare {MODEL} --plot error.png")


def test_inspect(run):
    run(f"quantize {MODEL} -s mxfp4 -o {OUT}")
    table = run(f"inspect {OUT}")
    assert ["layer.weight", "4x96", "mxfp4", "4.25", "204", "B"] in rows(table)
    assert ["temperature", "scalar", "float64", "64.00", "8", "B"] in rows(table)
    assert "7 tensors (2 quantized) in 1 file" in table
    assert "metadata author: é" in table


def test_names_stay_text(run, fail):
    roundel.save(MODEL, {HOSTILE: np.array([[0.3, np.nan]])}, {HOSTILE: HOSTILE})
    shown = r"[/bold] [red]:smile: $\frac$ \x1b[2J\n\u202e"
    assert run(f"inspect {MODEL}").count(shown) == 3
    assert shown in run(f"compare {MODEL} -s e4m3")
    assert "\x1b" not in fail(f"compare {MODEL} -s e2m1")
    assert strict_json(run(f"inspect {MODEL} --json"))["tensors"][0]["name"] == HOSTILE


def test_quantize_refuses_a_second_scheme(fail):
    assert "one scheme" in fail(f"quantize {MODEL} -s mxfp4 -s int8 -o {OUT}")


@pytest.mark.parametrize(("output", "mode"), [(OUT, 0o600), ("out", 0o700)])
def test_a_replaced_output_keeps_its_permissions(run, output, mode):
    Path("model").mkdir()
    Path(MODEL).rename(Path("model", MODEL))
    run(f"quantize model -s mxfp4 -o {output}")
    Path(output).chmod(mode)
    run(f"quantize model -s int8 -o {output} --force")
    assert Path(output).stat().st_mode & 0o777 == mode


def test_a_trailing_slash_never_names_a_file(fail):
    assert "new/ names a directory" in fail(f"quantize {MODEL} -s mxfp4 -o new/")
