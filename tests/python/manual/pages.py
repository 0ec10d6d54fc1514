"""The blocks, links and anchors of the Markdown pages."""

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
    section: str  # As in a link: "c-api.md#ownership".


class Page:
    def __init__(self, path):
        self.blocks, self.links, self.anchors = [], [], []
        tokens = MarkdownIt().enable("table").parse(path.read_text("utf-8"))
        for at, token in enumerate(tokens):
            if token.type == "heading_open":
                self.anchors.append(self._anchor(tokens[at + 1]))
            elif token.type in ("fence", "code_block"):
                kind = token.info.strip() if token.type == "fence" else "indented"
                section = f"{path.name}#{''.join(self.anchors[-1:])}"
                self.blocks.append(Block(kind, token.content, path, token.map[0] + 1, section))
            for child in token.children or []:
                self.links += [child.attrs[name] for name in ("href", "src") if name in child.attrs]

    def _anchor(self, heading):
        """As GitHub makes it."""
        title = "".join(child.content for child in heading.children)
        anchor = first = re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
        repeats = 0
        while anchor in self.anchors:
            repeats += 1
            anchor = f"{first}-{repeats}"
        return anchor


def broken_links(path):
    broken = []
    for link in Page(path).links:
        if re.match(r"https?://", link):
            continue
        name, _, anchor = link.partition("#")
        target = path.parent / name if name else path
        if not target.exists() or (anchor and anchor not in Page(target).anchors):
            broken.append(link)
    return broken
