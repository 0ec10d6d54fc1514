"""Damage files for a given time, each loader in a process of its own: `make fuzz-files`.

A fault is printed once for each place that raises it, with its seed, and the run goes on.
"""

import argparse
import faulthandler
import gc
import importlib
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import hypothesis
from hypothesis import strategies as st

from support.loaders import LOADERS, Hang

BATCH = 200
# Imported before the processes fork, so that they share the memory.
SHARED = (
    *("gguf", "roundel._int8.onnx.importing", "roundel.torch.optim", "torch._dynamo"),
    "transformers.models.gpt2.modeling_gpt2",
)


def examples(trial, seed, count):
    """Run `trial` on `count` examples, which the seed alone decides."""

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.data())
    def run(data):
        trial(data.draw)

    run()


def fuzz(name, seconds, first_seed):
    faulthandler.enable()
    outcomes, faults = Counter(), set()

    def collect(draw):
        try:
            outcomes["read" if trial(draw) else "refused"] += 1
        except (Exception, Hang) as error:
            frames = traceback.extract_tb(error.__traceback__)
            if not any(frame.name == "attempt" for frame in frames):
                raise
            outcomes["faults"] += 1
            own = [
                frame for frame in frames if Path(frame.filename).parent != Path(__file__).parent
            ]
            own = [frame for frame in own if "roundel" in Path(frame.filename).parts] or frames
            place = f"{type(error).__name__} at {own[-1].filename}:{own[-1].lineno}"
            if place not in faults:
                faults.add(place)
                print(f"{name}, seed {seed}: {place}: {str(error)!a:.300}", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        trial = LOADERS[name](Path(folder))
        start, cpu_start = time.monotonic(), time.process_time()
        for seed in itertools.count(first_seed):
            examples(collect, seed, BATCH)
            if (wall := time.monotonic() - start) >= seconds:
                break
    print(
        f"{name}: {wall:.0f} s, {time.process_time() - cpu_start:.0f} s of CPU, "
        f"{outcomes.total():,} examples, {outcomes['read']:,} read, {len(faults)} distinct faults",
        flush=True,
    )
    sys.exit(bool(faults))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("loaders", nargs="*", help=f"default: {' '.join(LOADERS)}")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=int(time.time()))
    options = parser.parse_args()
    if unknown := set(options.loaders) - LOADERS.keys():
        parser.error(f"there is no loader named {min(unknown)}")
    os.nice(10)
    for module in SHARED:
        importlib.import_module(module)
    # On first use, hypothesis searches the loaded modules for constants.
    examples(lambda draw: draw(st.integers()), 0, 10)
    gc.freeze()
    print(f"First seed: {options.seed}", flush=True)
    process = multiprocessing.get_context("fork").Process
    children = [
        process(target=fuzz, name=name, args=(name, options.seconds, options.seed))
        for name in options.loaders or LOADERS
    ]
    for child in children:
        child.start()
    for child in children:
        child.join()
    failed = {child.name: child.exitcode for child in children if child.exitcode}
    return f"Failed, with these exit statuses: {failed}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
