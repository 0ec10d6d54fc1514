"""Showing names that come from users and files."""

import re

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
