"""Reading a pickle as data: nothing that it names is imported, and so nothing is run."""

import io
import pickle
import pickletools
from collections.abc import Iterable, Iterator
from typing import Any, Self

_FROM_REGISTRY = ("EXT1", "EXT2", "EXT4")  # These would reach real objects, past find_class.
_MEMO_WRITES = ("PUT", "LONG_BINPUT")


class Record:
    """Stands for an object, or the result of a call, and only notes what it was to be made of."""

    kind = ""  # The class or function, with its module.
    arguments: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]
    elements: list[Any]

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        """A pickle may call this alone, and never `__init__`."""
        self = super().__new__(cls)
        self.arguments, self.state = (*arguments, *keywords.values()), None
        self.items, self.elements = {}, []
        return self

    def __call__(self, *arguments: Any) -> Self:
        """A method, as `getattr` would have given it."""
        return type(self)(self, *arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def extend(self, values: Iterable[Any]) -> None:
        """As for a list."""
        self.elements.extend(values)

    def __str__(self) -> str:
        """As a key, such as a member of an enum."""
        return ",".join(str(each) for each in self.arguments if isinstance(each, str | int))


class Persistent(Record):
    """A reference to data outside the pickle, with its identifier as the only argument."""

    def __setstate__(self, state: Any) -> None:
        raise ValueError("a persistent reference has no state")


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data), encoding="utf-8", errors="surrogateescape")
        self._classes: dict[str, type[Record]] = {}

    def find_class(self, module: str, name: str) -> type[Record]:
        if (kind := f"{module}.{name}") not in self._classes:
            self._classes[kind] = type("Record", (Record,), {"kind": kind})
        return self._classes[kind]

    def persistent_load(self, identifier: Any) -> Persistent | type[Record]:
        match identifier:
            case ("module", type() as kind, *_):  # Before torch 1.6, a class with its source.
                return kind
        return Persistent(identifier)


def load(stream: io.BytesIO) -> Any:
    """Read one pickle, and leave `stream` after it. Each object in it becomes a `Record`."""
    start = stream.tell()
    try:
        # The unpickler would allocate for whatever length or index the damage gives it.
        for count, (code, argument, _) in enumerate(pickletools.genops(stream)):
            if code.name in _FROM_REGISTRY or (code.name in _MEMO_WRITES and argument > count + 1):  # type: ignore[operator]
                raise ValueError(f"{code.name} {argument}")
        return _Unpickler(stream.getvalue()[start : stream.tell()]).load()
    except Exception as error:  # An unpickler raises whatever the damage leads it to.
        reason = str(error) or type(error).__name__
        raise ValueError(f"truncated, damaged, or not a checkpoint ({reason:.200})") from error


def records_in(value: object, seen: set[int]) -> Iterator[Record]:
    """Every record that `value` leads to, except through what is `seen`, which grows."""
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), Record):
            yield value
        if isinstance(value, Record | dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, Record):
                waiting += (value.arguments, value.state, value.items, value.elements)
            else:
                waiting += value.values() if isinstance(value, dict) else value
