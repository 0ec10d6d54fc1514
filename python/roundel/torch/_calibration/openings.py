"""How the texts begin that a model writes for its own calibration.

One kind of text overfits, so these ask for many: each is a subject put into a form.
"""

import random
from collections.abc import Iterator

# fmt: off
_SUBJECTS = (
    "the Roman Empire", "volcanoes", "jazz music", "the French Revolution", "vaccines", "chess",
    "inflation", "the Pacific War", "photosynthesis", "football", "black holes", "copyright law",
    "Gothic cathedrals", "hurricanes", "silent films", "the Nile", "neural networks", "Buddhism",
    "railways", "medieval poetry", "coffee", "elections", "whales", "video games", "mortgages",
    "Japan", "prime numbers", "sleep", "sailing ships", "databases", "television drama", "Brazil",
)
_DOCUMENTS = (
    "This article is about {}. History The earliest",
    "{} - an encyclopedia entry\n\nIn 18",
    "LONDON (Tuesday) - Officials said yesterday that {}",
    "Chapter 3\n\n\"Tell me about {},\" she said, and",
    "Abstract. We study {} and show that",
    "Posted by a reader: honestly I never cared about {} until",
    "Review: a new book on {}. The author, born in",
    "Glossary of {}\n\n* ",
    "| Year | Event | Notes |\n|---|---|---|\n| 1911 | {} |",
    "Interview transcript.\nQ: How did you come to {}?\nA:",
)
_AS_THEY_ARE = (
    "def parse(", "#include <stdio.h>\n", "import numpy as np\n", "SELECT name,", "{\"id\": ",
    "<!DOCTYPE html>\n", "function load(", "$ git ", "NAME\n    ", "Theorem 2. Let $",
    "Problem: A train leaves", "Ingredients:\n- ", "1. The Licensee shall", "Dear Ms.",
    "Once upon a time", "La ciudad de", "Die Geschichte der", "Il était une fois", "今天的新闻",
    "История города", "He was born in", "The album was released", "The species is found",
)
_REQUESTS = (
    "Explain {} to a child.", "Write a short poem about {}.", "List five facts about {}.",
    "Write a Python program that has to do with {}.", "What are the arguments around {}?",
    "Make up an arithmetic problem about {}, and solve it step by step.",
)
# fmt: on


def openings(seed: int) -> Iterator[tuple[str, bool]]:
    """Endless texts, each with whether it is a request in a chat, and not a document's start."""
    rng = random.Random(seed)
    forms = [(form, False) for form in _DOCUMENTS * 3 + _AS_THEY_ARE]
    forms += [(form, True) for form in _REQUESTS * 2]
    while True:
        for form, is_request in rng.sample(forms, len(forms)):
            yield form.replace("{}", rng.choice(_SUBJECTS)), is_request
