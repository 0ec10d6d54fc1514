"""The training recipes in their quick mode, their command line, and their reader of idx files."""

import gzip
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import roundel
from roundel.torch import RoundedConv2d, RoundedLinear
from support.children import TORCH, python
from support.sweeps import swept

RECIPES = Path(__file__).parents[3] / "examples" / "recipes"
sys.path.insert(0, str(RECIPES))

import fp8  # noqa: E402
import swalp  # noqa: E402
import wage  # noqa: E402
from common import command, data, training  # noqa: E402

# Chance is 10. These runs score about 92, with a few points' spread between seeds and processors.
LEARNED = 85
IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"

pytestmark = pytest.mark.usefixtures("one_seeded_thread")


@pytest.fixture(scope="module")
def digits():
    return data.digits()


def train(run, digits):
    models = run(digits, command.QUICK_EPOCHS)
    for name, model in models.items():
        assert training.accuracy(model, digits.test) > LEARNED, name
    return models


def weights(model):
    return [weight.detach().numpy() for weight in model.parameters()]


def layer_inputs(model, digits):
    seen = []
    for layer in (model.second, model.third, model.last):
        layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach().numpy()))
    model(digits.test.images)
    assert len(seen) == 3
    return seen


def whole(values):
    return np.array_equal(values, np.rint(values))


def has_bits(values, bits):
    return whole(np.ldexp(np.frexp(values)[0], bits))


def is_block_floating_point(values):
    rows = values.reshape(len(values), -1)
    exponents = np.frexp(np.abs(rows).max(axis=1, keepdims=True))[1]
    return whole(np.ldexp(rows, 7 - exponents))


def test_wage_learns_with_ternary_weights_and_integer_activations(digits):
    model = train(wage.wage, digits)["WAGE"]
    for weight in weights(model):
        low, zero, high = np.unique(weight)
        assert (low, zero) == (-high, 0)
        assert has_bits(high, 1)
    for activations in layer_inputs(model, digits):
        assert whole(activations * 128)
        assert 0 < activations.max() < 1


def test_swalp_learns_in_8_bits_and_averages_in_more(digits):
    models = train(swalp.swalp, digits)
    plain, averaged = models["8-bit SGD"], models["SWALP"]
    assert all(map(is_block_floating_point, weights(plain) + layer_inputs(plain, digits)))
    assert not any(map(is_block_floating_point, weights(averaged) + layer_inputs(averaged, digits)))


def test_fp8_learns_with_16_bit_weights_and_sums(digits):
    model = train(fp8.fp8, digits)["FP8"]
    for weight in weights(model):
        assert has_bits(weight, 10)
        assert not has_bits(weight, 9)
    assert all(has_bits(sums, 10) for sums in layer_inputs(model, digits))

    # An input of a single one reads out the weights that a layer computes with.
    assert isinstance(model.second, RoundedConv2d)
    assert isinstance(model.third, RoundedLinear)
    with torch.no_grad():
        used = model.third(torch.eye(model.third.in_features)).T
        assert torch.equal(used, model.third.weight.to(torch.float8_e5m2).float())


@pytest.mark.parametrize(
    "recipe", swept([wage, swalp, fp8], keep=[swalp]), ids=lambda recipe: recipe.__name__
)
def test_the_baselines_learn_and_are_not_rounded(recipe, digits):
    for model in train(recipe.float32, digits).values():
        assert not any(has_bits(weight, 16) for weight in weights(model))


def test_rounding_leaves_the_order_of_the_data_alone(digits):
    first = [batch.labels for batch in training.batches(digits.train, 2)]
    for batch, labels in zip(training.batches(digits.train, 2), first, strict=True):
        roundel.round(batch.images, "e4m3", rounding="stochastic")
        assert torch.equal(batch.labels, labels)
    assert sum(map(len, first)) == 2 * len(digits.train.labels)


def run_here(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["swalp.py", "--threads", "1", *map(str, arguments)])
    command.main(None, [swalp.float32, swalp.swalp], epochs=1)


