"""`install()` and `python -m roundel.compat`, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import roundel
from support.children import ROOT, environment

LAUNCH = ("-m", "roundel.compat")

DESCRIBE = """
import atexit, sys, __main__
print(sys.argv, sys.path, sys.flags, sys.warnoptions, sorted(globals()), __name__, __package__)
print(vars(__main__) is globals(), input(), "numpy" in sys.modules)
atexit.register(lambda: print(vars(sys.modules["__main__"]) is globals()))
"""

CHILDREN = """
import multiprocessing, subprocess, sys

def widen(number):
    from qtorch import FixedPoint
    return FixedPoint(2 * number.wl, number.fl)

if __name__ == "__main__":
    if "install" in sys.argv:
        import roundel.compat
        roundel.compat.install()
    from qtorch import FixedPoint
    for method in ("spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.apply(widen, [FixedPoint(8, 4)]), flush=True)
    subprocess.run([sys.executable, "-c", "import qtorch; print(qtorch.__name__)"], check=True)
else:
    import qtorch
"""


@pytest.fixture
def python(tmp_path):
    """Runs python in a folder where a stand-in for the original is first on the path."""
    (tmp_path / "qtorch").mkdir()
    (tmp_path / "qtorch" / "__init__.py").write_text("from qtorch import number")
    (tmp_path / "qtorch" / "number.py").write_text("")
    (tmp_path / "site").mkdir()
    # No array is made here, and importing the real ml_dtypes would take most of each test's time.
    folders = [tmp_path / "site", ROOT / "tests" / "cuda" / "fallback", environment()["PYTHONPATH"]]
    path = os.pathsep.join(map(str, folders))

    def run(*arguments):
        finished = subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=environment(PYTHONPATH=path),
            input="typed\n",
            capture_output=True,
            text=True,
            timeout=120,
        )
        return finished.returncode, finished.stdout, finished.stderr

    return run


@pytest.mark.parametrize("target", [["my work/main.py"], ["-m", "tool"], ["-c", DESCRIBE]])
def test_a_script_sees_what_python_would_show_it(python, tmp_path, target):
    (tmp_path / "my work").mkdir()
    for name in ("my work/main.py", "tool.py"):
        (tmp_path / name).write_text(DESCRIBE)
    options, arguments = ["-O", "-W", "error"], [*target, "--help", "-m", "two words", ""]
    expected = python(*options, *arguments)
    assert expected[0] == 0
    assert python(*options, *LAUNCH, *arguments) == expected


@pytest.mark.parametrize("launch", [["-Bm", "roundel.compat"], ["-B", "-mroundel.compat"]])
def test_options_joined_to_the_module_are_kept(python, launch):
    assert python(*launch, "-c", "import sys; print(sys.flags.dont_write_bytecode)")[1] == "1\n"


@pytest.mark.parametrize(
    "source",
    ["raise SystemExit(7)", "def f():\n    1 / 0\nf()", "def (", "raise KeyboardInterrupt", None],
)
def test_failures_end_as_in_python(python, tmp_path, source):
    if source is not None:
        (tmp_path / "main.py").write_text(source)
    expected = python("main.py")
    assert expected[0] != 0
    assert python(*LAUNCH, "main.py") == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (LAUNCH, "name a script"),
        ((*LAUNCH, "-I", "main.py"), "unknown option '-I'"),
        (("-E", *LAUNCH, "main.py"), "would skip the layers"),
    ],
)
def test_a_bad_command_is_refused(python, tmp_path, arguments, message):
    (tmp_path / "roundel").symlink_to(Path(roundel.__file__).parent)  # For -E.
    status, output, errors = python(*arguments)
    assert (status, output) == (2, "")
    assert message in errors


def test_the_hidden_sitecustomize_still_runs(python, tmp_path):
    (tmp_path / "site" / "sitecustomize.py").write_text("mark = 'mine'")
    code = "import sys, qtorch; print(sys.modules['sitecustomize'].mark, qtorch.__name__)"
    assert python(*LAUNCH, "-c", code) == (0, "mine roundel.compat.qtorch\n", "")


@pytest.mark.parametrize("arguments", [(*LAUNCH, "main.py"), ("main.py", "install")])
def test_children_get_the_layer(python, tmp_path, arguments):
    (tmp_path / "main.py").write_text(CHILDREN)
    expected = "FixedPoint (wl=16, fl=4)\n" * 2 + "roundel.compat.qtorch\n"
    assert python(*arguments) == (0, expected, "")


def test_both_names_are_one_module(python):
    code = r"""
import importlib.util, os, pickle, sys, roundel.compat
roundel.compat.install()
state = list(sys.meta_path), os.environ["PYTHONPATH"]
import qtorch.number, roundel.compat.qtorch as layer
roundel.compat.install()
assert state == (sys.meta_path, os.environ["PYTHONPATH"])
assert qtorch is layer and sys.modules["qtorch.number"] is layer.number
assert layer.number.__spec__.name == "roundel.compat.qtorch.number"
assert importlib.util.find_spec("qtorch.missing") is None and "torch" not in sys.modules
assert pickle.loads(b"cqtorch.number\nFixedPoint\n.") is layer.FixedPoint
"""
    assert python("-W", "error", "-c", code) == (0, "", "")


def test_install_says_when_it_comes_too_late(python):
    code = """
import qtorch, roundel.compat
roundel.compat.install()
from qtorch.number import FixedPoint
print(qtorch.__name__, FixedPoint.__module__)
"""
    status, output, errors = python("-c", code)
    assert (status, output) == (0, "qtorch roundel.compat.qtorch.number\n")
    assert "<string>:3: RuntimeWarning: qtorch was imported before" in errors
