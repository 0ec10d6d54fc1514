"""The names that the packages export are the ones that the manual promises to keep."""

import importlib
import re
from pathlib import Path

import pytest

PAGE = Path(__file__).resolve().parents[3] / "docs" / "reference" / "stability.md"


@pytest.mark.parametrize(
    "module",
    [
        "roundel",
        "roundel.torch",
        "roundel.torch.distributed",
        "roundel.torch.optim",
        "roundel.compat",
    ],
)
def test_the_manual_lists_what_is_exported(module):
    table = PAGE.read_text("utf-8").partition("## Stable names")[2]
    (row,) = re.findall(rf"^\| `{re.escape(module)}` \|(.*)", table, re.MULTILINE)
    assert re.findall(r"`(\w+)`", row) == importlib.import_module(module).__all__
