"""Memory, speed and divergence of a quantized cache at a long context.

    python -m bench.cache TEXT

Each cache reads a prompt from the text, and then its next tokens one at a time. They take turns at
every token, and its time includes any packing. The divergence is from the same library's float
cache. With GGML_LIBRARIES set, llama.cpp runs the same weights; it takes minutes to read a long
prompt into a quantized cache.
"""

import argparse
import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from bench.peers import ggml, llama_cpp
from roundel.transformers import QuantizedCache, RoundelConfig

# fp16 shows how far any change at all moves a model that rounds its activations.
SCHEMES = "fp16", "q8_0", "q5_0", "q4_0"
PEER_BITS = {"f16": 16, "q8_0": 8.5, "q4_0": 4.5}
FLOAT_MODEL_TOKENS = 16  # They are slow, and only timed.


@dataclass
class Entrant:
    name: str
    step: Callable[[int], Tensor]
    nbytes: Callable[[], float]
    reference: str | None = None
    most_tokens: float = torch.inf
    tokens: int = 0
    seconds: float = 0
    divergence: float = 0


def ours(name: str, model: Any, prompt: Any, scheme: str | None, **options: Any) -> Entrant:
    """A prompt attends to its own keys and values unrounded, so one reading serves every cache."""
    hub: Any = transformers
    cache: Any = hub.DynamicCache() if scheme is None else QuantizedCache(scheme)
    for index, layer in enumerate(prompt.layers):
        cache.update(layer.keys.to(model.dtype), layer.values.to(model.dtype), index)

    def step(token: int) -> Tensor:
        logits: Tensor = model(torch.tensor([[token]]), cache=cache).logits[0, -1]
        return logits

    def nbytes() -> float:
        if scheme is not None:
            return float(cache.nbytes)
        return float(sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers))

    return Entrant(name, step, nbytes, **options)


def theirs(model: Any, prompt: list[int], context: int, kind: str) -> Entrant:
    peer, config = llama_cpp.Model(model, context, kind), model.config
    start = time.perf_counter()
    peer.read(prompt)
    print(
        f"{llama_cpp.NAME} read the prompt into {kind} in {time.perf_counter() - start:.0f} s",
        flush=True,
    )
    values = 2 * context * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return Entrant(
        f"{llama_cpp.NAME}, {kind}",
        lambda token: torch.tensor(peer.extend([token])),
        lambda: values * PEER_BITS[kind] / 8,
        None if kind == "f16" else f"{llama_cpp.NAME}, f16",
    )


def race(entrants: list[Entrant], tokens: list[int]) -> None:
    for token in tokens:
        predictions = {}
        for entrant in (each for each in entrants if each.tokens < each.most_tokens):
            start = time.perf_counter()
            logits = entrant.step(token)
            entrant.seconds += time.perf_counter() - start
            entrant.tokens += 1
            found = predictions[entrant.name] = logits.double().log_softmax(-1)
            if entrant.reference:
                expected = predictions[entrant.reference]
                entrant.divergence += float((expected.exp() * (expected - found)).sum())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cache", description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--context", type=int, default=4096, help="tokens in all")
    parser.add_argument("--tokens", type=int, default=256, help="those that come one at a time")
    arguments = parser.parse_args()
    context, hub = arguments.context, transformers
    tokenizer: Any = hub.AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer.encode(arguments.text.read_text("utf-8"), truncation=True, max_length=context)
    if not 0 < arguments.tokens < len(ids) == context:
        parser.error(f"the text gives {len(ids)} tokens, but must fill a context over --tokens")
    prompt, rest = ids[: -arguments.tokens], ids[-arguments.tokens :]

    load: Any = hub.AutoModelForCausalLM.from_pretrained
    floats = load(arguments.model, dtype=torch.float32)
    model = load(arguments.model, dtype=torch.float32, quantization_config=RoundelConfig("q4_0"))
    read = model(torch.tensor([prompt]), logits_to_keep=1).cache
    entrants = [ours("float32", model, read, None)]
    entrants.append(ours("bfloat16", copy.deepcopy(model).bfloat16(), read, None))
    entrants += [ours(scheme, model, read, scheme, reference="float32") for scheme in SCHEMES]
    for scheme in (None, "q4_0"):
        name = f"float model, {scheme or 'float32'}"
        entrants.append(ours(name, floats, read, scheme, most_tokens=FLOAT_MODEL_TOKENS))
    if ggml.is_present():
        entrants += [theirs(model, prompt, context, kind) for kind in PEER_BITS]
    race(entrants, rest)

    print(f"{context} tokens, on {torch.get_num_threads()} threads\n")
    print("| Cache | MB | Tokens a second | KL |\n|---|---|---|---|")
    for each in entrants:
        divergence = f"{each.divergence / each.tokens:.4f}" if each.reference else ""
        speed = each.tokens / each.seconds
        print(f"| {each.name} | {each.nbytes() / 1e6:.1f} | {speed:.1f} | {divergence} |")


if __name__ == "__main__":
    main()
