"""Python in a new process, which can import Roundel, the helpers and the tests' own modules."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import roundel

ROOT = Path(__file__).resolve().parents[3]


def environment(**variables):
    """This process's, less Roundel's settings, with the paths to import from."""
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("ROUNDEL_")}
    paths = [Path(roundel.__file__).parents[1], ROOT / "tests" / "python", ROOT]
    paths += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return inherited | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths))} | variables


def python(*arguments, check=True, cwd=None, **variables):
    """Run `python` with these arguments and environment variables. Returns the finished process."""
    finished = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(**variables),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert not (check and finished.returncode), finished.stderr
    return finished


def run(script, *arguments, **options):
    """What a script prints. It starts with `import roundel`, and must succeed."""
    code = "import roundel\n" + textwrap.dedent(script)
    return python("-c", code, *arguments, **options).stdout.strip()


def call(function, *arguments, **options):
    """Call a module's function with text arguments, as `python` runs a script."""
    module, name = function.__module__, function.__name__
    code = f"import sys; from {module} import {name}; {name}(*sys.argv[1:])"
    return python("-c", code, *arguments, **options)
