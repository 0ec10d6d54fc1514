"""The CRC-32 of each array of a file, which lies as JSON under one key of the file's metadata."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

CHECKSUMS_VERSION = 1

KEY = "roundel.checksums"


@dataclass
class Checksums:
    """`by_command` marks an output of the `roundel` command, which `--force` may replace."""

    crc32: dict[str, int] = field(default_factory=dict)
    by_command: bool = False

    @classmethod
    def of(cls, metadata: Mapping[str, str]) -> Self:
        """Those of a file. Other tools and earlier releases write none."""
        if KEY not in metadata:
            return cls()
        try:
            fields = json.loads(metadata[KEY])
            if (version := fields["version"]) == CHECKSUMS_VERSION:
                sums = {name: int(text, 16) for name, text in fields["crc32"].items()}
                return cls(sums, fields["by_command"] is True)
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"its metadata {KEY!r} is damaged") from error
        raise ValueError(
            f"its checksums are in version {version!r:.20} of the format, but this Roundel reads "
            f"version {CHECKSUMS_VERSION}: upgrade it"
        )

    def as_text(self) -> str:
        """Its length does not depend on the sums, so a header can be filled in after its data."""
        sums = {name: f"{number:08x}" for name, number in self.crc32.items()}
        fields = {"version": CHECKSUMS_VERSION, "by_command": self.by_command, "crc32": sums}
        return json.dumps(fields, sort_keys=True, separators=(",", ":"))


def of_array(array: NDArray[Any]) -> int:
    """The sum of the bytes that store an array."""
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
