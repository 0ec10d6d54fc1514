"""What the user asks for: patterns on names, each with a scheme."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from roundel._patterns import covers
from roundel._scheme import Scheme, sets, with_defaults

Schemes: TypeAlias = str | Scheme | Mapping[str, str | Scheme | None]


@dataclass(frozen=True)
class Rule:
    """With no scheme, what matches stays as it is."""

    pattern: str
    scheme: Scheme | None
    as_written: Scheme | None = None  # Before `for_models`.
    forces: bool = False  # Whether it takes any float tensor that matches, weight or not.

    @classmethod
    def of(cls, pattern: object, text: str | Scheme | None, *, forces: bool = False) -> "Rule":
        """Check a user's pair."""
        if not isinstance(pattern, str):
            raise TypeError(f"a pattern must be a str, not {pattern!r:.60}")
        if text is None:
            return cls(pattern, None)
        return cls(pattern, for_models(text), Scheme(text), forces)

    def singles_out(self, names: Iterable[str]) -> bool:
        """Whether it spells a layer's own name, as `*.gate` does and `layers.*` does not."""
        own = _last_part(self.pattern)
        matching = (name for name in names if covers(self.pattern, name))
        return self.forces or (
            set(own) != {"*"} and any(covers(own, _last_part(name)) for name in matching)
        )


def _last_part(name: str) -> str:
    return name.removesuffix("weight").removesuffix(".").rpartition(".")[2]


def parse(weights: Schemes, skip: str | Iterable[str] = ()) -> list[Rule]:
    """The arguments of `quantize_model`, in the order in which they are tried."""
    if not isinstance(skip, Iterable):
        raise TypeError(f"skip must be a pattern or a list of them, not {skip!r:.60}")
    if not isinstance(weights, str | Scheme | Mapping):
        raise TypeError(f"weights must be a scheme or a dictionary of them, not {weights!r:.60}")
    pairs: list[tuple[str, str | Scheme | None]]
    pairs = [(pattern, None) for pattern in ([skip] if isinstance(skip, str) else skip)]
    pairs += weights.items() if isinstance(weights, Mapping) else [("*", weights)]
    return [Rule.of(*pair) for pair in pairs]


def for_models(text: str | Scheme) -> Scheme:
    """Give groups to an integer that has none: one scale for a whole matrix ruins a model."""
    scheme = Scheme(text)
    if scheme.kind not in ("int", "uint"):
        return scheme
    if scheme.bits >= 8:
        return with_defaults(text, group="row")
    if sets(text, "group"):
        return scheme
    return with_defaults(text, group=32, scale_format=Scheme("fp16"))
