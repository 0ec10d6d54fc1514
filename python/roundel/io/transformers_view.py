"""A model's directory as transformers may be given it."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from roundel.io import directory
from roundel.io.entries import Model, naming
from roundel.io.formats import model_json
from roundel.io.placeholders import first_bytes
from roundel.io.text import open_text

MAX_LAYERS = 10_000

_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers")
_SETTINGS = (directory.CONFIG, directory.GENERATION_CONFIG)
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "spiece.model")


@contextmanager
def view(path: Path, *, tokenizer: bool = False) -> Iterator[Path]:
    """Yield the directory, or a stand-in for it whose JSON is plain UTF-8 and names no code."""
    changed: dict[str, bytes] = {}
    for file in sorted(path.iterdir()):
        if file.name in _SETTINGS:
            content = model_json.read(file)
            with naming(file):
                if _screen(content) or not _is_plain_utf8(file):
                    changed[file.name] = json.dumps(content).encode()
        elif tokenizer:
            if file.name in _VOCABULARIES:
                with naming(file):
                    first_bytes(file)
            if file.suffix == ".json" and file.is_file() and not _is_plain_utf8(file):
                changed[file.name] = json.dumps(model_json.read(file)).encode()
    if not changed:
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        for file in path.absolute().iterdir():
            if file.name in changed:
                Path(folder, file.name).write_bytes(changed[file.name])
            else:
                Path(folder, file.name).symlink_to(file)
        yield Path(folder)


@contextmanager
def view_of(model: Model, *, tokenizer: bool = False) -> Iterator[Path]:
    """`view`, also of a file that stands for a directory. That view has no weights."""
    with ExitStack() as stack:
        path = model.path
        if model.companions is not None:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (path / directory.CONFIG).write_text(json.dumps(model.config))
            for name, make in model.companions.items():
                if tokenizer or name in _SETTINGS:
                    (path / name).write_bytes(make())
        yield stack.enter_context(view(path, tokenizer=tokenizer))


def check_weights(path: Path) -> None:
    """Check the shard index that transformers would follow, which need not be Roundel's choice."""
    name = (directory.read_config(path) or {}).get("transformers_weights")
    if name is None:
        name = next((each for each in directory.USUAL_FILES if (path / each).is_file()), "")
    elif not directory.is_plain_name(name):
        raise ValueError(
            f"{path / directory.CONFIG}: transformers_weights is {name!r:.200}, which is not a "
            "file beside it"
        )
    if name.endswith(".index.json"):
        directory.read_index(path / name)


def _is_plain_utf8(path: Path) -> bool:
    """transformers reads no other encoding, and no byte order mark."""
    with open_text(path) as file:
        return file.encoding == "utf-8"


def _screen(settings: dict[str, object], *, nested: bool = False) -> bool:
    """Remove what leads to code, or to settings that were not screened. Returns whether any did."""
    dropped = False
    for key, value in list(settings.items()):
        is_hub_kernel = "_implementation" in key and "/" in str(value)
        # trust_remote_code does not reach the parts of a model.
        if is_hub_kernel or key == "configuration_files" or (nested and key == "auto_map"):
            del settings[key]
            dropped = True
        elif isinstance(value, dict):
            dropped |= _screen(value, nested=True)
        elif key in _LAYER_COUNTS and isinstance(value, int) and value > MAX_LAYERS:
            raise ValueError(f"{key} is {value!r:.30}, but the limit is {MAX_LAYERS:,}")
    return dropped
