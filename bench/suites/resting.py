"""The resident memory of SmolLM2-Instruct in q4_0 once it has generated, against its packed bytes.

Each measurement has a process of its own, where a tiny model has first loaded all the code.
"""

import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

from bench.model import Case, Measured, Setting, Suite, Target, Timing, Unit
from bench.scratch import resting_bytes

SIZES = ("135M", "360M", "1.7B")
TARGETS = (Target("peak", bound=1.1),)


def _load(source: str, is_packed: bool = False) -> Any:
    import torch
    import transformers

    from roundel.transformers import RoundelConfig

    hub: Any = transformers
    hub.logging.disable_progress_bar()
    options = {} if is_packed else {"quantization_config": RoundelConfig("q4_0")}
    model = hub.AutoModelForCausalLM.from_pretrained(source, **options)
    tokens = torch.arange(3, 11)[None]
    model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=4)
    return model


def _save(name: str, folder: str) -> None:
    _load(name).save_pretrained(folder)


def _measure(source: str, is_packed: bool) -> Measured:
    import transformers

    hub: Any = transformers
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    with tempfile.TemporaryDirectory() as folder:
        tiny = hub.LlamaForCausalLM(hub.LlamaConfig(**sizes, num_attention_heads=2))
        tiny.bfloat16().save_pretrained(folder)
        _load(folder)
    before, start = resting_bytes(), time.perf_counter()
    model = _load(source, is_packed)
    timing = Timing(time.perf_counter() - start, 0, 1)
    return Measured(1, timing, resting_bytes() - before, model.get_memory_footprint())


def _apart(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _build(is_packed: bool, setting: Setting) -> Measured:
    name = f"HuggingFaceTB/SmolLM2-{setting.size}-Instruct"
    with tempfile.TemporaryDirectory() as folder:
        if is_packed:
            _apart(_save, name, folder)
        measured: Measured = _apart(_measure, folder if is_packed else name, is_packed)
    return measured


SUITE = Suite(
    unit=Unit("seconds", 1),
    sizes=SIZES,
    target_sizes=SIZES[1:],
    only=(1, "fresh"),
    cases=(
        Case("quantized", "quantized as it loads", partial(_build, False), TARGETS),
        Case("saved", "loaded from a packed file", partial(_build, True), TARGETS),
    ),
)
