"""Compiling a C program against the static library that the extension was built from."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
STRICT = ["-std=c11", "-pedantic", "-Wall", "-Wextra", "-Wconversion", "-Werror"]


def compile_c(directory, *sources, flags=STRICT):
    compiler = shlex.split(os.environ.get("CC", "cc"))
    # A build that made the extension is for this machine, and has no sanitizer.
    archives = [
        path for path in ROOT.glob("build/*/libroundel.a") if (path.parent / "python").is_dir()
    ]
    if not archives or not shutil.which(compiler[0]):
        pytest.skip("needs a C compiler, and the libroundel.a that `make extension` builds")
    archive = max(archives, key=lambda path: path.stat().st_mtime)
    program = directory / "program"
    includes = [f"-I{ROOT / 'include'}", f"-I{directory}"]
    libraries = [archive, "-lm", "-pthread"]
    subprocess.run([*compiler, *flags, *includes, *sources, *libraries, "-o", program], check=True)
    return program
