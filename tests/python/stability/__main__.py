"""`make snapshot`: record what is new, and refuse to record a break."""

import sys

from . import bit_stream, c_surface, command_surface, python_surface, stored
from .stored_files import FORMATS as FILES
from .stored_torch import FORMATS as TORCH

RECORDS = [
    c_surface.RECORD,
    python_surface.RECORD,
    python_surface.COMPAT_RECORD,
    command_surface.RECORD,
    bit_stream.RECORD,
]


def main():
    if c_surface.CLANG is None:
        return "error: reading the headers needs clang: install it, or name it in CLANG"
    refusals = []
    for record in RECORDS:
        try:
            print(f"{record.path.name}: {record.update()} new lines")
        except AssertionError as refusal:
            refusals.append(f"error: {refusal}")
    known = stored.constants()
    for each in (*FILES, *TORCH):
        if not each.folder(each.version(known)).exists():
            print(f"stored/{each.create(each.version(known)).name}: new")
    return "\n".join(refusals) or 0


sys.exit(main())
