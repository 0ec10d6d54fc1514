"""Showing names that come from users and files, and sizes."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

_MOST_ENTRIES_SHOWN = 8


def printable(text: str) -> str:
    """Spell out control characters, which could move the cursor or break a line."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def abridged(scheme: object) -> str:
    """A scheme's text for a table or a legend, with only the ends of a long codebook."""

    def shorten(table: re.Match[str]) -> str:
        entries = table[0].split(",")
        if len(entries) <= _MOST_ENTRIES_SHOWN:
            return table[0]
        return f"{entries[0]},...{len(entries) - 2} more...,{entries[-1]}"

    return re.sub(r"table=\([^)]*\)", shorten, str(scheme))


@contextmanager
def naming(subject: object) -> Iterator[None]:
    """Put `subject` in front of the message of a ValueError raised inside."""
    try:
        yield
    except ValueError as error:
        raise ValueError(printable(f"{subject}: {error}")) from error


def byte_size(count: float) -> str:
    """Write a number of bytes in decimal units."""
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    """Write a count with its noun in the right number."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
