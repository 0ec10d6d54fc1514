"""Which files of a directory belong to its model, besides the weights.

A directory may also hold notes, data and logs, so a file is taken only for a reason: its name is
one that a loader looks for, or it is code that the configuration leads to.
"""

import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from roundel.io import directory
from roundel.io.formats import model_json
from roundel.io.text import open_text

_SETTINGS = (
    r"(|generation_|tokenizer_|audio_tokenizer_|(video_|image_)?(pre)?processor_|adapter_"
    r"|sentence_\w+_|router_|open_clip_)config\.json"
)
_FILE = re.compile(
    "|".join(
        (
            _SETTINGS,
            r"(modules|config_sentence_transformers|params|modelcard|chat_template)\.json",
            r"(tokenizer|tekken|special_tokens_map|added_tokens|normalizer|emoji|byte_maps)\.json",
            r"word_(pronunciation|shape)\.json",
            r"(entity_|target_)?vocab(-src|-tgt)?\.(json|txt)|(merges|dict)\.txt|bpe\.codes",
            r"\w*(tokenizer|spiece|sentencepiece|spm|tiktoken)\w*(\.bpe)?\.model(\.v\d\w*)?",
            r"\w[\w.-]*\.(spm|tiktoken|tokenizer)|chat_template\.jinja",
            r"(?i:readme(_\w\w)?\.md|(model_)?(licen[cs]e|notice)([-_]\w+)?(\.md|\.txt)?)",
            r"USE_POLICY\.md",
        )
    )
)
_TEMPLATE = re.compile(rf"{directory.TEMPLATES_FOLDER}/[^./][^/]*\.jinja")
_IN_GGUF = re.compile(
    r"((|generation_|tokenizer_)config|tokenizer|special_tokens_map|added_tokens|vocab)\.json"
    r"|merges\.txt|tokenizer\.model(\.v\w+)?|chat_template\.jinja"
)
_MODULES = "modules.json"
_CLASS = re.compile(r"""["']([\w-]+)\.\w+["']""")  # As in an auto_map: module.Class.
_IMPORT = re.compile(r"^\s*from\s+\.(\w*)\s+import\s+(\([^)]*\)|.*)", re.MULTILINE)


def find(names: Collection[str], fetch: Callable[[str], Path]) -> list[str]:
    """Choose among `names`. `fetch` gives the path at which one of them can be read."""
    present = set(names)
    found = {name for name in present if _is_known(name)}
    if any(name.endswith(".py") for name in present):
        waiting = [name for name in found if name == _MODULES or re.fullmatch(_SETTINGS, name)]
        while waiting:
            code = {f"{module}.py" for module in _modules_named(fetch(waiting.pop()))}
            waiting += (new := (code & present) - found)
            found |= new
    return sorted(found)


def is_in_gguf(name: str) -> bool:
    """Whether a GGUF file's metadata takes the place of this companion."""
    return bool(_IN_GGUF.fullmatch(name) or _TEMPLATE.fullmatch(name))


def _is_known(name: str) -> bool:
    folder, _, file = name.rpartition("/")
    if directory.MODULE_FOLDER.fullmatch(folder):
        return bool(_FILE.fullmatch(file)) or file in directory.USUAL_FILES
    return bool(_FILE.fullmatch(name) or _TEMPLATE.fullmatch(name))


def _modules_named(path: Path) -> Iterator[str]:
    if path.suffix == ".py":
        for module, names in _IMPORT.findall(_text_of(path)):
            yield from [module] if module else re.findall(r"\w+", names)
    elif path.name == _MODULES:
        yield from _CLASS.findall(_text_of(path))
    else:
        settings = model_json.read(path)
        for part in (settings, *(each for each in settings.values() if isinstance(each, dict))):
            yield from _CLASS.findall(str([part.get("auto_map"), part.get("custom_pipelines")]))


def _text_of(path: Path) -> str:
    with open_text(path, "replace") as file:
        return file.read()
