"""The second text that models are scored on."""

from pathlib import Path
from pydoc_data.topics import topics


def manual(folder: Path) -> Path:
    """Python's language reference: technical English, which nothing is calibrated on."""
    path = folder / "manual.txt"
    path.write_text("\n".join(topics[name] for name in sorted(topics)))
    return path
