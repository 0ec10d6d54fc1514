"""The perplexity of Roundel's nf4 and of bitsandbytes' own, on the same layers and text.

Both leave the embedding and the output layer in float32. The method is that of `roundel eval`.
"""

import argparse
from pathlib import Path

import roundel
from bench.peers.matmul import nf4_model
from roundel.cli import evaluate, language_models, scoring
from roundel.cli.text_files import read_text
from roundel.io import hub


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.nf4_quality", description=__doc__)
    parser.add_argument("model", help="a Llama-like model's directory or hub name")
    parser.add_argument("text", type=Path)
    options = parser.parse_args()
    source = language_models.Source(hub.locate(options.model, companions=True))
    tokens = source.tokenize(read_text(options.text, 2**20))[: evaluate.DEFAULT_TOKENS]
    context = source.choose_context(None, evaluate.DEFAULT_CONTEXT)
    model = source.load()
    (ours,) = language_models.pack(model, [roundel.Scheme("nf4")], None, ["lm_head", "*embed*"], 0)
    others = [ours, nf4_model(model, portable=True)]
    scores = scoring.score(model, others, 2, scoring.Windows(tokens, source.opening(), context))
    for name, score in zip(("float32", "Roundel", "bitsandbytes"), scores, strict=True):
        print(f"{name:12}  perplexity {score.perplexity:.4f}  KL {score.kl_divergence:.5f}")


if __name__ == "__main__":
    main()