def test_a_script_prints_the_same_table_from_two_processes_as_from_one(monkeypatch, capsys):
    arguments = ["--quick", "--seeds", "2", "--epochs", "2"]
    finished = python(RECIPES / "swalp.py", "--threads", "2", *arguments, after=TORCH)
    assert finished.stderr == ""
    run_here(monkeypatch, *arguments)
    table = finished.stdout.split("\n\n")[1]
    assert table == capsys.readouterr().out.split("\n\n")[1]
    rows = [line.rsplit(maxsplit=3) for line in table.splitlines()[1:]]
    assert [row[0] for row in rows] == ["float32 SGD", "float32 SWA", "8-bit SGD", "SWALP"]
    scores = np.array([row[1:] for row in rows], float)
    assert (scores[:, 0] != scores[:, 1]).any()
    # Each figure is printed to two decimals.
    assert scores[:, 2] == pytest.approx(scores[:, :2].mean(axis=1), abs=0.011)


def idx(values):
    values = np.asarray(values, np.uint8)
    return struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape) + values.tobytes()


PIXELS = np.arange(12 * 8 * 4).reshape(12, 8, 4) % 256
CLASSES = np.arange(12) % 10
FILES = {
    IMAGES: idx(PIXELS),
    LABELS: idx(CLASSES),
    "t10k-images-idx3-ubyte": idx(PIXELS[:3]),
    "t10k-labels-idx1-ubyte": idx(CLASSES[:3]),
}


@pytest.fixture
def folder(tmp_path):
    for name, content in FILES.items():
        (tmp_path / name).write_bytes(content)
    return tmp_path


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("separator", ["-", "."])
def test_idx_files_are_read_however_they_were_saved(tmp_path, pack, suffix, separator):
    for name, content in FILES.items():
        (tmp_path / (name.replace("-idx", f"{separator}idx") + suffix)).write_bytes(pack(content))
    train, test = data.fashion_mnist(tmp_path)
    assert np.array_equal(np.rint((train.images[:, 0].numpy() + 1) * 127.5), PIXELS)
    assert train.labels.tolist() == CLASSES.tolist()
    assert torch.equal(test.images, train.images[:3])


@pytest.mark.parametrize(
    ("arguments", "trained", "scored"), [([], 12, "3 test"), (["--validate"], 10, "2 held-out")]
)
def test_validation_uses_only_the_training_set(
    folder, monkeypatch, capsys, arguments, trained, scored
):
    run_here(monkeypatch, "--data", folder, "--seeds", 1, *arguments)
    assert f"on {trained} images; accuracy in percent on {scored} images" in capsys.readouterr().out


BAD_FILES = {
    "absent": (IMAGES, None, "found no train-images.* install Debian's dataset-fashion-mnist"),
    "empty": (IMAGES, b"", "is not an idx3-ubyte file"),
    "web page": (IMAGES, b"<!DOCTYPE html><title>Not found", "starts with b'<!DOCTYPE"),
    "swapped": (IMAGES, FILES[LABELS], "is not an idx3-ubyte file"),
    "cut": (IMAGES, FILES[IMAGES][:-1], "has 383 values, but its header says 384"),
    "cut archive": (IMAGES, gzip.compress(FILES[IMAGES])[:-9], "is damaged"),
    "bad checksum": (IMAGES, gzip.compress(FILES[IMAGES])[:-8] + bytes(8), "is damaged: CRC"),
    "bad block": (IMAGES, gzip.compress(FILES[IMAGES])[:10] + b"\xff" * 20, "is damaged"),
    "tiny": (IMAGES, idx(PIXELS[:, :3]), "12 images of 3 x 4"),
    "other size": (IMAGES, idx(PIXELS[:, :4]), "must have the same size"),
    "few labels": (LABELS, idx(CLASSES[:11]), "12 images, but .* 11 labels"),
    "bad label": (LABELS, idx(CLASSES + 1), "has the label 10"),
}


@pytest.mark.parametrize(("name", "content", "message"), BAD_FILES.values(), ids=BAD_FILES)
def test_a_bad_file_gets_one_line(folder, monkeypatch, name, content, message):
    (folder / name).unlink()
    if content is not None:
        (folder / name).write_bytes(content)
    with pytest.raises(SystemExit, match=f"^error: .*{message}") as stopped:
        run_here(monkeypatch, "--data", folder)
    assert str(folder) in stopped.value.code
    assert "\n" not in stopped.value.code


def test_quick_mode_names_its_missing_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    with pytest.raises(SystemExit, match="pip install scikit-learn"):
        run_here(monkeypatch, "--quick")


@pytest.mark.parametrize("option", ["--seeds=0", "--epochs=-1", "--threads=two"])
def test_counts_must_be_positive(monkeypatch, capsys, option):
    with pytest.raises(SystemExit, match="2"):
        run_here(monkeypatch, option)
    assert "must be a whole number, 1 or more" in capsys.readouterr().err
