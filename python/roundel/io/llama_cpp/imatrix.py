"""llama.cpp's importance matrices: for each weight, the mean square of each of its inputs."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from roundel._arrays import as_array
from roundel.io.entries import Entry, Model, naming
from roundel.io.formats import gguf
from roundel.io.llama_cpp import families
from roundel.io.output import atomic
from roundel.io.placeholders import first_bytes

if TYPE_CHECKING:
    from roundel import _interop

_SUMS, _COUNTS = ".in_sum2", ".counts"
_LONGEST_NAME = 63 - len(_SUMS)  # In bytes. ggml reads no longer name for a tensor.
_NOT_ONE = "is not an importance matrix of llama.cpp, or is truncated"


def load_importance(
    path: str | os.PathLike[str], model_type: str | None = None
) -> dict[str, NDArray[np.float32]]:
    """Read an importance matrix of llama.cpp, in its GGUF form or the older `.dat` one.

    Args:
        path: The file, as `llama-imatrix` or `save_importance` wrote it.
        model_type: "llama", "mistral", "qwen2", "qwen3" or "gpt2", to give the weights their names
            in such a model of transformers. By default they keep ggml's.

    Returns:
        The mean square of each weight's inputs: an array `[inputs]`, or `[experts, inputs]` for a
        stack of experts, which a `.dat` file holds flattened. An expert that saw no token gets
        ones.

    Raises:
        OSError: The file cannot be read.
        ValueError: It is damaged, or names a weight that such a model does not have.
    """
    path = Path(path)
    family = None if model_type is None else families.of_type(model_type)
    with naming(path):
        is_gguf = first_bytes(path).startswith(gguf.MAGIC)
        found = _read_gguf(path) if is_gguf else _read_dat(path.read_bytes())
        result = {}
        for name, means in found.items():
            if (own := name if family is None else family.names.from_ggml(name)) is None:
                raise ValueError(f"a {model_type} model has no weight for {name!r}")
            result[own] = _checked(name, means)
    return result


def save_importance(
    path: str | os.PathLike[str],
    importance: Mapping[str, "ArrayLike | _interop.Tensor"],
    *,
    tokens: int = 1,
    dataset: str = "",
) -> None:
    """Write an importance matrix that `llama-quantize --imatrix` takes, in the GGUF form.

    Args:
        path: The file to create or replace.
        importance: As `load_importance` gives it. transformers' names for the weights of the
            models listed there become ggml's, and any other name is kept.
        tokens: How many the means are over. It is their weight if `llama-imatrix` merges files.
        dataset: The name of the text, which `llama-quantize` records in its output.

    Raises:
        TypeError, ValueError: A name or an array is unfit, or a mean is negative or not finite.
    """
    if not isinstance(importance, Mapping):
        raise TypeError(
            f"importance must map names to arrays, not be a {type(importance).__name__}"
        )
    if not importance:
        raise ValueError("importance is empty, but must have a weight")
    if not isinstance(tokens, int | np.integer) or not 0 < tokens < 2**32:
        raise ValueError(f"tokens is {tokens!r:.30}, but must be an integer from 1 to 2^32 - 1")
    arrays: dict[str, NDArray[Any]] = {}
    for name, (given, values) in zip(check_names(importance), importance.items(), strict=True):
        means = np.atleast_2d(_checked(given, as_array(values, f"the importance of {given!r}")))
        with np.errstate(over="ignore"):
            arrays[name + _SUMS] = _checked(given, means * np.float32(tokens))
        arrays[name + _COUNTS] = np.full((len(means), 1), tokens, np.float32)
    metadata = {
        "general.type": "imatrix",
        "imatrix.datasets": [str(dataset)],
        "imatrix.chunk_count": 1,
        "imatrix.chunk_size": int(tokens),
    }
    file = gguf.new_file([Entry.holding(name, arrays[name]) for name in sorted(arrays)], metadata)
    with atomic.new_file(Path(path), replace=True) as output:
        gguf.write(output, Model(Path(path), [file]), by_command=False)


def check_names(given_names: Iterable[str]) -> list[str]:
    """Those that the weights have in a file."""
    names: dict[str, None] = {}
    for given in given_names:
        if not isinstance(given, str):
            raise TypeError(f"a weight's name must be a str, not {given!r:.60}")
        name = families.ggml_name(given) or given
        if name in names or len(name.encode()) > _LONGEST_NAME:
            raise ValueError(
                f"{given!r} is named {name!r} in an importance matrix, but each name must differ "
                f"and take at most {_LONGEST_NAME} bytes"
            )
        names[name] = None
    return list(names)


def is_importance(path: Path) -> bool:
    """Whether a file is such a matrix, in the GGUF form."""
    is_gguf = first_bytes(path).startswith(gguf.MAGIC)
    return is_gguf and gguf.read(path).metadata.get("general.type") == "imatrix"


def _checked(name: str, values: NDArray[Any]) -> NDArray[np.float32]:
    if values.ndim not in (1, 2) or not values.size or not np.can_cast(values.dtype, np.float64):
        raise ValueError(
            f"the importance of {name!r} is {values.dtype} of shape {values.shape}, but must be "
            "real numbers of shape [inputs] or [experts, inputs]"
        )
    with np.errstate(over="ignore"):
        means = values.astype(np.float32)
    if (unfit := ~(np.isfinite(means) & (means >= 0))).any():
        raise ValueError(
            f"the importance of {name!r} holds {values[unfit][0]}, but must be finite in float32 "
            "and not negative"
        )
    return means


def _read_gguf(path: Path) -> dict[str, NDArray[Any]]:
    entries = {entry.name: entry for entry in gguf.read(path).entries}
    found = {}
    for name in (name.removesuffix(_SUMS) for name in entries if name.endswith(_SUMS)):
        sums, counts = entries[name + _SUMS], entries.get(name + _COUNTS)
        if counts is None or not counts.size or sums.size % counts.size:
            raise ValueError(f"the sums and counts of {name!r} do not match")
        counted = counts.decoded().read().reshape(-1, 1)
        rows = sums.decoded().read().reshape(len(counted), -1)
        means = np.divide(rows, counted, out=np.ones(rows.shape, np.float32), where=counted > 0)
        found[name] = means[0] if len(means) == 1 else means
    if not found:
        raise ValueError(_NOT_ONE)
    return found


def _read_dat(data: bytes) -> dict[str, NDArray[Any]]:
    """A count of weights, then each one's name, number of calls, and means times that number."""
    at = 0

    def take(size: int) -> bytes:
        nonlocal at
        if not 0 < size <= len(data) - at:
            raise ValueError(_NOT_ONE)
        at += size
        return data[at - size : at]

    def number() -> int:
        return int.from_bytes(take(4), "little", signed=True)

    found = {}
    for _ in range(number()):
        name, calls = take(number()).decode(errors="replace"), number()
        found[name] = np.frombuffer(take(4 * number()), "<f4") / np.float32(max(calls, 1))
    if not found:
        raise ValueError(_NOT_ONE)
    return found
