"""The headers, the Python names and the commands are as recorded, and the records catch breaks."""

import argparse
import importlib.util
import os
import sys
from dataclasses import replace

import pytest

from stability import c_surface, command_surface, python_surface
from stability.records import Record

needs_clang = pytest.mark.skipif(
    c_surface.CLANG is None and not os.environ.get("ROUNDEL_REQUIRE_CXX"),
    reason="reading the headers needs clang",
)


@needs_clang
def test_the_headers():
    c_surface.RECORD.check()


def test_the_python_names():
    python_surface.RECORD.check()


def test_the_compatibility_layers():
    python_surface.COMPAT_RECORD.check()


def test_the_commands():
    command_surface.RECORD.check()


def judge(record, tmp_path, before, after, blamed):
    """Records `before`, then meets `after`, which is a break if `blamed` names a line."""
    record = replace(record, path=tmp_path / "record.txt", describe=lambda: before)
    record.update()
    record.check()
    changed = replace(record, describe=lambda: after)
    if blamed is None:
        with pytest.raises(AssertionError, match=r"compatible.*Run `make snapshot`"):
            changed.check()
        assert changed.update() > 0
        changed.check()
        return
    for attempt in (changed.check, changed.update):
        with pytest.raises(AssertionError, match="refuses to record a break") as caught:
            attempt()
        assert f"{blamed}: " in str(caught.value)
    assert record.read() == before


def edited(text, old, new):
    assert text.count(old) == 1
    return text.replace(old, new)


def test_a_missing_record_fails_until_it_is_written(tmp_path):
    record = Record(tmp_path / "surface" / "record.txt", lambda: {"name": "text: more"})
    with pytest.raises(AssertionError, match="make snapshot"):
        record.check()
    assert record.update() == 1
    record.check()


HEADER = """
#include <stddef.h>
#define RDL_VERSION "1"
#define RDL_LIMIT 64
typedef enum rdl_mode { RDL_FIRST, RDL_SECOND } rdl_mode;
typedef void (*rdl_hook)(void *user);
typedef struct rdl_view { char tag; int rank; float scale; char last; } rdl_view;
typedef struct rdl_options { size_t struct_size; char flag; long seed; long stream; } rdl_options;
typedef struct rdl_padded { size_t struct_size; char keep; } rdl_padded;
__attribute__((visibility("default"))) int rdl_run(const rdl_view *view, int count);
"""


def read_header(folder, text):
    (folder / "a.h").write_text(text)
    return c_surface.describe(folder)


@pytest.fixture(scope="module")
def header(tmp_path_factory):
    return read_header(tmp_path_factory.mktemp("include"), HEADER)


@needs_clang
@pytest.mark.parametrize(
    ("old", "new", "blamed"),
    [
        ("rdl_run", "rdl_go", "rdl_run"),
        ("int count", "long count", "rdl_run"),
        ('__attribute__((visibility("default")))', "", "rdl_run"),
        ("64", "32", "RDL_LIMIT"),
        ("RDL_FIRST,", "RDL_FIRST, RDL_BETWEEN,", "RDL_SECOND"),
        ("void *user", "void *user, int index", "rdl_hook"),
        ("float scale", "int scale", "rdl_view.scale"),
        ("long seed; long stream;", "long stream; long seed;", "rdl_options.seed"),
        ("char last;", "char last; char more;", "rdl_view.more"),
        ("char flag;", "char flag; char more;", "rdl_options.more"),
        ("char keep;", "char keep; int more;", "rdl_padded.more"),
        ("char keep;", "char keep; char more; long last;", "rdl_padded.more"),
        ("long stream;", "", "rdl_options.stream"),
        ("char keep;", "char keep; long more; char last;", None),
        ("long stream;", "long stream; long more;", None),
        ("RDL_SECOND", "RDL_SECOND, RDL_THIRD", None),
        ('"1"', '"2"\nint rdl_more(void);', None),
    ],
)
def test_changes_to_a_header(header, tmp_path, old, new, blamed):
    after = read_header(tmp_path, edited(HEADER, old, new))
    judge(c_surface.RECORD, tmp_path, header, after, blamed)


