"""Finding a model by a name that is either a local path or a repository on the Hugging Face hub."""

import errno
import logging
import os
import re
from functools import partial
from http import HTTPStatus
from pathlib import Path

from roundel.io import companions as companion_files
from roundel.io import directory
from roundel.io.entries import naming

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


def find(name: str, *, companions: bool) -> tuple[Path, list[str]]:
    """Likewise, with the names of all the files that the hub has, if it was asked."""
    if not name:
        raise ValueError("the model's name is empty")
    path = Path(os.path.expanduser(name))  # Path's own method raises on an unknown user.
    if os.path.lexists(path):
        return path, []
    is_file_name = name.lower().endswith(_FILE_SUFFIXES + directory.PICKLE_SUFFIXES)
    if is_file_name or not _REPOSITORY.fullmatch(name):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    try:
        return _fetch(name, companions)
    except HubError as error:
        # Where the parent directory exists, a mistyped path is the likelier story.
        if path.parent.is_dir():
            raise HubError(name, error.reason) from error
        raise


def _fetch(repository: str, companions: bool) -> tuple[Path, list[str]]:
    try:
        names = _list_files(repository)
    except HubUnreachableError as error:
        cached = _find_cached(repository)
        if cached is None:
            raise
        _log.warning("%s: %s; using its cached files", repository, error.reason)
        return cached, []

    with naming(repository):
        index = directory.find_index(names)
        wanted = [] if index else directory.find_weights(names)
    if index:
        _, weight_map = directory.read_index(_download(repository, index))
        wanted = sorted(set(weight_map.values()))
    # These say what the model is, and how foreign weights are packed.
    settings = [name for name in (directory.CONFIG, *directory.SETTINGS_FILES) if name in names]
    extras = companion_files.find(names, partial(_download, repository)) if companions else []
    paths = [_download(repository, name) for name in dict.fromkeys(wanted + settings + extras)]
    return paths[0].parent, names


def _list_files(repository: str) -> list[str]:
    from huggingface_hub import HfApi  # Slow to import, and seldom needed.

    try:
        # The client's downloads retry for a long time, so this one short request goes first.
        info = HfApi().model_info(repository, timeout=_TIMEOUT_SECONDS)
    except Exception as error:  # The types depend on the client's choice of HTTP library.
        raise _explain(repository, error, "has no such model that you may read") from error
    return [file.rfilename for file in info.siblings or []]


def _download(repository: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
            raise
        refusal = f"refused {name}; a gated model needs 'hf auth login'"
        raise _explain(repository, error, refusal) from error


def _find_cached(repository: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    for name in directory.USUAL_FILES:
        found = try_to_load_from_cache(repository, name)
        if isinstance(found, str):
            return Path(found).parent
    return None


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
