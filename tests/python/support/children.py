"""Python in a new process, which can import Roundel, the helpers and the tests' own modules.

Most of a child's time goes into importing NumPy or torch. With `after=NUMPY` or `after=TORCH` the
child is forked from a server that has imported those, but not Roundel. Leave `after` out where the
order of imports matters, or what Python or those libraries read from the environment as they start.
"""

import atexit
import functools
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import roundel

ROOT = Path(__file__).resolve().parents[3]
NUMPY = ("numpy", "ml_dtypes")
TORCH = (*NUMPY, "torch", "torch._dynamo")
SECONDS = 600


def environment(**variables):
    """This process's, less Roundel's settings, with the paths to import from."""
    inherited = {name: text for name, text in os.environ.items() if not name.startswith("ROUNDEL_")}
    paths = [Path(roundel.__file__).parents[1], ROOT / "tests" / "python", ROOT]
    paths += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return inherited | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, paths))} | variables


@functools.cache
def _server(modules):
    command = [sys.executable, "-P", Path(__file__).with_name("fork_server.py"), *modules]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    server = subprocess.Popen(command, env=environment(), **pipes)
    atexit.register(server.communicate)
    return server


def _forked(modules, arguments, env, cwd):
    server = _server(modules)
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as err:
        request = {"arguments": arguments, "environment": env, "outputs": [out.name, err.name]}
        request["cwd"] = os.path.abspath(cwd or ".")
        print(json.dumps([SECONDS, request]), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
        return subprocess.CompletedProcess(arguments, status, out.read(), err.read())


def python(*arguments, after=None, check=True, cwd=None, **variables):
    """Run `python` with these arguments and environment variables. Returns the finished process."""
    arguments, env = list(map(str, arguments)), environment(**variables)
    if after:
        finished = _forked(after, arguments, env, cwd)
    else:
        options = {"capture_output": True, "text": True, "timeout": SECONDS}
        finished = subprocess.run([sys.executable, *arguments], env=env, cwd=cwd, **options)
    assert not (check and finished.returncode), finished.stdout + finished.stderr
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
