"""int4 for compressed-tensors, beside llm-compressor's GPTQ on the same tokens: time and KL."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import transformers

from bench.quality import runs
from bench.quality.texts import manual

TOKENS, WINDOW, SCORED = 8192, 512, 2048
# The model, the group, and how many layers of it to keep. The rows of the two small models are not
# whole groups of 128.
CASES = (("1.7B", 128, 3),)

_library: Any = transformers


def _prepare(size: str, layers: int, calibration: Path, folder: Path) -> None:
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    tokenizer = _library.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer.encode(calibration.read_text()[: 8 * TOKENS], verbose=False)[:TOKENS]
    model = _library.AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=layers)
    model.save_pretrained(folder / "floats")
    tokenizer.save_pretrained(folder / "floats")
    rows = [tokens[at : at + WINDOW] for at in range(0, TOKENS, WINDOW)]
    (folder / "tokens.json").write_text(json.dumps(rows))
    (folder / "text.txt").write_text(tokenizer.decode(tokens))


def _divergences(floats: Path, outputs: list[Path], text: Path) -> list[float]:
    command = [sys.executable, "-m", "roundel", "eval", floats, "--text", text, "--tokens", SCORED]
    command += ["--json", *(word for output in outputs for word in ("--also", output))]
    report = subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout
    return [row["kl_divergence"] for row in json.loads(report)["results"][1:]]


def main() -> None:
    """Print a table."""
    parser = argparse.ArgumentParser(prog="python -m bench.quality.gptq", description=__doc__)
    add = parser.add_argument
    add("--python", type=Path, required=True, help="that of an environment with llmcompressor")
    runs.add_options(parser)
    options = parser.parse_args()
    print("| Model | Group | Tool | Seconds | Processor seconds | KL on WikiText-2, the manual |")
    print("|---|--:|---|--:|--:|--:|")
    for size, group, layers in CASES:
        folder = options.folder / f"gptq-{size}"
        floats, ours, theirs = (folder / name for name in ("floats", "Roundel", "llm-compressor"))
        if not (folder / "text.txt").exists():
            _prepare(size, layers, options.calibration, folder)
        asked = ["-s", f"int4:group={group}", "--layout", "compressed-tensors"]
        asked += ["--calibrate", str(folder / "text.txt")]
        script = Path(__file__).with_name("llm_compressor.py")
        peer = options.python, script, floats, folder / "tokens.json", group, theirs
        costs = {
            ours: runs.quantize(floats, asked, ours, options.threads),
            theirs: runs.measured(peer, theirs, options.threads),
        }
        texts = options.test, manual(options.folder)
        scores = zip(*(_divergences(floats, list(costs), text) for text in texts), strict=True)
        for (output, cost), own in zip(costs.items(), scores, strict=True):
            times = f"{cost.seconds:.0f} | {cost.processor_seconds:.0f}"
            shown = ", ".join(f"{each:.4f}" for each in own)
            print(f"| {size}, {layers} layers | {group} | {output.name} | {times} | {shown} |")


if __name__ == "__main__":
    main()
