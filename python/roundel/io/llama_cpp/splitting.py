"""llama.cpp's pre-tokenizers for byte-level BPE, each known by how it splits text."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

_DIGIT = r"\p{N}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = _WORD + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACE
_QWEN2 = _WORD + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACE
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACE
)
_LEAVE_NO_GAPS = (_GPT2, _LLAMA3, _QWEN2, _TEKKEN)


class Splitting(NamedTuple):
    """Patterns that split text in turn, and whether a piece that is a token skips the merges."""

    patterns: tuple[str, ...]
    ignore_merges: bool = False


# A file gets the first of the names.
_NAMES = {
    Splitting((_GPT2,)): ("gpt-2", "phi-2", "mpt", "olmo", "gigachat", "mellum", "trillion"),
    Splitting((_DIGIT, _GPT2)): ("smollm", "starcoder", "refact", "exaone", "minerva-7b"),
    Splitting((_LLAMA3,), True): ("llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0"),
    Splitting((_LLAMA3,)): ("dbrx", "smaug-bpe"),
    Splitting((_QWEN2,)): ("qwen2", "deepseek-r1-qwen", "megrez"),
    Splitting((_TEKKEN,), True): ("tekken", "pixtral"),
}
SPLITTINGS = {name: splitting for splitting, names in _NAMES.items() for name in names}
# A file that does not say whether text starts with the BOS token leaves it to these.
STARTING_WITH_BOS = {name for name, each in SPLITTINGS.items() if each.ignore_merges}


def steps_of(part: Mapping[str, Any] | None) -> Iterator[Mapping[str, Any]]:
    """Those of a normalizer or pre-tokenizer in tokenizer.json, with sequences taken apart."""
    if part is not None and part["type"] == "Sequence":
        for each in part.get("pretokenizers") or part.get("normalizers") or ():
            yield from steps_of(each)
    elif part is not None:
        yield part


def name_of(steps: list[Mapping[str, Any]], ignore_merges: bool) -> str | None:
    """llama.cpp's name for these steps, if it has one."""
    *splits, last = steps
    if last["type"] != "ByteLevel" or last["add_prefix_space"]:
        return None
    patterns = (*map(_pattern_of, splits), *[_GPT2] * last["use_regex"])
    return _NAMES.get(Splitting(patterns, ignore_merges), [None])[0]


def _pattern_of(step: Mapping[str, Any]) -> str:
    if step["type"] == "Digits" and step["individual_digits"]:
        return _DIGIT
    if step["type"] != "Split":
        return ""
    pattern: str = step["pattern"].get("Regex", "")
    # Some files have the characters themselves in place of these escapes.
    pattern = pattern.replace("\r", r"\r").replace("\n", r"\n")
    keeps_matches = step["behavior"] == "Removed" and step["invert"] and pattern in _LEAVE_NO_GAPS
    return pattern if step["behavior"] == "Isolated" or keeps_matches else ""


def steps_for(splitting: Splitting) -> list[dict[str, Any]]:
    """The inverse of `name_of`."""
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in splitting.patterns
    ]
    options = {"add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return [*splits, {"type": "ByteLevel", **options}]
