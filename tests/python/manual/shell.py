"""Shell commands. Roundel's own run in this process, which spares each an import of torch."""

import argparse
import importlib.util
import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest

from manual import inputs
from manual.pages import ROOT
from roundel.cli import main


def commands(script):
    """Each command of a script, as its words."""
    for line in script.replace("\\\n", " ").splitlines():
        words = []
        for word in [*shlex.split(line, comments=True), "&&"]:
            if word != "&&":
                words.append(word)
            elif words:
                yield words
                words = []


def run(words, files):
    """Run a command, or the check that stands in for it. `files` holds the inputs."""
    variables = {}
    while re.match(r"[A-Z_]+=", words[0]):
        variables.update([words[0].split("=", 1)])
        words = words[1:]
    for pattern, action in (RUN | CHECKED_ONLY).items():
        if re.match(rf"({pattern})( |$)", " ".join(words)):
            outputs = [words[at + 1] for at, word in enumerate(words) if word == "-o"]
            inputs.provide([word for word in words if word not in outputs], files)
            with mock.patch.dict(os.environ, variables):
                return action(words)
    pytest.fail(f"nothing runs '{shlex.join(words)}': see tests/python/manual/shell.py")


def _program(*words, **options):
    finished = subprocess.run(words, capture_output=True, text=True, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def _roundel(words):
    assert main(words[1:]) == 0


def _python(words):
    if words[-2] == ">":
        Path(words[-1]).write_text(_program(sys.executable, *words[1:-2]))
    else:
        print(_program(sys.executable, *words[1:]), end="")


def _script(words):
    """`python SCRIPT ...` or `python -m MODULE ...`, as from the root of the clone."""
    module = words[1] == "-m"
    name, *arguments = words[1 + module :]
    folder = ROOT if module else (ROOT / name).parent
    with mock.patch.multiple(sys, argv=[name, *arguments], path=[str(folder), *sys.path]):
        if module:
            runpy.run_module(name, run_name="__main__")
        else:
            runpy.run_path(str(ROOT / name), run_name="__main__")


def _short_recipe(words):
    _script([*words, "--seeds=1", "--epochs=1", "--threads=1"])


def _configure(words):
    for name in ("CMakeLists.txt", "cmake", "include", "src"):
        Path(name).symlink_to(ROOT / name)
    _program(*words)


def _one_rank(words):
    """Roundel's command runs, on one rank. test_cli_ranks.py launches several."""
    from torch.distributed.run import get_args_parser

    options = get_args_parser().parse_args(words[1:])
    program = ["python", *["-m"] * options.module, options.training_script]
    if program == ["python", "-m", "roundel"]:
        _roundel(["roundel", *options.training_script_args])
    else:
        _options_parse([*program, *options.training_script_args])


class _Parsed(BaseException):
    pass


def _options_parse(words):
    parse = argparse.ArgumentParser.parse_args

    def stop(*arguments, **options):
        parse(*arguments, **options)
        raise _Parsed

    with mock.patch.object(argparse.ArgumentParser, "parse_args", stop), pytest.raises(_Parsed):
        _script(words)


def _targets_exist(words):
    _program("make", "--dry-run", *words[1:], cwd=ROOT, env={"PATH": os.environ["PATH"]})


def _packages_are_declared(words):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for word in words[2:]:
        if own := re.fullmatch(r"\.(?:\[(.*)\])?", word):
            assert set(re.findall(r"[^,]+", own[1] or "")) <= set(project["optional-dependencies"])
        else:
            assert importlib.util.find_spec(word), f"the tests do not install {word}"
    build = "".join(path.read_text() for path in [ROOT / "CMakeLists.txt", *ROOT.glob("cmake/*")])
    for option in re.findall(r"-D(RDL_\w+)", os.environ.get("CMAKE_ARGS", "")):
        assert re.search(rf"^(option|set)\({option} ", build, re.MULTILINE), option


def _is_configured(words):
    assert Path(words[2], "cmake_install.cmake").exists()


def _paths_exist(words):
    assert all((ROOT / word).exists() for word in words[1:] if not word.startswith("-"))


def _recipes_name_the_package(words):
    assert words[2] in (ROOT / "examples/recipes/common/data.py").read_text()


RUN = {
    "roundel": _roundel,
    "python -c": _python,
    r"python examples/recipes/\S+ --quick": _short_recipe,
    "cmake -S": _configure,
}
# What cannot run here, why, and what is checked instead.
CHECKED_ONLY = {
    # It would run these tests, or take minutes, a download or a GPU. test_demo.py runs the demo.
    "make": _targets_exist,
    # It would change the tests' own environment. test_packaging.py builds the wheel and uses it.
    "pip install": _packages_are_declared,
    # It needs root.
    "apt-get install": _recipes_name_the_package,
    # It takes minutes. The install stage of .ci/run does both.
    "cmake --build|cmake --install": _is_configured,
    # Benchmarks and whole trainings take minutes to hours.
    r"python -m bench\S*|python examples/\S+": _options_parse,
    # Each rank would import torch.
    "torchrun": _one_rank,
    # It would change the clone.
    "rm": _paths_exist,
}
