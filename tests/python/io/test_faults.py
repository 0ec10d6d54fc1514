"""Whatever stops a writer, the old output is whole: every writer against every kind of end."""

import errno
import itertools
import os
import re
import resource
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import roundel
from roundel import _core
from roundel._plan import guard
from roundel.cli import main
from roundel.io.output import atomic, replacing
from support.checkpoints import write_gguf, write_sharded
from support.processes import contents, in_child, signalled_in_a_long_call
from support.small_int8 import classifier, images


def save_model(path):
    pytest.importorskip("transformers")
    import roundel.torch
    from support.architectures import ARCHITECTURES

    roundel.torch.save_model(ARCHITECTURES["bert"].build(), path)


def export_onnx(path):
    pytest.importorskip("onnx")
    classifier().export_onnx(path)


# Each writes the path that names it.
WRITERS = {
    "saved.safetensors": lambda path: roundel.save(path, {"x": np.ones(10_000)}),
    "model.rdl": lambda path: classifier().save(path),
    "model.onnx": export_onnx,
    "c": lambda path: classifier().export_c(path),
    "packed": save_model,
    "merged.safetensors": "quantize ../in/model -s int8 -f -o",
    "shards": "quantize ../in/model -s int8 -f -o",
    "blocks.gguf": "quantize ../in/model.gguf -s q8_0 -f -o",
    "converted.rdl": "convert ../in/model.onnx -f -o",
    "logits.npy": "run ../in/model.rdl ../in/x.npy -f -o",
    "logits.npz": "run ../in/model.rdl ../in/x.npy -f -o",
    "plot.png": "compare ../in/model -s int8 -f --plot",
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults") / "in"
    folder.mkdir()
    write_sharded(folder / "model")
    write_gguf(folder / "model.gguf")
    classifier().save(folder / "model.rdl")
    export_onnx(folder / "model.onnx")
    np.save(folder / "x.npy", images(40))
    return folder


@pytest.fixture(autouse=True)
def _beside_the_inputs(inputs, tmp_path, monkeypatch):
    (tmp_path / "in").symlink_to(inputs)
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")


@pytest.fixture(params=WRITERS)
def output(request):
    return request.param


@pytest.fixture
def write(output, capsys, monkeypatch):
    """Write the output, and return the complaint, if any."""
    if output == "plot.png":  # Drawing is slow, and only the writing is at stake.
        figure = pytest.importorskip("matplotlib.figure").Figure(figsize=(2, 2))
        save = partial(figure.savefig, metadata={"Creator": replacing.SIGNATURE})
        monkeypatch.setattr("roundel.cli.measuring.plot.draw", lambda *given: save(given[2]))

    def attempt():
        if isinstance(writer := WRITERS[output], str):
            status, error = main([*writer.split(), output]), capsys.readouterr().err
            assert status == bool(error)
            return error
        try:
            writer(output)
        except OSError as error:
            return f"{error.filename}: {error.strerror}"
        return ""

    # An earlier output, which differs from the next and is still known as ours.
    assert not attempt()
    for file in [Path(output), *Path(output).glob("*")]:
        if file.is_file() and file.suffix not in (".json", ".npz"):
            file.write_bytes(file.read_bytes()[:-3] + b"old")
    return attempt


def without_resume(found):
    return {name: data for name, data in found.items() if ".resume" not in name}


@pytest.mark.parametrize("nameless", [True, False])
def test_a_limit_on_size(output, write, monkeypatch, nameless):
    if not nameless:
        monkeypatch.setattr(atomic, "_DESCRIPTORS", Path("absent"))
    old, limits = contents(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300, limits[1]))
    try:
        complaint = write()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert re.search(rf"{output}(/[\w.]+)?: File too large$", complaint)
    assert contents() == old


