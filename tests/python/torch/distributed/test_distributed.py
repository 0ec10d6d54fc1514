"""The scenarios in scenarios/, on four gloo ranks that torchrun starts once, on loopback.

Only the scenarios that pytest selects are run: choose them with -k. Under -s, what the ranks
print is shown, with each scenario's processor time.
"""

import fcntl
import os
import pathlib
import re
import socket
import sys

import pytest

from support import children

RANKS = 4
FOLDER = pathlib.Path(__file__).parent / "scenarios"
SCENARIOS = [
    f"{path.stem}.{name}"
    for path in sorted(FOLDER.glob("[!_]*.py"))
    for name in re.findall(r"^def scenario_(\w+)", path.read_text(), re.MULTILINE)
]
# The ranks are forked, so they share the slow imports that the launcher makes first.
TORCHRUN = """
import fsspec, gc, pytest, roundel.torch, sympy.tensor.tensor, torch.export._trace
import torch.distributed.checkpoint, torch.distributed.fsdp, torch.distributed.run
gc.freeze()
torch.distributed.run.main()
"""


def launch(folder, names):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["-c", TORCHRUN, f"--nproc-per-node={RANKS}"]
    command += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    command += ["--start-method=fork", "--run-path", FOLDER / "_run.py", folder, *names]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    finished = children.python(
        *command, after=children.TORCH, check=False, GLOO_SOCKET_IFNAME=loopback
    )
    return finished.stdout + finished.stderr


def passed(folder, name):
    return all((folder / f"{name}.{rank}.passed").exists() for rank in range(RANKS))


def run(folder, names):
    """A failure ends a launch, and the scenarios after it get another."""
    while names:
        output = launch(folder, names)
        print(output)
        names = [name for name in names if not passed(folder, name)]
        if names:
            (folder / f"{names.pop(0)}.log").write_text(output)


@pytest.fixture(scope="session")
def results(request, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    # The workers of xdist share one launch.
    folder = (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "distributed"
    folder.mkdir(exist_ok=True)
    chosen = [item for item in request.session.items if "results" in item.fixturenames]
    names = [item.callspec.params["name"] for item in chosen if item.module.__name__ == __name__]
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "launched").exists():
            (folder / "launched").touch()
            run(folder, names)
    return folder


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(results, name):
    if not passed(results, name):
        reports = sorted(results.glob(f"{name}.*.failed")) or results.glob(f"{name}.log")
        pytest.fail("\n".join(f"{p.name}:\n{p.read_text()}" for p in reports), pytrace=False)
    print(f"{name}: {sum(float(p.read_text()) for p in results.glob(f'{name}.*.passed')):.1f} s")
