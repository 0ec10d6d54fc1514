"""The tokenizer of a GGUF file as the files that transformers reads.

transformers' own reader of GGUF files splits text in GPT-2's way under any name that it does not
know, such as SmolLM's, and so gives other tokens.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from roundel.io.formats import gguf
from roundel.io.llama_cpp import splitting, vocabulary
from roundel.io.llama_cpp.vocabulary import Kind

_ADDED = (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED)
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
_SENTENCEPIECE_DEFAULTS = {
    **{"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    **{"add_bos_token": True, "add_space_prefix": True},
}


class Source:
    """`obstacle` says why there can be no files, if so."""

    def __init__(self, file: gguf.File) -> None:
        values = file.values(vocabulary.PREFIX)
        self._is_bytes = values.get("model") == "gpt2"
        defaults = {"add_bos_token": str(values.get("pre")) in splitting.STARTING_WITH_BOS}
        self._values: dict[str, Any] = (
            defaults if self._is_bytes else _SENTENCEPIECE_DEFAULTS
        ) | values
        self._templates = file.values(vocabulary.TEMPLATE)
        self._tokens: list[str] = self._list("tokens", str)
        self._kinds = self._list("token_type", int) or [Kind.NORMAL] * len(self._tokens)
        self.obstacle = self._find_obstacle()

    def _list(self, key: str, kind: type) -> list[Any]:
        found = self._values.get(key)
        return found if isinstance(found, list) and found and isinstance(found[0], kind) else []

    def _find_obstacle(self) -> str | None:
        model, pre = self._values.get("model"), self._values.get("pre")
        if model not in ("gpt2", "llama"):
            return f"its model is {model!r:.60}"
        if self._is_bytes and str(pre) not in splitting.SPLITTINGS:
            return f"its pre-tokenizer is {pre!r:.60}"
        counts = {len(self._tokens), len(set(self._tokens)), len(self._kinds)}
        counts |= set() if self._is_bytes else {len(self._list("scores", float))}
        return None if self._tokens and len(counts) == 1 else "its vocabulary is damaged"

    def _id(self, role: str) -> int | None:
        found = self._values.get(f"{role}_token_id")
        return found if type(found) is int and 0 <= found < len(self._tokens) else None

    def special_ids(self) -> dict[str, Any]:
        """Those of a config. It stops wherever llama.cpp does."""
        known = (at for at, text in enumerate(self._tokens) if text in vocabulary.KNOWN_STOPS)
        given = map(self._id, ("eos", "eot", "eom"))
        stops = list(dict.fromkeys(each for each in (*given, *known) if each is not None))
        return {
            "bos_token_id": self._id("bos"),
            "eos_token_id": stops[0] if len(stops) == 1 else stops or None,
            "pad_token_id": self._id("padding"),
        }

    def files(self) -> dict[str, Callable[[], Any]]:
        """What makes the JSON of each."""
        return {"tokenizer.json": self._tokenizer, "tokenizer_config.json": self._config}

    def _config(self) -> dict[str, Any]:
        ids = {f"{own}_token": self._id(role) for role, own in _ROLES.items()}
        config: dict[str, Any] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": self._values.get("clean_spaces") is True,
            **{key: None if at is None else self._tokens[at] for key, at in ids.items()},
        }
        named = [
            {"name": key.removeprefix(".") or "default", "template": text}
            for key, text in self._templates.items()
            if isinstance(text, str)
        ]
        is_single = len(named) == 1 and "" in self._templates
        return config | (
            {"chat_template": self._templates[""] if is_single else named} if named else {}
        )

    def _tokenizer(self) -> dict[str, Any]:
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        pairs = list(enumerate(zip(self._tokens, self._kinds, strict=True)))
        while pairs and pairs[-1][1][1] == Kind.UNUSED:  # They only pad the embedding.
            pairs.pop()
        added = [
            {"id": at, "content": text, **flags, "special": kind != Kind.USER_DEFINED}
            for at, (text, kind) in pairs
            if kind in _ADDED
        ]
        steps, model = self._byte_level() if self._is_bytes else self._sentencepiece()
        return {
            "version": "1.0",
            "added_tokens": added,
            **steps,
            "post_processor": self._post_processor(),
            "model": {"type": "BPE", **model, "vocab": {text: at for at, (text, _) in pairs}},
        }

    def _byte_level(self) -> tuple[dict[str, Any], dict[str, Any]]:
        own = splitting.SPLITTINGS[self._values["pre"]]
        splits = splitting.steps_for(own)
        steps = {
            "normalizer": {"type": "NFC"} if self._values.get("normalizer.nfc") else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splits},
            "decoder": splits[-1],
        }
        merges = [merge.split(" ", 1) for merge in self._list("merges", str)]
        return steps, {"ignore_merges": own.ignore_merges, "merges": merges}

    def _sentencepiece(self) -> tuple[dict[str, Any], dict[str, Any]]:
        has_prefix = bool(self._values["add_space_prefix"])
        decoders = [
            {"type": "Replace", "pattern": {"String": vocabulary.SPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            *[{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * has_prefix,
        ]
        steps: dict[str, Any] = {"decoder": {"type": "Sequence", "decoders": decoders}}
        if scheme := self._values.get("metaspace.prepend_scheme"):
            steps["pre_tokenizer"] = vocabulary.metaspace(scheme)
        else:
            normalizers = [*[vocabulary.PREPEND_SPACE] * has_prefix, vocabulary.REPLACE_SPACE]
            steps["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
        rows = zip(self._tokens, self._kinds, self._values["scores"], strict=True)
        merges = _merges({text: score for text, kind, score in rows if kind == Kind.NORMAL})
        unknown = None if (at := self._id("unknown")) is None else self._tokens[at]
        return steps, {"unk_token": unknown, "byte_fallback": True, "merges": merges}

    def _post_processor(self) -> dict[str, Any]:
        ids = {role: self._id(role) for role in ("bos", "eos")}
        added = {
            r: at for r, at in ids.items() if at is not None and self._values.get(f"add_{r}_token")
        }

        def around(name: str, kind: int) -> list[dict[str, Any]]:
            before, after = (
                [{"SpecialToken": {"id": role, "type_id": kind}}] * (role in added) for role in ids
            )
            return [*before, {"Sequence": {"id": name, "type_id": kind}}, *after]

        return {
            "type": "TemplateProcessing",
            "single": around("A", 0),
            "pair": around("A", 0) + around("B", 1),
            "special_tokens": {
                role: {"id": role, "ids": [at], "tokens": [self._tokens[at]]}
                for role, at in added.items()
            },
        }


def _merges(scores: Mapping[str, float]) -> Sequence[tuple[str, str]]:
    """Every way to join two tokens into one, by its score.

    Runs of spaces all have one score, and llama.cpp then takes the leftmost pair, which is the one
    with the longer left part.
    """
    cuts = ((text[:at], text[at:]) for text in scores for at in range(1, len(text)))
    pairs = (pair for pair in cuts if pair[0] in scores and pair[1] in scores)
    return sorted(pairs, key=lambda pair: (-scores["".join(pair)], -len(pair[0]), -len(pair[1])))
