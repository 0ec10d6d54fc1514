"""Exported models, compiled by the system's compiler and run with no Python."""

import subprocess

import numpy as np
import pytest

from roundel import Int8Model
from support.c_programs import ROOT, compile_c
from support.onnx_models import Net
from support.small_int8 import classifier, classify, sum_and_join


def execute(*command):
    return subprocess.run(command, capture_output=True, text=True, env={}, check=False)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """For 1 and 3 channels: a model, and the start of the example's command line."""
    programs = {}
    for channels in (1, 3):
        directory = tmp_path_factory.mktemp("exported") / "new"
        model = classifier(channels)
        model.export_c(directory)
        program = compile_c(directory, ROOT / "examples/c/classify.c", directory / "model.c")
        programs[channels] = model, [program, directory / "model.rdl"]
    return programs


@pytest.mark.parametrize(("channels", "white"), [(1, 255), (3, 255), (3, 1000)])
def test_the_example_classifies_an_image(built, channels, white, rng, tmp_path):
    model, command = built[channels]
    pixels = rng.integers(0, white + 1, (6, 5, channels))
    header = f"P{5 if channels == 1 else 6}\n# made here\n5 6\n{white}\n".encode()
    (tmp_path / "image").write_bytes(
        header + pixels.astype(">u2" if white > 255 else "u1").tobytes()
    )
    statistics = np.float32([[0.5, 0.25], [0.375, 0.5], [0.25, 0.125]])[:channels]
    x = (pixels.astype(np.float32) / np.float32(white) - statistics[:, 0]) / statistics[:, 1]
    logits = classify(model, x.transpose(2, 0, 1)[None])[1][0]

    result = execute(*command, tmp_path / "image", *map(str, statistics.flat))
    best = np.argsort(-logits, kind="stable")[:5]
    assert result.stdout.splitlines() == [f"class {i}: {logits[i]:.9g}" for i in best]
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (b"\x89PNG\r\n", "not a binary PGM or PPM"),
        (b"P5 99999999999999999999999 6 255\n", "not a binary PGM or PPM"),
        (b"P5 6 5 255\n" + bytes(30), "are 6x5x1, but the model takes 5x6x1"),
        (b"P5 5 6 255\n" + bytes(29), "cut short"),
    ],
)
def test_the_example_refuses_a_bad_image(built, image, message, tmp_path):
    (tmp_path / "image").write_bytes(image)
    result = execute(*built[1][1], tmp_path / "image")
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


def test_a_model_with_floats_gives_the_same_bits(built, rng, tmp_path):
    net = Net(rng, (1, 6, 5))
    y = net.MatMul(net.Flatten(net.Log(net.Clip("x", 1e-9))), net.random(30, 7))
    path = net.save(tmp_path / "float.onnx", y)
    model = Int8Model.from_onnx(path, np.exp(-9 * rng.random((64, 1, 6, 5))))
    assert any(node.formula for node in model._nodes)
    model.export_c(tmp_path)
    pixels = rng.integers(1, 256, (1, 1, 6, 5), np.uint8)
    (tmp_path / "image").write_bytes(b"P5 5 6 255\n" + pixels.tobytes())
    result = execute(built[1][1][0], tmp_path / "model.rdl", tmp_path / "image", "0", "1")
    (logits,) = model(pixels / np.float32(255))
    best = np.argsort(-logits, kind="stable")[:5]
    assert result.stdout.splitlines() == [f"class {i}: {logits[i]:.9g}" for i in best]


def test_the_wrong_weights_are_refused(built, tmp_path):
    program, weights = built[1][1]
    (tmp_path / "image").write_bytes(b"P5 5 6 255\n" + bytes(30))
    (tmp_path / "cut").write_bytes(weights.read_bytes()[:-9])
    classifier(1, classes=8).save(tmp_path / "wider")
    for path, message in [
        (built[3][1][1], "other inputs or outputs"),
        (tmp_path / "wider", "other inputs or outputs"),
        (tmp_path / "cut", "cut short"),
        (tmp_path / "missing", "No such file"),
        (tmp_path, "Is a directory"),
    ]:
        result = execute(program, path, tmp_path / "image")
        assert (result.returncode, message in result.stderr) == (1, True), result.stderr


TWO_MODELS = r"""
#include <stdio.h>
#include "Pair.h"
#include "model.h"

int main(int argc, char **argv) {
    const float a[2 * PAIR_INPUT_0_SIZE] = {1, 2, 3, 4};
    const float b[2 * PAIR_INPUT_1_SIZE] = {10, 20, 30, 40};
    float sum[2 * PAIR_OUTPUT_0_SIZE], both[2 * PAIR_OUTPUT_1_SIZE];
    rdl_runner *runner = NULL;
    if (Pair_open(argv[argc - 1], NULL, &runner) || Pair_run(runner, 2, a, b, sum, both)) return 1;
    rdl_runner_free(runner);
    printf("%g %g|%s|%s|%s|%s|%s", sum[3], both[6], Pair_inputs[0].name, Pair_inputs[1].name,
           Pair_outputs[0].name, Pair_outputs[1].name, model_inputs[0].name);
}
"""


def test_names_stay_text_and_models_link_together(tmp_path):
    names = ('*/ "; int x; /*', "a\\\n#error\t7", "??/ %s $name é1", "\\")
    sum_and_join(names).export_c(tmp_path, "Pair")
    classifier().export_c(tmp_path)
    (tmp_path / "main.c").write_text(TWO_MODELS)
    result = execute(compile_c(tmp_path, *tmp_path.glob("*.c")), tmp_path / "Pair.rdl")
    assert result.stdout.split("|") == ["44 30", *names, "image"]


@pytest.mark.parametrize(
    "name", ["", "my-model", "../up", "9lives", "_x", "é", "a\n", "rdl", "x" * 65]
)
def test_the_name_must_be_an_identifier(name, tmp_path):
    with pytest.raises(ValueError, match="name must be a letter and"):
        classifier().export_c(tmp_path / "out", name)
    assert not any(tmp_path.iterdir())


def test_a_failed_export_writes_nothing(tmp_path):
    (tmp_path / "model.rdl").mkdir()
    with pytest.raises(IsADirectoryError):
        classifier().export_c(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["model.rdl"]


def test_the_directory_must_not_be_a_file(tmp_path):
    (tmp_path / "model.c").touch()
    with pytest.raises(NotADirectoryError, match=r"model\.c"):
        classifier().export_c(tmp_path / "model.c")
