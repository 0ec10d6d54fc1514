"""A sample of each version of each stored format, in stored/NAME-vN with the values it holds."""

import ast
import contextlib
import io
import json
import re
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from roundel import Quantized, cli

from .records import HERE, ROOT

FOLDER = HERE / "stored"
EXPECTED = "expected.json"
# These number other projects' formats.
_FOREIGN = ("_IR_VERSION", "ERROR_UNSUPPORTED_PTX_VERSION")


def constants():
    """Every whole number in the source whose name ends in VERSION, by "path:name"."""
    found = {}
    for path in [*ROOT.glob("python/roundel/**/*.py"), *ROOT.glob("src/**/*.[ch]")]:
        if "VERSION" not in (text := path.read_text("utf-8")):
            continue
        if path.suffix == ".py":
            lines = (n for n in ast.parse(text).body if isinstance(n, ast.Assign | ast.AnnAssign))
            text = "\n".join(map(ast.unparse, lines))
        for name, number in re.findall(r"\b(\w*VERSION)(?:: \w+)?(?: =)? (\d+)\b", text):
            if name not in _FOREIGN:
                found[f"{path.relative_to(ROOT)}:{name}"] = int(number)
    return found


@dataclass(frozen=True)
class Format:
    name: str
    constant: str | None  # As `constants` names it. None if another project owns the format.
    write: Callable  # Fills a folder, and returns the values that it holds without reading it.
    read: Callable  # Returns the values that a folder holds.
    make_newer: Callable | None = None  # Of a folder and its version: raises that by one.
    same_bytes: bool = False  # Whether its version settles every byte.
    # A writer states the lowest version that holds a file, so a sample may span only some.
    since: int = 1
    until: int | None = None

    def version(self, known):
        return self.until or (known[self.constant] if self.constant else 1)

    def folder(self, version, root=FOLDER):
        return root / f"{self.name}-v{version}"

    def create(self, version, root=FOLDER):
        if (folder := self.folder(version, root)).exists():
            raise FileExistsError(f"{folder} stands for what users have stored: never replace it")
        with tempfile.TemporaryDirectory() as staged:
            values = plain(self.write(Path(staged)))
            lines = [f"{json.dumps(key)}: {text}" for key, text in values.items()]
            Path(staged, EXPECTED).write_text("{\n" + ",\n".join(lines) + "\n}\n")
            shutil.copytree(staged, folder)
        folder.chmod(0o755)
        return folder


def _simplify(thing):
    if isinstance(thing, Quantized):
        described = {"scheme": thing.scheme.expansion, "layout": thing.layout}
        return described | _simplify(thing.dequantize())
    if isinstance(thing, torch.Tensor):
        return {"dtype": str(thing.dtype).removeprefix("torch."), "values": thing.tolist()}
    return {"dtype": thing.dtype.name, "values": thing.astype(np.float64).tolist()}


def plain(values):
    """Each as JSON, whose text tells every two floats apart, 0 and -0 among them."""
    return {
        key: json.dumps(values[key], default=_simplify, separators=(",", ":"))
        for key in sorted(values)
    }


def command(*arguments):
    with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
        if cli.main(list(map(str, arguments))):
            raise RuntimeError(said.getvalue())


def substitute(path, old, new):
    data = path.read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, new))
