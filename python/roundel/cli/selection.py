"""Which tensors of a model a command works on, and which random bits each one draws."""

import hashlib
from collections.abc import Sequence
from fnmatch import fnmatchcase

from roundel.cli.terminal import counted
from roundel.io.entries import FLOAT_DTYPES, Entry, Model


def select(model: Model, include: Sequence[str] = (), exclude: Sequence[str] = ()) -> list[Entry]:
    """Choose the tensors to quantize. A pattern or a choice that comes to nothing is an error."""
    entries = model.entries
    floats = [entry for entry in entries if _has_floats(entry)]
    if not floats:
        quantized = any(entry.quantized for entry in entries)
        raise ValueError(
            f"{model.path} is already quantized"
            if quantized
            else f"{model.path} holds no values of dtype {', '.join(FLOAT_DTYPES)}"
        )
    for pattern in include:
        _require_match("--include", pattern, floats, "unquantized float tensor")
    for pattern in exclude:
        _require_match("--exclude", pattern, entries, "tensor")

    if include:
        chosen = [entry for entry in floats if _matches(entry, include)]
    else:
        # Biases and norms are small and sensitive, but a file's only tensor is surely meant.
        chosen = [entry for entry in floats if len(entry.shape) >= 2 or len(entries) == 1]
        if not chosen:
            raise ValueError(
                f"{model.path} holds no unquantized float tensor of rank 2 or more; "
                "--include '*' takes those of any rank"
            )
    chosen = [entry for entry in chosen if not _matches(entry, exclude)]
    if not chosen:
        raise ValueError("--exclude leaves no tensor")
    return chosen


def share(chosen: Sequence[Entry], model: Model) -> str:
    """Say how much of a model was chosen, and by which rule if it is the default one."""
    entries = model.entries
    usual = [entry for entry in entries if _has_floats(entry) and len(entry.shape) >= 2]
    is_usual = [entry.name for entry in usual] == [entry.name for entry in chosen]
    rule = " (floats of rank 2 or more)" if is_usual and len(chosen) < len(entries) else ""
    return f"{len(chosen):,} of {counted(len(entries), 'tensor')}{rule}"


def stream_of(name: str) -> int:
    """Give each tensor its own random stream, whatever the order and sharding of the model."""
    try:
        encoded = name.encode(errors="surrogateescape")
    except UnicodeEncodeError:  # A surrogate that stands for no byte of a file's name.
        encoded = name.encode(errors="surrogatepass")
    digest = hashlib.sha256(encoded).digest()
    return int.from_bytes(digest[:8], "little")


def _has_floats(entry: Entry) -> bool:
    return entry.quantizable and entry.size > 0


def _matches(entry: Entry, patterns: Sequence[str]) -> bool:
    # A name that holds brackets is not a pattern for itself.
    return any(entry.name == pattern or fnmatchcase(entry.name, pattern) for pattern in patterns)


def _require_match(option: str, pattern: str, entries: Sequence[Entry], kind: str) -> None:
    if any(_matches(entry, [pattern]) for entry in entries):
        return
    wider = f"*{pattern.strip('*')}*"
    if any(_matches(entry, [wider]) for entry in entries):
        hint = f"a pattern covers the whole name, so try {wider!r}"
    else:
        hint = f"names look like {entries[0].name!r}"
    raise ValueError(f"{option} {pattern!r} matches no {kind}; {hint}")
