"""The index of patterns finds what trying each of them would."""

import random
from fnmatch import fnmatchcase

from roundel._patterns import Patterns


def test_it_agrees_with_fnmatch():
    pick = random.Random(0)

    def text(pieces):
        return "".join(pick.choices(pieces, k=pick.randrange(6)))

    plain = ["a", "b", ".", "a.", ".b", "[a]"]
    patterns = [text([*plain, "*", "*", "?", "[.b]", "[!a]", "["]) for _ in range(400)]
    index, hits = Patterns(patterns), 0
    for name in (text(plain) for _ in range(300)):
        expected = [at for at, p in enumerate(patterns) if p == name or fnmatchcase(name, p)]
        assert index.covering([name]) == expected
        hits += len(expected)
    assert hits > 1000
