"""The code blocks of the Markdown pages. `make docs` checks their links."""

import re
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[3]
PATHS = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


@dataclass(frozen=True)
class Block:
    kind: str  # What follows the opening fence.
    code: str
    page: Path
    line: int  # Of the opening fence.
    section: str  # As in a link: "c.md#threads".


def blocks(path):
    tokens = MarkdownIt().parse(path.read_text("utf-8"))
    anchor = ""
    for at, token in enumerate(tokens):
        if token.type == "heading_open":
            anchor = re.sub(r"[^\w\- ]", "", tokens[at + 1].content.lower()).replace(" ", "-")
        elif token.type in ("fence", "code_block"):
            kind = token.info.strip() if token.type == "fence" else "indented"
            yield Block(kind, token.content, path, token.map[0] + 1, f"{path.name}#{anchor}")
