"""Greedy generation in transformers, one sequence at a time, by a model from the hub.

The size is the number of new tokens, after a short prompt whose time is included. Each library
has its defaults: the output layer, which is also the embedding, gets 8 bits from Roundel and stays
in float32 under bitsandbytes.
"""

import copy
import functools
from typing import Any

import torch

from bench.model import ROUNDEL, BenchError, Call, Case, Setting, Suite, Target, Unit, Workload
from bench.peers import matmul as peers
from roundel.torch import quantize_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"

FLOAT32 = "float32"
BITSANDBYTES, BITSANDBYTES_BF16 = "bitsandbytes", "bitsandbytes AVX-512 BF16"

# 4-bit weights move this model's predictions by a few tenths of a nat, and wrong ones by many.
MOST_DIVERGENCE = 1.5


@functools.cache
def _float_model() -> Any:
    import transformers

    logging: Any = transformers.logging
    logging.disable_progress_bar()
    loader: Any = transformers.AutoModelForCausalLM
    return loader.from_pretrained(MODEL, dtype=torch.float32)


@functools.cache
def _prompt() -> torch.Tensor:
    import transformers

    loader: Any = transformers.AutoTokenizer
    return torch.tensor([loader.from_pretrained(MODEL).encode(PROMPT)])


@functools.cache
def _bitsandbytes_model(*, portable: bool) -> Any:
    return peers.nf4_model(_float_model(), portable=portable)


@torch.inference_mode()
def _check(name: str, model: Any) -> None:
    expected, found = (m(_prompt()).logits[0].log_softmax(-1) for m in (_float_model(), model))
    divergence = float((expected.exp() * (expected - found)).sum(-1).mean())
    if not divergence <= MOST_DIVERGENCE:
        raise BenchError(
            f"{name} is {divergence:.2g} nats from float32, but must be within {MOST_DIVERGENCE}"
        )


def _generator(model: Any, count: int) -> Call:
    return functools.partial(
        torch.inference_mode()(model.generate),
        _prompt(),
        attention_mask=torch.ones_like(_prompt()),
        do_sample=False,
        min_new_tokens=count,
        max_new_tokens=count,
    )


def _build(weights: str, activations: str | None, rival: bool, setting: Setting) -> Workload:
    models = {ROUNDEL: copy.deepcopy(_float_model())}
    quantize_model(models[ROUNDEL], weights, activations)
    if setting.peers and rival:
        models[BITSANDBYTES] = _bitsandbytes_model(portable=True)
        if peers.has_bfloat16_path():
            models[BITSANDBYTES_BF16] = _bitsandbytes_model(portable=False)
    for name, model in models.items():
        _check(name, model)
    models[FLOAT32] = _float_model()
    count = int(setting.size)
    return Workload(count, {name: _generator(model, count) for name, model in models.items()})


def _case(name: str, weights: str, activations: str | None = None, *, bound: bool = True) -> Case:
    targets = (
        Target("speed-up", (FLOAT32,), 1.5 if bound else None),
        Target("speed-up", (BITSANDBYTES,), 4),
        Target("speed-up", (BITSANDBYTES_BF16,), 4),
        Target("threads"),
    )
    build = functools.partial(_build, weights, activations, bound)
    return Case(name, f"{weights} by {activations or 'float32'}", build, targets)


SUITE = Suite(
    heading="Generating text with SmolLM2-135M",
    unit=Unit("tokens a second", 1, rate=True),
    sizes=("24",),
    target_sizes=("24",),
    cases=(
        _case("generate-nf4", "nf4"),
        _case("generate-w4a8", "q4_0", "int8:group=32"),
        _case("generate-w8a8", "int8:group=row", "int8:group=row", bound=False),
    ),
)
