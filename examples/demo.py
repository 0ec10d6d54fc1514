"""Quantize a model's weights under several schemes, and print size, error and speed.

Usage: python examples/demo.py [MODEL]

MODEL is a hub name or a local path. Without a network the demo runs on generated weights.
This is the work of `roundel compare MODEL`, which has more options.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from roundel import Scheme
from roundel.cli.commands.compare import DEFAULT_SCHEMES, print_results
from roundel.cli.failures import run_guarded
from roundel.cli.measuring.measure import measure
from roundel.cli.selection import select
from roundel.cli.terminal import say
from roundel.io import hub
from roundel.io.entries import Entry, Model, Shard
from roundel.io.reading import open_path

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def generated_model() -> Model:
    """Matrices of a small transformer's sizes, heavy-tailed as trained weights are."""
    generator = np.random.default_rng(0)
    shapes = {"embedding": (8192, 384), "attention": (1152, 384), "feed_forward": (1536, 384)}
    entries = [
        Entry.holding(f"{name}.weight", (0.02 * generator.standard_t(6, shape)).astype(np.float32))
        for name, shape in shapes.items()
    ]
    return Model(Path("generated"), [Shard("generated", entries)])


def demo(name: str) -> None:
    """Compare the default schemes on a model, or on generated weights if the hub is away."""
    try:
        model = open_path(hub.locate(name))
        say(name)
    except hub.HubError as error:
        # The default model exists, so a refusal of it comes from something in the way.
        if name != DEFAULT_MODEL and not isinstance(error, hub.HubUnreachableError):
            raise
        say(f"{name}: {error.reason}.")
        say("Running on generated weights instead.")
        model = generated_model()
    print_results(model, measure(select(model), map(Scheme, DEFAULT_SCHEMES)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Compare quantization schemes on a model.")
    parser.add_argument("model", metavar="MODEL", nargs="?", help=f"default: {DEFAULT_MODEL}")
    options = parser.parse_args()
    sys.exit(run_guarded(lambda: demo(options.model or DEFAULT_MODEL)))
