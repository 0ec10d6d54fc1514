import shlex
import zlib

import numpy as np
import pytest


@pytest.fixture
def rng(request):
    """Seeded by the test's name, so that a test draws the same alone as in the suite."""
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
