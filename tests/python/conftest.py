import gc
import os
import shlex
import zlib

import pytest

# The workers fill the cores, and idle OpenMP threads spin. Tests of threads set their own number.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Each full collection walks all that torch and transformers have defined.
gc.set_threshold(50_000)

# These take 15 s or more. They start first, so that no worker ends long after the others.
LONG_FILES = {
    "examples/test_recipes.py",
    "stability/test_packaging.py",
    "torch/distributed/test_distributed.py",
    "torch/int8/test_training.py",
    "torch/operators/test_onnx.py",
}


def pytest_collection_modifyitems(items):
    def is_short(item):
        return item.nodeid.partition("::")[0].removeprefix("tests/python/") not in LONG_FILES

    items.sort(key=is_short)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture
def rng(request):
    """Seeded by the test's name, so that a test draws the same alone as in the suite."""
    import numpy as np

    return np.random.default_rng(zlib.crc32(request.node.name.encode()))


@pytest.fixture
def run(capsys):
    """Gives the output of a `roundel` command that must succeed."""
    from roundel.cli import main

    def succeed(line):
        status = main(shlex.split(line))
        output = capsys.readouterr()
        assert (status, output.err) == (0, "")
        return output.out

    return succeed


@pytest.fixture
def one_seeded_thread():
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield
    torch.set_num_threads(threads)
