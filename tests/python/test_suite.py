"""The rules of the test suite itself."""

import ast
from pathlib import Path

import pytest

from support.children import ROOT


def imported_tests(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [getattr(node, "module", None) or "", *(alias.name for alias in node.names)]
            yield from (part for part in ".".join(names).split(".") if part.startswith("test_"))


@pytest.mark.parametrize(
    "source", ["import a.test_b", "from .test_b import c", "def f(): from . import test_b"]
)
def test_an_import_of_a_test_is_seen(source):
    assert list(imported_tests(source)) == ["test_b"]


def test_no_test_is_imported():
    """What two tests share belongs in support/, or in a helper module of their folder."""
    sources = {
        path.relative_to(ROOT): path.read_text() for path in Path(ROOT, "tests").rglob("*.py")
    }
    found = {path: list(imported_tests(text)) for path, text in sources.items()}
    assert not {path: names for path, names in found.items() if names}
