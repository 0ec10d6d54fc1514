"""A record is a text file of `name: description` lines, to which lines may only be added."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[2]


def never(*_):
    return False


@dataclass(frozen=True)
class Record:
    """`describe` gives today's lines. Only a line that `widens` the old one may replace it."""

    path: Path
    describe: Callable[[], dict[str, str]]
    widens: Callable[[str, str, str], bool] = never  # Of the name, the old text and the new.
    intrudes: Callable[[str, dict, dict], bool] = never  # Of a new name, the old lines and the new.

    def read(self):
        lines = self.path.read_text("utf-8").splitlines() if self.path.exists() else []
        return dict(line.split(": ", 1) for line in lines)

    def breaks(self, old, new):
        found = [f"removed: {name}: {text}" for name, text in old.items() if name not in new]
        for name, text in new.items():
            if name not in old:
                if self.intrudes(name, old, new):
                    found.append(f"added where it breaks callers: {name}: {text}")
            elif text != old[name] and not self.widens(name, old[name], text):
                found.append(f"changed: {name}: {old[name]}\n       to {text}")
        return found

    def _additions(self, new):
        old = self.read()
        if found := self.breaks(old, new):
            raise AssertionError(
                f"This breaks what {self.path.name} promises, and `make snapshot` refuses to "
                "record a break. Keep the old form working, or see "
                "docs/internals/stability-records.md.\n  " + "\n  ".join(found)
            )
        return [f"{name}: {text}" for name, text in new.items() if old.get(name) != text]

    def check(self):
        if added := self._additions(self.describe()):
            raise AssertionError(
                f"These are compatible, but not yet in {self.path.name}. Run `make snapshot` and "
                "commit what it writes.\n  " + "\n  ".join(added)
            )

    def update(self):
        """Returns the number of new lines."""
        new = self.describe()
        if added := self._additions(new):
            self.path.parent.mkdir(exist_ok=True)
            self.path.write_text("".join(f"{n}: {text}\n" for n, text in new.items()), "utf-8")
        return len(added)
