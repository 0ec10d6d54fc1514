"""SmolLM2-Instruct in transformers beside llama.cpp, on the same bytes.

The size names the model. Weights are Q4_0, the embedding is Q8_0, and activations are int8 in
blocks of 32. Generation is greedy, and includes the time of its short prompt.
"""

import copy
import functools
from typing import Any

import torch

from bench.model import ROUNDEL, BenchError, Call, Case, Setting, Suite, Target, Unit, Workload
from bench.peers import ggml, llama_cpp
from roundel.transformers import RoundelConfig

EAGER = "Roundel, eager"
SHORT_PROMPT, LONG_PROMPT, GENERATED = 8, 512, 32
TEXT = "The river rises in the hills to the north, and takes nine days to reach the sea. "
# Both sides have the same weights, and only round activations and the cache in their own ways. That
# moves predictions by thousandths of a nat, and a wrong file moves them by several.
MOST_DIVERGENCE = 0.1

# The speed-ups over llama.cpp to reach, by model.
GENERATION_TARGETS = {"360M": 0.9, "1.7B": 1.2}
PROMPT_TARGETS = {"360M": 1.2, "1.7B": 1.5}


@functools.lru_cache(maxsize=1)
def _load(size: str, peers: bool) -> tuple[Any, llama_cpp.Model | None, list[int]]:
    import transformers

    hub: Any = transformers
    hub.logging.disable_progress_bar()
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    config = RoundelConfig("q4_0")
    model = hub.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, quantization_config=config
    )
    model.generation_config.eos_token_id = None
    tokens = hub.AutoTokenizer.from_pretrained(name).encode(TEXT * 32)[:LONG_PROMPT]
    if not (peers and ggml.is_present()):
        return model, None, tokens
    peer, prompt = llama_cpp.Model(model), tokens[:SHORT_PROMPT]
    ours = _read(model, prompt).log_softmax(-1)
    theirs = torch.tensor(peer.read(prompt)).log_softmax(-1)
    if not (divergence := float((ours.exp() * (ours - theirs)).sum())) <= MOST_DIVERGENCE:
        raise BenchError(
            f"llama.cpp is {divergence:.2g} nats from Roundel, but must be within {MOST_DIVERGENCE}"
        )
    return model, peer, tokens


@torch.no_grad()
def _read(model: Any, prompt: list[int]) -> torch.Tensor:
    logits: torch.Tensor = model(torch.tensor([prompt]), logits_to_keep=1).logits[0, -1]
    return logits


def _generator(model: Any, prompt: list[int], **options: object) -> Call:
    ids = torch.tensor([prompt])
    options |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": GENERATED}
    return functools.partial(model.generate, ids, do_sample=False, **options)


def _generation(compiled: bool, setting: Setting) -> Workload:
    model, peer, tokens = _load(setting.size, setting.peers)
    prompt = tokens[:SHORT_PROMPT]
    calls = {EAGER if compiled else ROUNDEL: _generator(model, prompt)}
    if compiled:
        torch.compiler.reset()
        twin = copy.copy(model)
        twin.forward = torch.compile(twin.forward, fullgraph=True, dynamic=False)
        calls[ROUNDEL] = _generator(twin, prompt, cache_implementation="static")
        calls[ROUNDEL]()
    if peer:
        calls[llama_cpp.NAME] = functools.partial(peer.generate, prompt, GENERATED)
    return Workload(GENERATED, calls)


def _prompt(setting: Setting) -> Workload:
    model, peer, tokens = _load(setting.size, setting.peers)
    calls: dict[str, Call] = {ROUNDEL: functools.partial(_read, model, tokens)}
    if peer:
        calls[llama_cpp.NAME] = functools.partial(peer.read, tokens)
    return Workload(len(tokens), calls)


def _targets(bounds: dict[str, float]) -> tuple[Target, ...]:
    return tuple(
        Target("speed-up", (llama_cpp.NAME,), bounds.get(size), threads=threads, size=size)
        for size in SIZES
        for threads in (1, 2)
    )


SIZES = ("135M", "360M", "1.7B")
SUITE = Suite(
    heading="SmolLM2-{size} in transformers, q4_0 by int8",
    unit=Unit("tokens a second", 1, rate=True),
    sizes=SIZES,
    target_sizes=SIZES,
    cases=(
        Case("prompt", f"a prompt of {LONG_PROMPT} tokens", _prompt, _targets(PROMPT_TARGETS)),
        Case(
            "eager",
            "generation",
            functools.partial(_generation, False),
            _targets(GENERATION_TARGETS),
        ),
        Case(
            "compiled",
            "generation, compiled",
            functools.partial(_generation, True),
            (*_targets(GENERATION_TARGETS), Target("speed-up", (EAGER,), 1)),
        ),
    ),
)
