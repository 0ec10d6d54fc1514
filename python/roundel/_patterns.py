"""Shell patterns over the dotted names of layers and tensors."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase


def covers(pattern: str, name: str) -> bool:
    """Whether it matches the whole name. One that holds brackets also stands for itself."""
    return name == pattern or fnmatchcase(name, pattern)


class Patterns:
    """Users give one for each layer, so each is filed under a part that a name must have."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._patterns = list(patterns)
        needed = [_plain_parts(pattern) for pattern in self._patterns]
        counts = Counter(part for parts in needed for part in parts)
        self._by_part: dict[str | None, list[int]] = defaultdict(list)
        for index, parts in enumerate(needed):
            self._by_part[min(parts, key=counts.__getitem__, default=None)].append(index)

    def covering(self, names: Iterable[str]) -> list[int]:
        """The indices, in order, of those that cover one of `names`."""
        found = {
            index
            for name in names
            for part in (None, *name.split("."))
            for index in self._by_part.get(part, ())
            if covers(self._patterns[index], name)
        }
        return sorted(found)

    def unmatched(self, names: Iterable[str]) -> list[str]:
        """Those that cover none of `names`."""
        used = set(self.covering(names))
        return [pattern for index, pattern in enumerate(self._patterns) if index not in used]


class Names:
    """Many names, to be searched by their starts and ends."""

    def __init__(self, names: Iterable[str]) -> None:
        self._forwards = sorted(names)
        self._backwards = sorted(name[::-1] for name in self._forwards)

    def __contains__(self, name: str) -> bool:
        return name in _first_from(self._forwards, name)

    def any_starts(self, text: str) -> bool:
        """Whether one of them starts with `text`."""
        return any(name.startswith(text) for name in _first_from(self._forwards, text))

    def any_ends(self, text: str) -> bool:
        """Whether one of them ends with `text`."""
        return any(name.startswith(text[::-1]) for name in _first_from(self._backwards, text[::-1]))


def _first_from(ordered: list[str], text: str) -> list[str]:
    at = bisect_left(ordered, text)
    return ordered[at : at + 1]


def hint(pattern: str, names: Sequence[str]) -> str:
    """Advice for a pattern that matches none of `names`."""
    wider = f"*{pattern.strip('*')}*"
    if any(covers(wider, name) for name in names):
        return f"a pattern covers the whole name, so try {wider!r}"
    return f"names look like {names[0]!r}"


def _plain_parts(pattern: str) -> list[str]:
    # A dot inside brackets would separate nothing.
    parts = pattern.split(".") if "[" not in pattern else pattern.partition("[")[0].split(".")[:-1]
    return [part for part in parts if "*" not in part and "?" not in part]
