"""The CUDA kernels beside a copy on the device, and beside their peers. Run by `make bench-gpu`.

A row's bandwidth counts the bytes that one pass must read and write. Roundel's answers must equal
the processor's in every bit, and a peer's must be near them, before either is timed.
"""

import argparse
import functools
import importlib
import statistics
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import roundel
from roundel.torch import optim

TARGET = 0.8  # Of the copy's bandwidth.
ROW = 4096
SAMPLES, CALLS_IN_SAMPLE, CHECKED_STEPS = 7, 10, 2
LEARNING_RATE = 2.0**-6

ROUNDED = "bf16", "e4m3", "e4m3:rounding=stochastic", "mxfp8", "mxfp4", "int8:group=32", "int8"
PACKED = "e4m3", "mxfp8", "mxfp4", "nvfp4", "int4:group=128", "nf4", "dynamic8"
STATES = "fp8_e6", "dynamic8", "float32"
CASTS = {"bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn}

Call = Callable[[], Any]


class Case(NamedTuple):
    name: str
    traffic: int
    call: Call
    peers: dict[str, Call]


def seconds(call: Call) -> float:
    """The median time of a call in a run of them, between two events on the device."""
    call()
    samples = []
    for _ in range(SAMPLES):
        event: Any = torch.cuda.Event
        start, end = event(enable_timing=True), event(enable_timing=True)
        call()  # The device has work while the first timed call is being made.
        start.record()
        for _ in range(CALLS_IN_SAMPLE):
            call()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) / 1000 / CALLS_IN_SAMPLE)
    return float(statistics.median(samples))


def require_same(name: str, found: Tensor, expected: Tensor) -> None:
    if not torch.equal(*(t.detach().cpu().view(torch.uint8) for t in (found, expected))):
        sys.exit(f"{name}: the device's answer differs from the processor's")


def agrees(name: str, found: Tensor, ours: Tensor) -> bool:
    """Peers break ties and round their state differently, so only a gross difference counts."""
    if (found.float() - ours.float()).abs().mean() <= 0.1 * ours.float().abs().mean():
        return True
    print(f"({name} is left out: its answer is far from Roundel's)")
    return False


@functools.cache
def bitsandbytes() -> Any:
    try:
        return importlib.import_module("bitsandbytes")
    except (ImportError, OSError, RuntimeError) as error:
        print(f"(bitsandbytes is left out: {error})")
        return None


def rounding(x: Tensor, host: Tensor, scheme: str) -> Iterator[Case]:
    name, out = f"round {scheme}", torch.empty_like(x)
    call = functools.partial(roundel.round, x, scheme, seed=1, out=out)
    require_same(name, call(), roundel.round(host, scheme, seed=1))
    peers: dict[str, Call] = {}
    if (narrow := CASTS.get(scheme)) not in (None, x.dtype):
        peers["torch"] = lambda: x.to(narrow).to(x.dtype)
    peers = {peer: run for peer, run in peers.items() if agrees(peer, run(), out)}
    yield Case(name, 2 * x.nbytes, call, peers)


def packing_peers(x: Tensor, scheme: str) -> dict[str, tuple[Call, Callable[[Any], Tensor]]]:
    """Each peer's way to pack `x`, and to unpack what that gave."""
    if scheme in CASTS:
        return {"torch": (lambda: x.to(CASTS[scheme]), lambda packed: packed.to(x.dtype))}
    if scheme not in ("nf4", "dynamic8") or bitsandbytes() is None:
        return {}
    theirs = bitsandbytes().functional
    if scheme == "nf4":
        pack = functools.partial(theirs.quantize_4bit, x, blocksize=64, quant_type="nf4")
        return {"bitsandbytes": (pack, lambda packed: theirs.dequantize_4bit(*packed))}
    pack = functools.partial(theirs.quantize_blockwise, x, blocksize=256)
    return {"bitsandbytes": (pack, lambda packed: theirs.dequantize_blockwise(*packed))}


