"""A run that is cut short, and then given again."""

import errno
import os
import shutil
import signal
from pathlib import Path

import pytest

import roundel
from roundel._plan import guard
from roundel.cli import main
from support.checkpoints import write_sharded
from support.processes import contents, in_child

from .interrupted import LINE, QUANTIZE, at_third_tensor, cut_short


@pytest.fixture(autouse=True)
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_sharded("model")


@pytest.fixture
def finish(monkeypatch):
    """Run to the end, compare with a run that had no past, and count the tensors quantized."""

    def run(line=LINE):
        calls = []
        monkeypatch.setattr(guard, "quantize", lambda *a, **k: calls.append(1) or QUANTIZE(*a, **k))
        assert main(f"{line} -o out --force".split()) == 0
        count = len(calls)
        assert main(f"{line} -o fresh".split()) == 0
        assert contents("out") == contents("fresh")
        assert sorted(os.listdir()) == ["fresh", "model", "out"]
        return count

    return run


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_finished_files_are_skipped(finish, capfd, number):
    cut_short(number=number)
    assert capfd.readouterr().err == "roundel: interrupted\n" * (number == signal.SIGINT)
    (left,) = set(os.listdir()) - {"model"}
    assert left.startswith(".")
    with pytest.raises(ValueError, match="holds no"):
        roundel.load(left)
    assert finish() == 2
    assert "An earlier run had finished 2 of 4 files." in capfd.readouterr().out


def test_the_old_output_stands_until_the_new_one_is_whole(finish):
    assert main(["quantize", "model", "-s", "int8", "-o", "out"]) == 0
    old = contents("out")
    cut_short(f"{LINE} -o out --force")
    assert contents("out") == old
    assert finish() == 2


@pytest.mark.parametrize(
    ("line", "tensors"),
    [
        (f"{LINE} --seed 1", 4),
        (f"{LINE} --exclude *up_proj*", 3),
        (f"{LINE} --layout compressed-tensors", 4),
        ("quantize model -s int4:group=32", 4),
    ],
)
def test_other_options_start_afresh(finish, line, tensors):
    cut_short()
    assert finish(line) == tensors


def test_another_dtype_starts_afresh(finish, monkeypatch):
    assert main(f"{LINE} -o packed".split()) == 0
    shutil.rmtree("model")
    os.rename("packed", "model")
    with monkeypatch.context() as patch:
        syncs = iter([os.fsync, os.fsync, lambda _: os.kill(os.getpid(), signal.SIGKILL)])
        patch.setattr(os, "fsync", lambda descriptor: next(syncs)(descriptor))
        assert in_child(lambda: main(["dequantize", "model", "-o", "out"])) == -signal.SIGKILL
    finish("dequantize model --dtype float16")


def test_a_changed_source_starts_afresh_though_it_keeps_its_size_and_time(finish, shards):
    cut_short()
    before = shards[0].stat()
    with shards[0].open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\0\0\x80\x41")
    os.utime(shards[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert finish() == 4


def test_a_damaged_file_is_made_again(finish):
    cut_short()
    os.truncate(next(Path().glob(".roundel-*/*.part")), 500)
    assert finish() == 3


def test_a_file_with_changed_data_is_made_again(finish):
    cut_short()
    part = next(Path().glob(".roundel-*/*.part"))
    part.write_bytes(part.read_bytes()[:-8] + bytes(8))
    assert finish() == 3


def test_a_full_disk_keeps_the_finished_files_and_says_where(finish, monkeypatch, capsys):
    def full():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(guard, "quantize", at_third_tensor(full))
    assert main(f"{LINE} -o out".split()) == 1
    (left,) = set(os.listdir()) - {"model"}
    assert capsys.readouterr().err == (
        "roundel: error: out: No space left on device; the same command resumes from the files "
        f"in {left}\n"
    )
    assert finish() == 2


def test_a_file_that_turns_up_in_the_output_is_kept_as_is_the_work(finish, monkeypatch, capsys):
    os.mkdir("out")
    monkeypatch.setattr(guard, "quantize", at_third_tensor(Path("out/notes").touch))
    assert main(f"{LINE} -o out --force".split()) == 1
    error = capsys.readouterr().err
    assert "holds notes" in error
    assert "the same command resumes" in error
    os.remove("out/notes")
    assert finish() == 0


def test_a_second_run_on_the_same_output_is_refused(monkeypatch, capfd):
    statuses = []
    second = at_third_tensor(lambda: statuses.append(main(f"{LINE} --seed 1 -o out".split())))
    monkeypatch.setattr(guard, "quantize", second)
    assert (main(f"{LINE} -o out".split()), statuses) == (0, [1])
    assert capfd.readouterr().err == "roundel: error: another process is writing out\n"
    assert main(f"{LINE} -o fresh".split()) == 0
    assert contents("out") == contents("fresh")


def test_a_link_in_place_of_the_folder_is_not_followed(capsys):
    cut_short()
    (folder,) = Path().glob(".roundel-*")
    shutil.rmtree(folder)
    folder.symlink_to("model")
    before = contents("model")
    assert main(f"{LINE} -o out".split()) == 1
    assert "is in the way" in capsys.readouterr().err
    assert contents("model") == before