def test_a_disk_that_proves_full_at_each_flush_in_turn(output, write, monkeypatch):
    old, sync = contents(), os.fsync
    for allowed in itertools.count():
        calls = itertools.count()

        def full(descriptor, calls=calls, allowed=allowed):
            if next(calls) >= allowed:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            sync(descriptor)

        monkeypatch.setattr(os, "fsync", full)
        if not (complaint := write()):
            break
        assert re.search(rf"{output}(/[\w.]+)?: No space left on device", complaint)
        assert without_resume(contents()) == old
    assert allowed
    assert os.listdir() == [output]
    assert not any(data.endswith(b"old") for data in filter(None, contents().values()))


def test_a_write_protected_file_is_kept(output, write):
    files = sorted(Path(output).glob("*.*")) or [Path(output)]
    files[0].chmod(0o444)
    old = contents()
    assert re.search(f"{files[0]}: is write-protected", write())
    assert contents() == old
    files[0].chmod(0o644)
    assert not write()


@pytest.mark.parametrize("name", [name for name, how in WRITERS.items() if isinstance(how, str)])
def test_force_keeps_a_file_that_the_command_did_not_make(capsys, name):
    file = Path(name, "config.json") if name == "shards" else Path(name)
    file.parent.mkdir(exist_ok=True)
    file.write_text("years of work")
    old = contents()
    assert main([*WRITERS[name].split(), name]) == 1
    assert "choose another" in capsys.readouterr().err
    assert contents() == old


def test_a_kill_before_the_last_step(output, write):
    def work():
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        write()

    old = contents()
    assert in_child(work) == -signal.SIGKILL
    assert {name: data for name, data in contents().items() if name in old} == old
    try:
        os.close(os.open(".", getattr(os, "O_TMPFILE", 0) | os.O_WRONLY))
    except OSError:
        return  # This file system has no nameless files, so a temporary one remains.
    assert without_resume(contents()) == old


@pytest.mark.parametrize("exchanges", [True, False])
def test_a_directory_is_replaced_with_or_without_an_exchange(monkeypatch, exchanges):
    line = "quantize ../in/model -s {} -f -o {}"
    assert main(line.format("int8", "shards").split()) == 0
    assert main(line.format("mxfp4", "fresh").split()) == 0
    if not exchanges:
        monkeypatch.setattr(atomic, "_exchange", lambda *_: False)
    elif atomic._exchange(Path("shards"), Path("shards")):
        monkeypatch.delattr(Path, "rename")  # The name is never without a directory.
    assert main(line.format("mxfp4", "shards").split()) == 0
    assert contents("shards") == contents("fresh")
    assert sorted(os.listdir()) == ["fresh", "shards"]


@pytest.mark.parametrize("nameless", [True, False])
@pytest.mark.parametrize(
    ("line", "call"),
    [
        ("quantize ../in/model -s int8 -o shards", "quantize"),
        ("quantize ../in/model -s int8 -o one.safetensors", "quantize"),
        ("compare ../in/model --plot plot.png", "compare"),
        ("convert ../in/model.onnx -o model.rdl", "graph_convert"),
        ("run ../in/model.rdl ../in/x.npy -o y.npy", "runner_run"),
        ("selftest", "selftest"),
    ],
)
def test_ctrl_c_ends_a_command_in_the_middle_of_a_call(capfd, monkeypatch, line, call, nameless):
    if not nameless:
        monkeypatch.setattr(atomic, "_DESCRIPTORS", Path("absent"))
    monkeypatch.setattr(_core, call, signalled_in_a_long_call(signal.SIGINT))
    assert in_child(lambda: main(line.split())) == 130
    assert capfd.readouterr() == ("", "roundel: interrupted\n")
    assert os.listdir() == []


def test_a_signal_that_is_ignored_stays_so():
    def work():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        quantize = roundel.quantize
        guard.quantize = lambda *a, **k: signal.raise_signal(signal.SIGHUP) or quantize(*a, **k)
        return main(["quantize", "../in/model", "-s", "int8", "-o", "shards"])

    assert in_child(work) == 0
    assert os.listdir() == ["shards"]
