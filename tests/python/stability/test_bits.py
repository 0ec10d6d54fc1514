"""A seed gives the bits that it always gave."""

import json

import roundel
from stability.bit_stream import RECORD
from support.children import NUMPY, python


def test_the_hashes_are_the_oracles():
    RECORD.check()


def test_every_backend_gives_the_recorded_bits():
    # The collector would take a quarter of the time.
    code = "import gc; gc.disable(); from stability import bit_stream as b; b.print_every_backend()"
    printed = python("-c", code, after=NUMPY).stdout
    assert json.loads(printed) == dict.fromkeys(roundel.backends(), RECORD.read())
