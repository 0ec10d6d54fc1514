"""A transformers tokenizer as GGUF metadata. One that llama.cpp would not follow is refused."""

import json
import re
from collections.abc import Mapping, Sequence
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np

from roundel.io.formats import model_json
from roundel.io.llama_cpp import splitting

PREFIX = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"
SPACE = "\u2581"  # SentencePiece's.
PREPEND_SPACE = {"type": "Prepend", "prepend": SPACE}
REPLACE_SPACE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
# llama.cpp stops at these, whatever the file says.
KNOWN_STOPS = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>"),
    *("<|endoftext|>", "<|end_of_text|>"),
)

_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_LOOKS_SPECIAL = re.compile("<[|\uff5c].*[|\uff5c]>")
_NOT_NORMALIZED = (
    "llama.cpp does not normalize text to NFC as this tokenizer does, so give it text in that form."
)
_SPACE_ADDED = (
    "llama.cpp, like SentencePiece, puts a space before all text, even where it follows a special "
    "token or has one already. This tokenizer.json does not."
)
_ASCII_CASE = (
    "llama.cpp splits a word where its case changes only between ASCII letters, and this tokenizer "
    "between any."
)


class Kind(IntEnum):
    """What `token_type` says of a token."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def describe(
    folder: Path, tokenizer: Any, size: int, generation: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """The metadata for a model of `size` tokens, and remarks on where llama.cpp still differs."""
    backend = _backend(folder, tokenizer)
    spec = json.loads(backend.to_str())
    model = spec["model"]
    if model["type"] != "BPE":
        raise ValueError(f"its tokenizer is {model['type']}, but only BPE is converted to GGUF")
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model[key]:
            raise ValueError(f"its tokenizer has the {key} {model[key]!r}, which llama.cpp lacks")
    tokens, kinds = _tokens(model["vocab"], tokenizer, size)
    steps = list(splitting.steps_of(spec["pre_tokenizer"]))
    normalizers = list(splitting.steps_of(spec["normalizer"]))
    if any(step["type"] == "ByteLevel" for step in steps):
        values, remarks = _byte_level(model, steps, normalizers)
    else:
        values, remarks = _spaces(steps, normalizers)
        _mark_bytes(model, kinds)
        values["scores"] = _scores(model, backend, tokens, kinds)
    values |= {"tokens": tokens, "token_type": np.array(kinds, np.int32)}
    values["clean_spaces"] = bool(tokenizer.clean_up_tokenization_spaces)
    templates = _templates(tokenizer.chat_template)
    values |= _special(tokenizer, tokens, generation, templates.get(TEMPLATE, ""))
    return {PREFIX + key: value for key, value in values.items()} | templates, remarks


def _backend(folder: Path, tokenizer: Any) -> Any:
    """tokenizer.json is what the model was trained with. A class may replace some of its steps."""
    from tokenizers import Tokenizer

    if (path := folder / "tokenizer.json").is_file():
        return Tokenizer.from_str(json.dumps(model_json.read(path)))
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"it has no tokenizer.json, and {type(tokenizer).__name__} gives none")
    return tokenizer.backend_tokenizer


def _tokens(vocab: Mapping[str, int], tokenizer: Any, size: int) -> tuple[list[str], list[Kind]]:
    """One for each row of the embedding. No model can be given an added token beyond those."""
    added = tokenizer.added_tokens_decoder
    tokens, kinds = [f"[PAD{index}]" for index in range(size)], [Kind.UNUSED] * size
    for text, index in vocab.items():
        if index < size:
            tokens[index], kinds[index] = text, Kind.NORMAL
        elif index not in added:
            raise ValueError(f"its tokenizer has token {index}, but the model has only {size}")
    never_in_text = {tokenizer.pad_token, tokenizer.unk_token, tokenizer.mask_token}
    never_in_text -= {tokenizer.bos_token, tokenizer.eos_token}
    for index, token in added.items():
        if index >= size:
            continue
        flags = [flag for flag in ("lstrip", "rstrip", "single_word") if getattr(token, flag)]
        if flags and token.content not in never_in_text:
            raise ValueError(f"its token {token.content!r} has {flags[0]}, which llama.cpp lacks")
        is_control = token.special or _LOOKS_SPECIAL.fullmatch(token.content)
        tokens[index] = token.content
        kinds[index] = Kind.CONTROL if is_control else Kind.USER_DEFINED
    return tokens, kinds


def _unequalled(part: str, steps: Sequence[Mapping[str, Any]]) -> ValueError:
    shown = json.dumps(steps, ensure_ascii=False)
    return ValueError(f"no {part} of llama.cpp is known to equal its tokenizer's: {shown:.400}")


def _byte_level(
    model: Mapping[str, Any], steps: list[Mapping[str, Any]], normalizers: list[Mapping[str, Any]]
) -> tuple[dict[str, Any], list[str]]:
    if normalizers not in ([], [{"type": "NFC"}]):
        raise _unequalled("normalizer", normalizers)
    if (name := splitting.name_of(steps, model["ignore_merges"])) is None:
        raise _unequalled("pre-tokenizer", [{"ignore_merges": model["ignore_merges"]}, *steps])
    values = {"model": "gpt2", "pre": name, "merges": list(map(" ".join, model["merges"]))}
    remarks = [_ASCII_CASE] * (name == "tekken")
    if normalizers:
        return values | {"normalizer.nfc": True}, [*remarks, _NOT_NORMALIZED]
    return values, remarks


def _spaces(
    steps: list[Mapping[str, Any]], normalizers: list[Mapping[str, Any]]
) -> tuple[dict[str, Any], list[str]]:
    """SentencePiece's way is a normalizer in older files, and a pre-tokenizer in newer ones."""
    values = {"model": "llama", "pre": "default"}
    if not steps:
        if normalizers not in ([PREPEND_SPACE, REPLACE_SPACE], [REPLACE_SPACE]):
            raise _unequalled("normalizer", normalizers)
        return values | {"add_space_prefix": PREPEND_SPACE in normalizers}, []
    if normalizers:
        raise _unequalled("normalizer", normalizers)
    scheme = steps[0].get("prepend_scheme")
    if steps != [metaspace(scheme)]:
        raise _unequalled("pre-tokenizer", steps)
    prefix = {"add_space_prefix": scheme != "never", "metaspace.prepend_scheme": scheme}
    return values | prefix, [_SPACE_ADDED] * (scheme != "never")


