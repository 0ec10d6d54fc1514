"""llm-compressor's GPTQ on int4 in groups of 128. It runs in an environment of its own.

Usage: python llm_compressor.py MODEL TOKENS.json OUT
"""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any


def main(model: str, tokens: str, output: str) -> None:
    """With its defaults, but in float32, which is faster than bfloat16 on most processors."""
    names = "datasets", "llmcompressor", "llmcompressor.modifiers.quantization", "transformers"
    datasets, library, modifiers, transformers = map(import_module, names)
    rows = json.loads(Path(tokens).read_text())
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    # It refuses rows that are not whole groups, which the layout cannot hold.
    layers = ((name, getattr(each, "in_features", 0)) for name, each in loaded.named_modules())
    ignored = ["lm_head", *(name for name, width in layers if width % 128)]
    library.oneshot(
        model=loaded,
        processor=transformers.AutoTokenizer.from_pretrained(model),
        dataset=datasets.Dataset.from_dict({"input_ids": rows}),
        recipe=modifiers.GPTQModifier(targets="Linear", scheme="W4A16", ignore=ignored),
        max_seq_length=len(rows[0]),
        num_calibration_samples=len(rows),
    )
    loaded.save_pretrained(output, save_compressed=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