MODULE = """
from typing import NamedTuple, TypedDict, Unpack
class Row(NamedTuple):
    name: str
    error: float
class _Options(TypedDict):
    seed: int
def run(x, scheme="e4m3", *, out=None): ...
class _Base(dict):
    def __init__(self, *, seed=0): ...
    def step(self, closure): ...
class Layer(_Base):
    def __init__(self, size, **options: Unpack[_Options]):
        self.count = 0
    @property
    def shape(self): ...
    @classmethod
    def load(cls, path): ...
"""


def read_module(path, text, monkeypatch):
    path.write_text(text)
    spec = importlib.util.spec_from_file_location("sample", path)
    monkeypatch.setitem(sys.modules, "sample", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return python_surface.describe_modules([module], "sample")


@pytest.mark.parametrize(
    ("old", "new", "blamed"),
    [
        ("def run", "def _run", "run"),
        ("(x,", "(y,", "run"),
        ('"e4m3"', '"e5m2"', "run"),
        ('="e4m3"', "", "run"),
        ('scheme="e4m3", *', '*, scheme="e4m3"', "run"),
        ("(x,", "(x, /,", "run"),
        ("(x,", "(x, mode=0,", "run"),
        (", *, out=None", "", "run"),
        ("out=None", "out=None, mode", "run"),
        ("seed=0", "seed=1", "Layer"),
        ("seed: int", "key: int", "Layer"),
        ("(dict)", "", "Layer is a dict"),
        ("closure", "function", "Layer.step"),
        ("self.count", "self._count", "Layer.count"),
        ("@property", "", "Layer.shape"),
        ("@classmethod", "", "Layer.load"),
        ("name: str\n    error: float", "error: float\n    name: str", "Row unpacks as"),
        ("error: float", "error: float\n    more: int", "Row unpacks as"),
        ("out=None", "out=None, mode=0", None),
        (", *, out", ", out", None),
        ("path", "path, strict=True", None),
        ("closure", "closure=None", None),
        ("def run", "def more(): ...\ndef run", None),
    ],
)
def test_changes_to_a_module(tmp_path, monkeypatch, old, new, blamed):
    before = read_module(tmp_path / "before.py", MODULE, monkeypatch)
    after = read_module(tmp_path / "after.py", edited(MODULE, old, new), monkeypatch)
    judge(python_surface.RECORD, tmp_path, before, after, blamed)


@pytest.mark.parametrize(
    ("arguments", "kept"),
    [
        ("Tensor x, str scheme, Tensor? more=None", True),
        ("Tensor x, str scheme, Tensor? more", False),
        ("Tensor x, Tensor? more=None, str scheme", False),
    ],
)
def test_an_operator_may_gain_optional_arguments_at_its_end(arguments, kept):
    old, new = (f"operator ({each}) -> Tensor" for each in ("Tensor x, str scheme", arguments))
    assert python_surface.widens("op", old, new) is kept


FLAGS = {
    "model": {},
    "-o --output": {"required": True},
    "--seed": {"default": 0},
    "--layout": {"choices": ["native", "gguf"]},
    "--force": {"action": "store_true"},
}


def read_parser(command="pack", **changes):
    parser = argparse.ArgumentParser()
    child = parser.add_subparsers().add_parser(command)
    for names, options in (FLAGS | changes).items():
        if options is not None:
            child.add_argument(*names.split(), **options)
    return command_surface.describe(parser, "tool")


@pytest.mark.parametrize(
    ("changes", "blamed"),
    [
        ({"command": "store"}, "tool pack"),
        ({"--force": None}, "--force"),
        ({"--force": {}}, "--force"),
        ({"-o --output": None, "--output": {"required": True}}, "pack -o"),
        ({"--seed": {"default": 1}}, "--seed"),
        ({"--seed": {"required": True}}, "--seed"),
        ({"--layout": {"choices": ["native"]}}, "--layout=gguf"),
        ({"--scheme": {"required": True}}, "--scheme"),
        ({"data": {}}, "<2>"),
        ({"--scheme": {}}, None),
        ({"-o --output": {}}, None),
        ({"--layout": {"choices": ["native", "gguf", "other"]}}, None),
    ],
)
def test_changes_to_a_command(tmp_path, changes, blamed):
    judge(command_surface.RECORD, tmp_path, read_parser(), read_parser(**changes), blamed)