def metaspace(scheme: str | None) -> dict[str, Any]:
    """The pre-tokenizer that only writes spaces as SentencePiece does."""
    return {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}


def _mark_bytes(model: Mapping[str, Any], kinds: list[Kind]) -> None:
    vocab = model["vocab"]
    if not (model["byte_fallback"] and all(text in vocab for text in _BYTES)):
        raise ValueError("its tokenizer does not fall back on all 256 bytes, as llama.cpp needs")
    for text in _BYTES:
        kinds[vocab[text]] = Kind.BYTE
    if model["unk_token"] in vocab:
        kinds[vocab[model["unk_token"]]] = Kind.UNKNOWN


def _scores(model: Mapping[str, Any], backend: Any, tokens: list[str], kinds: list[Kind]) -> Any:
    """llama.cpp has no merges here: it joins the two pieces that make the best-scoring token."""
    if model["ignore_merges"]:
        raise ValueError("its tokenizer has ignore_merges, which llama.cpp lacks for this kind")
    bpe, ranks = backend.model, dict[str, int]()
    for rank, (left, right) in enumerate(model["merges"]):
        ranks.setdefault(left + right, rank)
    for text, kind in zip(tokens, kinds, strict=True):
        if kind is Kind.NORMAL and len(bpe.tokenize(text)) == 2:
            raise ValueError(
                f"llama.cpp would make the token {text!r}, which its tokenizer's merges do not"
            )
    return np.array([-ranks.get(text, len(model["merges"])) for text in tokens], np.float32)


def _templates(templates: str | Mapping[str, str] | None) -> dict[str, Any]:
    named = {"default": templates} if isinstance(templates, str) else dict(templates or {})
    values: dict[str, Any] = {TEMPLATE: named.pop("default")} if "default" in named else {}
    values |= {f"{TEMPLATE}.{name}": named[name] for name in sorted(named)}
    return values | ({f"{TEMPLATE}s": sorted(named)} if named else {})


def _special(
    tokenizer: Any, tokens: Sequence[str], generation: Mapping[str, Any], template: str
) -> dict[str, Any]:
    def ids(*given: Any) -> list[int]:
        flat = (each for one in given for each in (one if isinstance(one, list) else [one]))
        return list(dict.fromkeys(i for i in flat if type(i) is int and 0 <= i < len(tokens)))

    stops = ids(tokenizer.eos_token_id, generation.get("eos_token_id"))
    if not stops:
        raise ValueError("it has no eos_token, and llama.cpp would take an ordinary token for one")
    # llama.cpp has a default for the first too, which may be any token.
    bos = ids(tokenizer.bos_token_id, generation.get("bos_token_id"), stops)[0]
    bare, whole = (tokenizer.encode("a", add_special_tokens=add) for add in (False, True))
    forms = [(start, end) for start in (False, True) for end in (False, True)]
    found = [(start, end) for start, end in forms if whole == [bos] * start + bare + stops[:end]]
    if not found:
        raise ValueError(
            f"its tokenizer turns 'a' into {tokenizer.convert_ids_to_tokens(whole)}, but llama.cpp "
            "adds only a BOS token before the text and an EOS token after it"
        )
    others = [each for each in stops[1:] if tokens[each] not in KNOWN_STOPS]
    if len(others) > 2:
        raise ValueError(f"it stops at the tokens {stops}, but a GGUF file names at most three")
    others = others or [each for each in reversed(stops) if tokens[each] in template][:1]
    named = {
        "bos": [bos],
        "eos": stops,
        "eot": others,
        "eom": others[1:],
        "unknown": ids(tokenizer.unk_token_id),
        "padding": ids(tokenizer.pad_token_id, generation.get("pad_token_id")),
    }
    values = {f"{role}_token_id": some[0] for role, some in named.items() if some}
    return values | dict(zip(("add_bos_token", "add_eos_token"), found[0], strict=True))
