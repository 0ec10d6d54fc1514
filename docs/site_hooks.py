"""Gives the site the repository's layout, so that one link works both there and in a clone.

MkDocs sees only docs/. These hooks add the Markdown files of the root, and a page for each source
file or folder that the manual links to.
"""

import os
import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).resolve().parents[1]


class _Source(File):
    """A page that shows a source file, or the names in a folder."""

    def __init__(self, path: Path, config: MkDocsConfig) -> None:
        name = _name(path)
        super().__init__(name, None, config.site_dir, False, dest_uri=f"{name}.html")
        self.inclusion = InclusionLevel.NOT_IN_NAV
        text = "\n".join(sorted(os.listdir(path))) if path.is_dir() else path.read_text("utf-8")
        self.content_string = (
            f"---\nsearch: {{exclude: true}}\n---\n# `{name}`\n\n"
            f"````{path.suffix[1:]}\n{text}\n````\n"
        )

    def is_documentation_page(self) -> bool:
        return True


def on_config(config: MkDocsConfig) -> None:
    """Expands the patterns of the nav."""
    for group in config["nav"]:
        ((title, patterns),) = group.items()
        if isinstance(patterns, list):
            paths = [path for pattern in patterns for path in sorted(ROOT.glob(pattern))]
            group[title] = list(dict.fromkeys(map(_name, paths)))


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Replaces the files of docs/ with those of the repository."""
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
    shown = [*pages, *ROOT.glob("docs/images/*")]
    linked = {
        (page.parent / link).resolve()
        for page in pages
        for link in re.findall(r"\]\(([^)#\s]+)", page.read_text("utf-8"))
    }
    sources = [path for path in linked - set(shown) if ROOT in path.parents and path.exists()]
    return Files(
        [
            *(file for file in files if file.src_dir != config.docs_dir),
            *(File(_name(path), str(ROOT), config.site_dir, False) for path in shown),
            *(_Source(path, config) for path in sources),
        ]
    )


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Drops the word after a fence's language, which is for tests/python/manual."""
    return re.sub(r"^( *```\w+) \w+$", r"\1", markdown, flags=re.MULTILINE)


def _name(path: Path) -> str:
    return path.relative_to(ROOT).as_posix()
