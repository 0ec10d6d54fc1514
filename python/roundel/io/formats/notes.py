"""What a file's metadata says of its model. Such a file holds the model's own tensors, which
transformers must not rename or rebuild."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Self

from roundel.io.entries import Model

NOTES_VERSION = 1

NOTES_KEY = "roundel_model"


@dataclass
class Notes:
    """What a file's tensors do not say about the model. It is JSON in the file's metadata."""

    activations: dict[str, str] = field(default_factory=dict)  # Schemes, by layer.
    aliases: dict[str, str] = field(default_factory=dict)  # The stored name of each tied tensor.

    @staticmethod
    def layer_of(weight: str) -> str:
        """A weight's key in `activations`."""
        return "" if weight == "weight" else weight.removesuffix(".weight")

    @classmethod
    def of(cls, stored: Model) -> Self | None:
        """The notes of a file, if it has any."""
        texts = [shard.metadata.get(NOTES_KEY) for shard in stored.shards]
        if (text := next(filter(None, texts), None)) is None:
            return None
        try:
            fields = dict(json.loads(text))
            if (version := fields.pop("version")) == NOTES_VERSION:
                notes = cls(**fields)
                names = [*notes.activations.values(), *notes.aliases.values()]
                if all(isinstance(name, str) for name in names):
                    return notes
                raise TypeError(names)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"its metadata {NOTES_KEY!r} is damaged") from error
        raise ValueError(
            f"it was saved in version {version!r:.20} of the model format, but this Roundel reads "
            f"version {NOTES_VERSION}: upgrade it"
        )

    def as_metadata(self) -> dict[str, str]:
        """The pair that `of` reads."""
        return {NOTES_KEY: json.dumps({"version": NOTES_VERSION} | asdict(self))}


def with_notes(stored: Model, notes: Notes | None) -> Model:
    """Give every shard these notes, or none."""
    pair = {} if notes is None else notes.as_metadata()
    shards = [
        replace(shard, metadata={k: v for k, v in shard.metadata.items() if k != NOTES_KEY} | pair)
        for shard in stored.shards
    ]
    return replace(stored, shards=shards)


def without_activations(stored: Model) -> Model:
    """Forget the schemes of the layers' inputs, which a later quantizing must not bring back."""
    notes = Notes.of(stored)
    return stored if notes is None else with_notes(stored, replace(notes, activations={}))
