"""A word-level GPT, and text for it that every machine has: the sources of Python's library."""

import re
import sysconfig
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

HEAD_WIDTH = 32

# Some installations lack these, or fill them with other packages or with generated tables.
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idlelib", "encodings"}
# A part of a name, a line break with its indentation, or any other visible character.
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|\n *|\S")


class Corpus(NamedTuple):
    train: NDArray[np.int32]
    held_out: NDArray[np.int32]


def read_corpus(vocabulary: int) -> Corpus:
    """Every tenth file is held out. Words are numbered by frequency, and the rarest share 0."""
    root = Path(sysconfig.get_path("stdlib"))
    train: list[str] = []
    held_out: list[str] = []
    files = (path for path in root.rglob("*.py") if not _LEFT_OUT & {*path.relative_to(root).parts})
    for index, path in enumerate(sorted(files)):
        words = _WORD.findall(path.read_text("utf-8", errors="replace"))
        (held_out if index % 10 == 0 else train).extend(words)
    common = Counter(train).most_common(vocabulary - 1)
    numbers = {word: number for number, (word, _) in enumerate(common, 1)}
    return Corpus(
        *(np.array([numbers.get(word, 0) for word in part], np.int32) for part in (train, held_out))
    )


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.before = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.after = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.before(x).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        heads = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        attended: Tensor = x + self.after(heads.transpose(1, 2).flatten(2))
        fed: Tensor = self.feed_forward(attended)
        return attended + fed


class Gpt(nn.Module):
    """The embedding is not tied to the output, so a rare word's row mostly has no gradient."""

    def __init__(self, vocabulary: int, context: int, width: int, layers: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.empty(context, width))
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(layers)))
        self.output = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False))
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss of predicting each word of rows of `context` + 1 from those before it."""
        logits = self.output(self.blocks(self.words(windows[:, :-1]) + self.positions))
        return nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())
