"""`roundel run`, and `roundel inspect` on an int8 model."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import roundel
from roundel.cli import main
from support.small_int8 import classifier, classify, images, sum_and_join


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """Work in a directory that holds two models and their inputs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)
    model = classifier()
    model.save("net.rdl")
    sum_and_join(("a", "b", "file", "[red]\x1b[2J")).save("pair.rdl")
    np.save("x.npy", images(3))
    np.savez("x.npz", images(3).astype(np.float64))
    np.savez("labelled.npz", labels=np.arange(3), photos=images(3))
    np.savez("pair.npz", b=[[10.0, 20.0]], a=[[1.0, 2.0]], labels=[1])
    np.save("bytes.npy", np.zeros((1, 3, 6, 5), np.uint8))
    np.save("nan.npy", images(1) * np.nan)
    np.save("one.npy", images(1)[0])
    Path("empty.npy").touch()
    return model


@pytest.mark.parametrize("source", ["x.npy", "x.npz", "labelled.npz"])
def test_one_input(run, model, source):
    expected = classify(model, images(3))[1]
    assert run(f"run net.rdl {source} -o y.npy") == "Wrote 1 output for 3 samples to y.npy\n"
    run(f"run net.rdl {source} -o y.npy --force")
    run(f"run net.rdl {source} -o y.npz")
    with np.load("y.npz") as archive:
        for result in (
            np.load("y.npy"),
            np.load("y.npy", "r"),
            roundel.load("y.npy")["y"],
            archive["logits"],
        ):
            assert np.array_equal(result, expected)


def test_inputs_and_outputs_go_by_name(run):
    run("run pair.rdl pair.npz -o y.npz")
    with np.load("y.npz") as archive:
        results = {name: array.tolist() for name, array in archive.items()}
    assert results == {"file": [[11, 22]], "[red]\x1b[2J": [[1, 2, 10, 20]]}


def test_profile(run):
    lines = run("run net.rdl x.npy --profile").splitlines()
    rows = {line.split()[0]: line.split() for line in lines[2:-2]}
    assert rows["conv"][1:-2] == ["convolution", "(N,", "8,", "4,", "4)"]
    shares = [float(row[-1].rstrip("%")) for row in rows.values()]
    assert abs(sum(shares) - 100) <= 0.05 * len(shares)  # Each is printed to a tenth.


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("run net.onnx x.npy -o y.npy", 2, "'roundel convert' first"),
        ("run net.rdl x.npy", 2, "give -o OUT, --profile or both"),
        ("run net.rdl x.npy -o y.txt", 2, "must end in .npy or .npz"),
        ("run net.rdl x.npy -o x.npy -f", 1, "x.npy is the input"),
        ("run pair.rdl pair.npz -o y.npy", 2, "2 outputs"),
        ("run net.rdl x.npy -o empty.npy", 1, "pass --force"),
        ("run net.rdl x.npy -o one.npy -f", 1, "one.npy is not known as an output"),
        ("run pair.rdl x.npz -o y.npz", 1, "of shape (N, 2) as 'a'"),
        ("run net.rdl bytes.npy -o y.npy", 1, "is uint8, but must be float32"),
        ("run net.rdl nan.npy -o empty.npy -f", 1, "nan.npy: the value at index"),
        ("run net.rdl one.npy --profile", 1, "one.npy: input 'image' has shape (3, 6, 5)"),
        ("run x.npy net.rdl -o y.npy", 1, "x.npy: "),
        ("run none.rdl x.npy -o y.npy", 1, "none.rdl: No such file"),
        ("compare net.rdl", 1, "is an int8 model"),
    ],
)
def test_a_failure_takes_one_line_and_changes_nothing(capsys, line, status, message):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(shlex.split(line)) == status
    output = capsys.readouterr()
    assert (output.out, output.err.count("\n")) == ("", 1)
    assert message in output.err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_inspect(run):
    table = " ".join(run("inspect net.rdl").split())
    assert "conv convolution+relu (N, 8, 4, 4) uint8 0.01569 0 144" in table
    assert "1,040 weights" in table
    assert "[red]\\x1b[2J" in run("inspect pair.rdl")


def test_inspect_as_json(run):
    report = json.loads(run("inspect net.rdl --json"))
    assert (report["inputs"], report["outputs"]) == (["image"], ["logits"])
    assert report["bytes"] == Path("net.rdl").stat().st_size
    assert {node["name"]: node for node in report["nodes"]}["head"] == {
        "name": "head",
        "operator": "linear",
        "function": None,
        "inputs": ["flat"],
        "shape": [None, 7],
        "dtype": "int8",
        "scale": float(np.float32(4) / np.float32(127)),
        "zero_point": 0,
        "weights": 896,
    }
