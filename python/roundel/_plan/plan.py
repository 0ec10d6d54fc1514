"""The one plan that quantizing, fake quantization, scoring and every file layout follow."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from roundel._fold import Fold
from roundel._patterns import Patterns, covers, hint
from roundel._plan import roles
from roundel._plan.guard import activation_scheme
from roundel._plan.roles import Role
from roundel._plan.rules import Rule
from roundel._scheme import Scheme
from roundel._storage import buffer_shapes
from roundel._text import abridged, byte_size, counted, naming, printable


@dataclass(frozen=True)
class Member:
    """One of a model's tensors, under all the names that it is tied to."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    nbytes: int
    role: Role
    fold: Fold | None = None  # With none, a scheme applies to the tensor as it lies.
    other_names: tuple[str, ...] = ()  # Its layers', and those that it has in a file.
    trained_under: Scheme | None = None  # What `lower` rounds it to.
    can_be_forced: bool = True  # False for what no scheme applies to, such as integers.

    @property
    def known_as(self) -> tuple[str, ...]:
        """All that a pattern may match."""
        return self.names + self.other_names

    def bytes_under(self, scheme: Scheme) -> int:
        """Raises ValueError if the scheme cannot group such a tensor."""
        shape = self.shape if self.fold is None else self.fold.matrix
        with naming(f"tensor {self.names[0]!r}"):
            return sum(map(math.prod, buffer_shapes(scheme, shape).values()))


@dataclass(frozen=True)
class Choice:
    """What becomes of one tensor."""

    member: Member
    scheme: Scheme | None
    """None if the tensor stays as it is."""
    reason: str
    asked: Scheme | None = None  # What its rule said, before any default.

    @property
    def name(self) -> str:
        """The tensor's first name."""
        return self.member.names[0]

    @property
    def nbytes(self) -> int:
        """The bytes that it will take."""
        return self.member.nbytes if self.scheme is None else self.member.bytes_under(self.scheme)

    def activations(self, asked: str | Scheme | None) -> Scheme | None:
        """`asked`, if the packed kernels multiply by this weight and so can quantize its inputs."""
        role, fold = self.member.role, self.member.fold
        is_matrix = len(self.member.shape) == 2 and role not in (roles.EMBEDDING, roles.POSITIONS)
        if fold is None or not (is_matrix or role is roles.EXPERTS):
            return None
        return activation_scheme(asked, fold.matrix[1])


class Plan(Mapping[str, Choice]):
    """A choice for each tensor, by its name. `print` shows them all."""

    def __init__(self, choices: Sequence[Choice]) -> None:
        self._choices = {choice.name: choice for choice in choices}
        self._by_any_name = {name: choice for choice in choices for name in choice.member.names}

    def __getitem__(self, name: str) -> Choice:
        return self._by_any_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._choices)

    def __len__(self) -> int:
        return len(self._choices)

    @property
    def quantized(self) -> list[Choice]:
        """The choices that have a scheme."""
        return [choice for choice in self.values() if choice.scheme is not None]

    @property
    def bytes_before(self) -> int:
        """Of all the tensors, with tied ones counted once."""
        return sum(choice.member.nbytes for choice in self.values())

    @property
    def bytes_after(self) -> int:
        """Likewise."""
        return sum(choice.nbytes for choice in self.values())

    def summary(self) -> list[str]:
        """A line for each scheme and each reason to stay."""
        groups: dict[tuple[Scheme | None, str], list[Choice]] = defaultdict(list)
        for choice in sorted(self.values(), key=lambda choice: choice.scheme is None):
            groups[choice.scheme, choice.reason].append(choice)
        rows = [
            (
                _shown(scheme),
                counted(len(some), "tensor"),
                byte_size(sum(choice.nbytes for choice in some)),
                f"{reason} ({some[0].name}{', ...' * (len(some) > 1)})",
            )
            for (scheme, reason), some in groups.items()
        ]
        return _aligned(rows, "<>><")

    def __repr__(self) -> str:
        rows = [("tensor", "shape", "scheme", "sums over", "size", "why")]
        for name, choice in self.items():
            fold = None if choice.scheme is None else choice.member.fold
            axes = "" if fold is None else "axis " + ",".join(map(str, fold.summed))
            shape = "x".join(map(str, choice.member.shape)) or "scalar"
            size = byte_size(choice.nbytes)
            rows.append((name, shape, _shown(choice.scheme), axes, size, choice.reason))
        total = f"{byte_size(self.bytes_after)} of tensors, from {byte_size(self.bytes_before)}."
        return "\n".join([*_aligned(rows, "<><<><"), total])


def _shown(scheme: Scheme | None) -> str:
    return "as it is" if scheme is None else abridged(scheme)


def _aligned(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(f"{c:{s}{w}}" for c, s, w in zip(row, sides, widths, strict=True)).rstrip()
        for row in cells
    ]


def make_plan(members: Sequence[Member], rules: Sequence[Rule]) -> Plan:
    """Give each tensor the first rule that matches it."""
    patterns = Patterns(rule.pattern for rule in rules)
    matching = ((rules[at] for at in patterns.covering(m.known_as)) for m in members)
    return Plan([_choose(m, next(own, None)) for m, own in zip(members, matching, strict=True)])


def _choose(member: Member, rule: Rule | None) -> Choice:
    role = member.role
    forced = rule is not None and rule.forces and member.can_be_forced
    if not (role.is_weight or forced):
        return Choice(member, None, role.description)
    if rule is None or rule.scheme is None:
        return Choice(member, None, "not chosen" if rule is None else f"matches {rule.pattern!r}")
    scheme, reason = rule.scheme, role.description
    if not (rule.singles_out(member.known_as) or member.trained_under == scheme):
        if role.stays:
            return Choice(member, None, reason, rule.as_written)
        if role.floor is not None and scheme.bits < 8:
            scheme = role.floor
        if member.bytes_under(scheme) > member.nbytes:
            return Choice(member, None, f"larger in {abridged(scheme)}", rule.as_written)
    return Choice(member, scheme, reason if role.is_weight else "named", rule.as_written)


def plan_weights(members: Sequence[Member], rules: Sequence[Rule]) -> Plan:
    """`make_plan`, which refuses a pattern or a plan that comes to nothing."""
    weights = [member for member in members if member.role.is_weight]
    if not weights:
        raise ValueError("the model has no float weight that can be quantized")
    names = [name for member in weights for name in member.known_as]
    packing = Patterns(rule.pattern for rule in rules if rule.scheme is not None)
    skipping = Patterns(rule.pattern for rule in rules if rule.scheme is None)
    idle = skipping.unmatched(n for m in members for n in m.known_as) + packing.unmatched(names)
    if idle:
        near = (m for m in members if any(covers(idle[0], name) for name in m.known_as))
        advice = next((f"{m.names[0]!r} is {m.role.description}" for m in near), None)
        raise ValueError(
            f"pattern {idle[0]!r} matches no layer that can be quantized; "
            f"{advice or hint(idle[0], names)}"
        )
    plan = make_plan(members, rules)
    if not plan.quantized:
        reasons = sorted({plan[member.names[0]].reason for member in weights})
        raise ValueError(f"the patterns leave no layer to quantize ({'; '.join(reasons):.300})")
    return plan
