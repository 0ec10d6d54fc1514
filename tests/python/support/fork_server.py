"""`fork_server.py MODULE...` imports those modules, and then runs Python commands in forks.

It reads one request a line, as JSON, and answers each with the command's exit status.
"""

import atexit
import gc
import importlib
import json
import multiprocessing
import os
import runpy
import sys
import types


def run(arguments, environment, cwd, outputs):
    """Do as `python ARGUMENTS` does, for a script, -c or -m."""
    gc.set_threshold(50_000)  # As in conftest.py.
    gc.enable()
    atexit._clear()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    first, *rest = arguments
    try:
        if first == "-c":
            sys.argv, main = [first, *rest[1:]], types.ModuleType("__main__")
            sys.path.insert(0, "")
            sys.modules["__main__"] = main
            exec(rest[0], vars(main))
        elif first == "-m":
            sys.argv = rest
            sys.path.insert(0, cwd)
            runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        else:
            sys.argv = arguments
            sys.path.insert(0, os.path.dirname(os.path.abspath(first)))
            runpy.run_path(first, run_name="__main__")
    finally:
        atexit._run_exitfuncs()


def serve(modules):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    gc.disable()
    for module in modules:
        importlib.import_module(module)
    assert "roundel" not in sys.modules, "each fork must be the first to import it"
    gc.freeze()
    for line in sys.stdin:
        seconds, request = json.loads(line)
        child = multiprocessing.get_context("fork").Process(target=run, kwargs=request)
        child.start()
        child.join(seconds)
        child.terminate()
        child.join()
        print(child.exitcode, file=answers)


if __name__ == "__main__":
    serve(sys.argv[1:])
