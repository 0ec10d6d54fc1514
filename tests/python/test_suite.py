"""The rules of the test suite itself."""

import ast
import re
from pathlib import Path

import pytest

from support.children import ROOT

VERDICTS = re.compile(r"same(_\w+)?|(array_)?equal|(all|is)close|all|any")


def imported_tests(node):
    if isinstance(node, ast.Import | ast.ImportFrom):
        names = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
        return any(part.startswith("test_") for part in ".".join(names).split("."))
    return False


def dropped_verdict(node):
    """A comparison that only returns its result, standing alone with no `assert`."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return bool(VERDICTS.fullmatch(ast.unparse(node.value.func).rpartition(".")[2]))
    return False


@pytest.mark.parametrize(
    ("fault", "source"),
    [
        (imported_tests, "import a.test_b"),
        (imported_tests, "from .test_b import c"),
        (imported_tests, "def f(): from . import test_b"),
        (dropped_verdict, "same(a, b)"),
        (dropped_verdict, "torch.equal(a, b)"),
    ],
)
def test_a_fault_is_seen(fault, source):
    assert any(map(fault, ast.walk(ast.parse(source))))


def test_no_test_is_imported_and_no_verdict_is_dropped():
    """What two tests share belongs in support/, or in a helper module of their folder."""
    paths = sorted(ROOT.glob("tests/**/*.py"))
    assert Path(__file__).resolve() in paths
    assert not [
        f"{path}:{node.lineno}"
        for path in paths
        for node in ast.walk(ast.parse(path.read_text()))
        if imported_tests(node) or dropped_verdict(node)
    ]
