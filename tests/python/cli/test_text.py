"""Names from files and command lines stay text in tables, JSON, plots and messages."""

import json
import os
from xml.etree import ElementTree

import numpy as np
import pytest

import roundel
from roundel.cli import main
from roundel.cli.selection import stream_of
from support.small_int8 import sum_and_join

NAME = '[red]:smile:$\\frac{$ <a>&"*/??/ \x1b[2J\x07\x9b\r\n\t\u2028\u202e'
SHOWN = r'[red]:smile:$\frac{$ <a>&"*/??/ \x1b[2J\x07\x9b\r\n\t\u2028\u202e'


@pytest.fixture(autouse=True)
def _in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        assert main(arguments) == status
        text = "".join(capsys.readouterr())
        assert text.replace("\n", "").isprintable()
        return text

    return run


def test_the_nodes_of_an_int8_model(run):
    model = sum_and_join((NAME, "b", f"sum{NAME}", "both"))
    model.save("m.rdl")
    np.savez("x.npz", **{NAME: np.ones((1, 2)), "b": np.ones((1, 2))})
    np.savez("wrong.npz", **{NAME: np.ones((1, 3)), "b": np.ones((1, 2))})
    assert SHOWN in run("inspect", "m.rdl")
    assert json.loads(run("inspect", "m.rdl", "--json"))["inputs"] == [NAME, "b"]
    assert SHOWN in run("run", "m.rdl", "x.npz", "--profile", "-o", "y.npz")
    assert list(np.load("y.npz")) == [f"sum{NAME}", "both"]
    assert run("run", "m.rdl", "wrong.npz", "--profile", status=1).count("\n") == 1
    assert SHOWN in repr(model)
    with pytest.raises(TypeError) as raised:
        model()
    assert SHOWN in str(raised.value)


def test_a_path_that_is_not_unicode_in_a_table_a_plot_and_a_message(run):
    matplotlib = pytest.importorskip("matplotlib")
    name = NAME.replace("/", "") + os.fsdecode(b"\xff")
    shown = SHOWN.replace("/", "") + r"\udcff"
    try:
        np.save(f"{name}.npy", np.linspace(0, 1, 64).reshape(2, 32))
    except OSError:
        pytest.skip("this file system takes only Unicode names")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert run("compare", f"{name}.npy", "-s", "int8", "--plot", "p.svg").count(shown) == 2
    assert f"{shown}.npy" in ElementTree.parse("p.svg").getroot().itertext()
    assert json.loads(run("inspect", f"{name}.npy", "--json"))["tensors"][0]["name"] == name
    assert "valid Unicode" in run("quantize", f"{name}.npy", "-s", "int8", "-o", "q", status=1)
    assert shown in run("inspect", name, status=1)
    assert shown in run("inspect", "m", f"--{name}", status=2)
    assert sorted(os.listdir()) == [f"{name}.npy", "p.svg"]


def test_a_file_name_in_an_exception():
    name = NAME.replace("/", "")
    open(name, "w").close()
    with pytest.raises(ValueError, match="is empty") as raised:
        roundel.load(name)
    assert SHOWN.replace("/", "") in str(raised.value)


def test_every_name_has_a_stream():
    assert len({stream_of(name) for name in ("\ud800", "\ud801", "\udcff", "é")}) == 4
