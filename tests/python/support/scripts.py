"""Running Python in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import roundel


def run(script, **variables):
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("ROUNDEL_")}
    package_parent = str(Path(roundel.__file__).parents[1])
    finished = subprocess.run(
        [sys.executable, "-c", "import roundel\n" + textwrap.dedent(script)],
        env=inherited | {"PYTHONPATH": package_parent} | variables,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.strip()
