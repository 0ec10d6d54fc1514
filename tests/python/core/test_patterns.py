"""The index of patterns finds what trying each of them would."""

import itertools
import random
from fnmatch import fnmatchcase

from roundel._patterns import Names, Patterns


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


def test_names_are_found_by_their_starts_and_ends():
    texts = ["".join(each) for size in range(4) for each in itertools.product("a.b", repeat=size)]
    for held in ([], texts[5::7], texts[20::3]):
        names = Names(held)
        for text in texts:
            assert (text in names) == (text in held)
            assert names.any_starts(text) == any(name.startswith(text) for name in held)
            assert names.any_ends(text) == any(name.endswith(text) for name in held)
