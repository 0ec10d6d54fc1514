"""What from_pretrained gives in nf4, by Roundel and by bitsandbytes: quality, size and memory.

Each model is loaded in float32, in a process of its own. It then predicts the text in windows. An
encoder-decoder is given the first half of each window, and predicts the second.
"""

import argparse
import multiprocessing
import re
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

from roundel.transformers import RoundelConfig

MODELS = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small"
TOKENS, WINDOW = 4096, 512

_library: Any = transformers  # Its loaders are not typed.


def _settings(way: str) -> Any:
    if way.startswith("bitsandbytes"):
        return _library.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=way[-3:])
    return None if way == "float32" else RoundelConfig("nf4")


def _load(name: str, way: str) -> Any:
    two_halves = _library.AutoConfig.from_pretrained(name).is_encoder_decoder
    kind = _library.AutoModelForSeq2SeqLM if two_halves else _library.AutoModelForCausalLM
    return kind.from_pretrained(name, dtype=torch.float32, quantization_config=_settings(way))


def _own_memory() -> int:
    """Without the pages of mapped files, which the system takes back at will."""
    found = re.search(r"RssAnon:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return 1024 * int(found[1])


def _load_watching(name: str, way: str) -> tuple[Any, int]:
    _library.MODEL_MAPPING[type(_library.AutoConfig.from_pretrained(name))]  # Imports its code.
    _settings(way)
    samples, done = [_own_memory()], threading.Event()

    def watch() -> None:
        while not done.wait(0.001):
            samples.append(_own_memory())

    (watcher := threading.Thread(target=watch)).start()
    try:
        model = _load(name, way)
    finally:
        done.set()
        watcher.join()
    return model, max(*samples, _own_memory()) - samples[0]


def _predict(model: Any, window: torch.Tensor) -> torch.Tensor:
    if not model.config.is_encoder_decoder:
        return torch.log_softmax(model(window[None]).logits, -1)
    given, asked = window[None].chunk(2, 1)
    return torch.log_softmax(model(given, labels=asked.contiguous()).logits, -1)


@torch.no_grad()
def _measure(name: str, way: str, text: str) -> str:
    _library.logging.disable_progress_bar()
    model, peak = _load_watching(name, way)
    floats = _load(name, "float32")
    tokens = _library.AutoTokenizer.from_pretrained(name).encode(text, verbose=False)
    terms = []
    for window in torch.split(torch.tensor(tokens[:TOKENS]), WINDOW):
        expected, found = _predict(floats, window), _predict(model, window)
        terms.append((expected.exp() * (expected - found)).sum(-1).flatten())
    size = sum({t.data_ptr(): t.nbytes for t in model.state_dict().values()}.values())
    divergence = float(torch.cat(terms).mean())
    return f"| {name} | {way} | {divergence:.5f} | {size / 1e6:.1f} | {peak / 1e6:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.pretrained", description=__doc__)
    parser.add_argument("text", type=Path, help="in UTF-8")
    parser.add_argument("models", nargs="*", default=MODELS, help="directories or hub names")
    options = parser.parse_args()
    text = options.text.read_text("utf-8")[: 32 * TOKENS]
    print(
        "| Model | Quantized by | KL, nats | Size, MB | Peak while loading, MB |\n"
        + "|---" * 5
        + "|"
    )
    fresh = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, fresh, max_tasks_per_child=1) as pool:
        for name in options.models:
            for way in "Roundel nf4", "bitsandbytes nf4", "bitsandbytes fp4":
                print(pool.submit(_measure, name, way, text).result(), flush=True)


if __name__ == "__main__":
    main()
