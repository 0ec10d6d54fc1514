"""A seed gives the bits that it always gave."""

import json
import os
import subprocess
import sys

import roundel
from stability.bit_stream import RECORD
from stability.records import HERE


def test_the_hashes_are_the_oracles():
    RECORD.check()


def test_every_backend_gives_the_recorded_bits():
    path = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    # The collector would take a quarter of the time.
    code = "import gc; gc.disable(); from stability import bit_stream as b; b.print_every_backend()"
    command = [sys.executable, "-c", f"{code}; gc.freeze()"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path})
    assert json.loads(printed) == dict.fromkeys(roundel.backends(), RECORD.read())
