"""Finding a model by a name that is either a local path or a repository on the Hugging Face hub."""

import errno
import glob
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

from roundel.io import companions as companion_files
from roundel.io import directory
from roundel.io.entries import naming
from roundel.io.formats import model_json

Check = Callable[[dict[str, Any]], object]

_TIMEOUT_SECONDS = 5
_REPOSITORY = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".safetensors", ".npy", ".npz", ".json", ".gguf", ".onnx", ".rdl")
_NOT_FOUND = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)

_log = logging.getLogger(__name__)


class HubError(OSError):
    """The hub did not supply a model."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name}: no such file or directory, and {reason}")
        self.reason = reason


class HubUnreachableError(HubError):
    """The hub gave no answer about a name that is very likely one of its own."""


def locate(name: str, *, companions: bool = False) -> Path:
    """Return the local path of a model, downloading its weights if `name` is not one.

    With `companions`, a download includes the configuration and tokenizer files.
    """
    return find(name, companions=companions)[0]


def find(name: str, *, companions: bool, check: Check | None = None) -> tuple[Path, list[str]]:
    """As `locate`, with the names of all the repository's files if the hub listed them.

    `check` may refuse a model by its config.json, before its weights are downloaded.
    """
    if not name:
        raise ValueError("the model's name is empty")
    path = Path(os.path.expanduser(name))  # Path's own method raises on an unknown user.
    if os.path.lexists(path):
        return path, []
    is_file_name = name.lower().endswith(_FILE_SUFFIXES + directory.PICKLE_SUFFIXES)
    if is_file_name or not _REPOSITORY.fullmatch(name):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    try:
        return _fetch(name, companions, check)
    except HubError as error:
        # Where the parent directory exists, a mistyped path is the likelier story.
        if path.parent.is_dir():
            raise HubError(name, error.reason) from error
        raise


def _fetch(repository: str, companions: bool, check: Check | None) -> tuple[Path, list[str]]:
    from huggingface_hub import HfApi, hf_hub_download, snapshot_download  # Slow to import.

    # Patterns cannot tell a model's weights from other copies of them, so the files are listed.
    # This request has a time limit, while a download would retry for long.
    try:
        info = HfApi().model_info(repository, timeout=_TIMEOUT_SECONDS)
    except Exception as error:  # The types depend on the client's choice of HTTP library.
        failure = _explain(repository, error, "has no such model that you may read")
        if not isinstance(failure, HubUnreachableError):
            raise failure from error
        if (cached := _cached(repository)) is None:
            raise failure from error
        _log.warning("%s: %s; using its cached files", repository, failure.reason)
        return cached, []
    names = [file.rfilename for file in info.siblings or []]

    def fetch(name: str) -> Path:
        with _downloading(repository):
            return Path(hf_hub_download(repository, name))

    with naming(repository):
        if check is not None and directory.CONFIG in names:
            check(model_json.read(fetch(directory.CONFIG)))
        index = directory.find_index(names)
        wanted = [index] if index else directory.find_weights(names)
    if index:
        wanted += sorted(set(directory.read_index(fetch(index))[1].values()))
    wanted += [directory.CONFIG, *directory.SETTINGS_FILES]
    if companions:
        wanted += companion_files.find(names, fetch)
    # The client would draw its progress bars even with nothing to download.
    cached, needed = _cached(repository), set(wanted).intersection(names)
    if cached and cached.name == info.sha and all((cached / name).exists() for name in needed):
        return cached, names
    with _downloading(repository):
        folder = snapshot_download(repository, allow_patterns=list(map(glob.escape, wanted)))
    return Path(folder), names


def _cached(repository: str) -> Path | None:
    """Its folder in the cache, if that has weights. Other programs fetch a tokenizer alone."""
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(repository, allow_patterns=[], local_files_only=True)
        names = os.listdir(folder)
        _ = directory.find_index(names) or directory.find_weights(names)
    except (FileNotFoundError, ValueError):
        return None
    return Path(folder)


@contextmanager
def _downloading(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
            raise
        refusal = "refused a file; a gated model needs 'hf auth login'"
        raise _explain(repository, error, refusal) from error


def _explain(repository: str, error: Exception, refusal: str) -> HubError:
    from huggingface_hub.errors import HFValidationError, OfflineModeIsEnabled

    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, HFValidationError):
        return HubError(repository, "it is not a valid hub name")
    if status in _NOT_FOUND:
        return HubError(repository, f"the hub {refusal} (HTTP {status})")
    if isinstance(error, OfflineModeIsEnabled):
        cause = "HF_HUB_OFFLINE is set"
    else:
        cause = f"HTTP {status}" if status else str(error).partition("\n")[0]
    reason = f"the hub cannot be reached ({cause or type(error).__name__})"
    return HubUnreachableError(repository, reason)