def packing(x: Tensor, host: Tensor, scheme: str) -> Iterator[Case]:
    packed, out = roundel.quantize(x, scheme), torch.empty_like(x)
    pack = functools.partial(roundel.quantize, x, scheme, out=packed)
    unpack = functools.partial(packed.dequantize, out=out)
    require_same(f"quantize {scheme}", unpack(), roundel.quantize(host, scheme).dequantize())
    packers, unpackers = {}, {}
    for peer, (there, back) in packing_peers(x, scheme).items():
        if agrees(peer, back(theirs := there()), out):
            packers[peer], unpackers[peer] = there, functools.partial(back, theirs)
    traffic = x.nbytes + packed.nbytes
    yield Case(f"quantize {scheme}", traffic, pack, packers)
    yield Case(f"dequantize {scheme}", traffic, unpack, dict(unpackers))


def trained(make: Callable[..., Any], gradient: Tensor) -> tuple[Tensor, Any]:
    """Weights that started at zero, so that they hold just the updates, and their optimizer."""
    weight = torch.nn.Parameter(torch.zeros_like(gradient))
    weight.grad = gradient
    optimizer = make([weight], lr=LEARNING_RATE)
    for _ in range(CHECKED_STEPS):
        optimizer.step()
    return weight.detach(), optimizer


def adam(x: Tensor, host: Tensor, state: str) -> Iterator[Case]:
    name, make = f"AdamW {state}", functools.partial(optim.AdamW, state=state, seed=1)
    weight, optimizer = trained(make, x)
    require_same(name, weight, trained(make, host)[0])
    makers: dict[str, Any] = {"torch fused": functools.partial(torch.optim.AdamW, fused=True)}
    if state != "float32" and bitsandbytes() is not None:
        makers["bitsandbytes"] = bitsandbytes().optim.AdamW8bit
    runs = {peer: trained(maker, x) for peer, maker in makers.items()}
    peers = {peer: run.step for peer, (theirs, run) in runs.items() if agrees(peer, theirs, weight)}
    yield Case(name, 3 * x.nbytes + 2 * optimizer.state_bytes(), optimizer.step, peers)


def cases(x: Tensor) -> Iterator[Case]:
    host = x.cpu()
    for make, schemes in (rounding, ROUNDED), (packing, PACKED), (adam, STATES):
        for scheme in schemes:
            yield from make(x, host, scheme)


def report(x: Tensor) -> None:
    copy = 2 * x.nbytes / seconds(functools.partial(torch.empty_like(x).copy_, x))
    print(f"\n{x.numel():,} values of {x.dtype}. A copy moves {copy / 1e9:.0f} GB/s.")
    print(f"{'':32}{'ms':>8}{'GB/s':>8}{'of copy':>9}  {f'{TARGET:.0%}':8}Peers, in ms")
    for case in cases(x):
        time = seconds(case.call)
        rate = case.traffic / time
        verdict = "met" if rate >= TARGET * copy else "MISSED"
        peers = ", ".join(f"{peer} {seconds(call) * 1e3:.3f}" for peer, call in case.peers.items())
        figures = f"{time * 1e3:8.3f}{rate / 1e9:8.0f}{rate / copy:9.0%}"
        print(f"{case.name:32}{figures}  {verdict:8}{peers}".rstrip(), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--rows", type=int, default=2**15, help=f"of {ROW} values each")
    rows = parser.parse_args().rows
    if rows < 1:
        parser.error(f"--rows is {rows}, but must be positive")
    if not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} finds no GPU")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    warnings.filterwarnings("error", "Roundel has no backend")  # It would time the host.
    torch.manual_seed(0)
    for dtype in torch.float32, torch.bfloat16:
        report(torch.randn(rows, ROW, dtype=dtype, device="cuda"))


if __name__ == "__main__":
    main()
