"""llm-compressor's GPTQ on int4 in groups. It runs in an environment of its own.

Usage: python llm_compressor.py MODEL TOKENS.json GROUP OUT
"""

import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Any


def main(model: str, tokens: str, group: str, output: str) -> None:
    """With its defaults, but in float32, which is faster than bfloat16 on most processors."""
    names = "torch", "llmcompressor", "llmcompressor.modifiers.quantization", "transformers"
    torch, library, modifiers, transformers = map(import_module, names)
    rows = json.loads(Path(tokens).read_text())
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": int(group)}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    library.oneshot(
        model=loaded,
        processor=transformers.AutoTokenizer.from_pretrained(model),
        dataset=torch.utils.data.DataLoader([{"input_ids": torch.tensor(row)} for row in rows]),
        recipe=modifiers.GPTQModifier(config_groups=groups, ignore=["lm_head"]),
        max_seq_length=len(rows[0]),
        num_calibration_samples=len(rows),
    )
    loaded.save_pretrained(output, save_compressed=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
