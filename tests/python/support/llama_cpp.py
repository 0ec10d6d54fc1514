"""llama.cpp's programs, from the folder that LLAMA_CPP_PROGRAMS names."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

_NAMED = os.environ.get("LLAMA_CPP_PROGRAMS")
_FOLDER = Path(_NAMED).absolute() if _NAMED else None  # Tests change their directory.

needed = pytest.mark.skipif(not _FOLDER, reason="LLAMA_CPP_PROGRAMS names no folder; CI sets it")


def run(program, *arguments):
    command = [Path(_FOLDER, f"llama-{program}"), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout + "\n" + done.stderr


def _saved(model, text):
    path = Path(f"{model}.txt")
    path.write_bytes(text.encode())
    return path


def tokenize(model, text):
    output = run("tokenize", "-m", model, "-f", _saved(model, text), "--ids", "--no-escape")
    return json.loads(output[output.index("[") : output.index("]") + 1])


def predict(model, text, context, chunks=1):
    """The first windows of tokens, and the log-probabilities after each of their second halves."""
    path, exact = Path(f"{model}.logits"), ("-ctk", "f32", "-ctv", "f32", "-fa", "off")
    sizes = "-c", context, "-b", context, "--chunks", chunks, "-t", 1, "--no-warmup"
    run(
        "perplexity",
        "-m",
        model,
        "-f",
        _saved(model, text),
        "--save-all-logits",
        path,
        *sizes,
        *exact,
    )
    _, words, _ = np.fromfile(path, np.int32, 3, offset=8)
    tokens = np.fromfile(path, np.int32, chunks * context, offset=20)
    row = np.dtype([("step", "f4"), ("least", "f4"), ("codes", "u2", words + words % 2)])
    rows = np.fromfile(path, row, offset=20 + tokens.nbytes).reshape(chunks, -1)
    logs = rows["least"][..., None] + rows["step"][..., None] * rows["codes"][..., :words]
    return tokens.reshape(chunks, context), logs
