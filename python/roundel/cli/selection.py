"""Which tensors of a model a command works on, and which random bits each one draws."""

import hashlib
import re
from collections.abc import Sequence

from roundel._patterns import Patterns, hint
from roundel._text import counted
from roundel.io.entries import FLOAT_DTYPES, Entry, Model
from roundel.io.foreign import readers

DEQUANTIZE_FIRST = "run roundel dequantize on it first"


def select(model: Model, include: Sequence[str] = (), exclude: Sequence[str] = ()) -> list[Entry]:
    """Choose the tensors to measure. A pattern or a choice that comes to nothing is an error."""
    entries, floats = model.entries, floats_of(model)
    check_patterns(
        include, exclude, *([entry.name for entry in some] for some in (floats, entries))
    )
    included, excluded = Patterns(include), Patterns(exclude)
    if include:
        chosen = [entry for entry in floats if included.covering([entry.name])]
    else:
        # Biases and norms are small and sensitive, but a file's only tensor is surely meant.
        chosen = [entry for entry in floats if len(entry.shape) >= 2 or len(entries) == 1]
        if not chosen:
            is_packed = any(entry.quantized for entry in entries)
            advice = DEQUANTIZE_FIRST if is_packed else "--include '*' takes those of any rank"
            raise ValueError(
                f"{model.path} holds no unquantized float tensor of rank 2 or more; {advice}"
            )
    chosen = [entry for entry in chosen if not excluded.covering([entry.name])]
    if not chosen:
        raise ValueError("--exclude leaves no tensor")
    return chosen


def floats_of(model: Model) -> list[Entry]:
    """The tensors that a scheme can apply to. There must be some."""
    readers.check_not_foreign(model)
    if not (floats := [entry for entry in model.entries if _has_floats(entry)]):
        raise ValueError(
            f"{model.path} is already quantized; {DEQUANTIZE_FIRST}"
            if any(entry.quantized for entry in model.entries)
            else f"{model.path} holds no values of dtype {', '.join(FLOAT_DTYPES)}"
        )
    return floats


def check_patterns(
    include: Sequence[str], exclude: Sequence[str], floats: list[str], names: list[str]
) -> None:
    """Refuse a pattern that matches none of the names that it is for."""
    for option, patterns, known, kind in (
        ("--include", include, floats, "unquantized float tensor"),
        ("--exclude", exclude, names, "tensor"),
    ):
        if idle := Patterns(patterns).unmatched(known):
            raise ValueError(f"{option} {idle[0]!r} matches no {kind}; {hint(idle[0], known)}")


def share(chosen: Sequence[Entry], model: Model) -> str:
    """Say how much of a model was chosen, and by which rule if it is the default one."""
    entries = model.entries
    usual = [entry for entry in entries if _has_floats(entry) and len(entry.shape) >= 2]
    is_usual = [entry.name for entry in usual] == [entry.name for entry in chosen]
    rule = " (floats of rank 2 or more)" if is_usual and len(chosen) < len(entries) else ""
    return f"{len(chosen):,} of {counted(len(entries), 'tensor')}{rule}"


def stream_of(name: str) -> int:
    """Give each tensor its own random stream, whatever the order and sharding of the model."""
    # A file's name that is not Unicode counts as its bytes. Other surrogates stand for no byte.
    is_escaped = not re.search("[\ud800-\udc7f\udd00-\udfff]", name)
    encoded = name.encode(errors="surrogateescape" if is_escaped else "surrogatepass")
    digest = hashlib.sha256(encoded).digest()
    return int.from_bytes(digest[:8], "little")


def _has_floats(entry: Entry) -> bool:
    return entry.quantizable and entry.size > 0
