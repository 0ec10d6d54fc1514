"""How close text models stay to float32 in int8, beside onnxruntime's quantization.

Every side calibrates on the same sentences and is checked on others. The models are downloaded.
"""

import argparse
import multiprocessing
import random
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from bench.peers.networks import has_exact_u8s8, sqnr
from roundel.torch import calibrate, convert, prepare

TOKENS, BATCH = 48, 16
MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel"),
    "t5": ("google-t5/t5-small", "T5EncoderModel"),
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "AutoModelForSequenceClassification",
    ),
}

Batch = dict[str, Tensor]
Side = tuple[str, Callable[[Batch], Tensor], str]
_library: Any = transformers


class _FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        result: Tensor = self.model(input_ids=input_ids, attention_mask=attention_mask)[0]
        return result


def _roundel(model: nn.Module, calibration: Sequence[Batch], all_integer: bool) -> Side:
    start = time.process_time()
    prepared = calibrate(prepare(model, calibration[0], all_integer=all_integer), calibration)
    converted = convert(prepared, min_sqnr=-100 if all_integer else 10)
    report = prepared.report()
    in_int8 = len(report.layers) + sum(row.operator == "linear" for row in report.tensors)
    layers = sum(isinstance(layer, nn.Linear) for layer in model.modules())
    note = (
        f"{in_int8} of {layers} layers in int8, {sum(row.smoothed for row in report.layers)} "
        f"smoothed; {time.process_time() - start:.0f} s to convert; {converted.agreement}"
    )
    return "Roundel" + ", all_integer" * all_integer, lambda batch: converted(**batch), note


def _onnxruntime(model: nn.Module, calibration: Sequence[Batch]) -> Iterator[Side]:
    """With a weight scale for each channel, sums that are exact, and only the matmuls in int8."""
    import onnxruntime
    from onnxruntime import quantization

    def feed(batch: Batch) -> dict[str, Any]:
        return {name: x.numpy() for name, x in batch.items()}

    class Reader:
        def __init__(self) -> None:
            self._feeds = map(feed, calibration)

        def get_next(self) -> dict[str, Any] | None:
            return next(self._feeds, None)

    def runner(path: Path) -> Callable[[Batch], Tensor]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return lambda batch: torch.from_numpy(session.run(None, feed(batch))[0])

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        source, target, example = Path(folder, "a.onnx"), Path(folder, "b.onnx"), calibration[0]
        torch.onnx.export(model, (*example.values(),), source, input_names=[*example], dynamo=False)
        shared: dict[str, Any] = {"per_channel": True, "op_types_to_quantize": ["MatMul", "Gemm"]}
        unsigned = quantization.QuantType.QUInt8
        # The test makes a pool of threads for its process, which calibration cannot work with.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            is_exact = process.submit(has_exact_u8s8).result()
        shared["weight_type"] = quantization.QuantType.QInt8 if is_exact else unsigned
        quantization.quantize_dynamic(source, target, **shared)
        yield "onnxruntime dynamic", runner(target), ""
        quantization.quantize_static(source, target, Reader(), activation_type=unsigned, **shared)
        yield "onnxruntime static", runner(target), ""


def _figures(reference: Tensor, answer: Tensor, mask: Tensor) -> str:
    if reference.ndim == 2:
        same = (reference.argmax(1) == answer.argmax(1)).float().mean()
        return f"{sqnr(reference.numpy(), answer.numpy()):5.1f} dB, same label {same:.1%}"
    first, second = ((x * mask[..., None]).sum(1) for x in (reference, answer))
    reference, answer = reference[mask.bool()], answer[mask.bool()]
    return (
        f"{sqnr(reference.numpy(), answer.numpy()):5.1f} dB, cosine "
        f"{torch.cosine_similarity(first, second).mean():.4f} by sentence and "
        f"{torch.cosine_similarity(reference, answer).mean():.4f} by token"
    )


@torch.no_grad()
def compare(name: str, calibrate_on: list[str], check_on: list[str], sides: Sequence[str]) -> None:
    path, kind = MODELS[name]
    model = _FirstOutput(getattr(_library, kind).from_pretrained(path)).eval()
    tokenizer = _library.AutoTokenizer.from_pretrained(path)

    def batches(lines: list[str]) -> list[Batch]:
        options = {"padding": "max_length", "truncation": True, "max_length": TOKENS}
        found = tokenizer(lines, return_tensors="pt", **options)
        pairs = zip(
            *(found[key].split(BATCH) for key in ("input_ids", "attention_mask")), strict=True
        )
        return [{"input_ids": ids, "attention_mask": mask} for ids, mask in pairs]

    def others() -> Iterator[Side]:
        if "default" in sides:
            yield _roundel(model, calibration, False)
        if "all_integer" in sides:
            yield _roundel(model, calibration, True)
        if "onnxruntime" in sides:
            yield from _onnxruntime(model, calibration)

    def timed(run: Callable[[Batch], Tensor]) -> tuple[Tensor, str]:
        start = time.process_time()
        result = torch.cat([run(batch) for batch in checks])
        return result, f"{1000 * (time.process_time() - start) / len(result):5.1f} ms of CPU"

    calibration, checks = batches(calibrate_on), batches(check_on)
    mask = torch.cat([batch["attention_mask"] for batch in checks])
    reference, cost = timed(lambda batch: model(**batch))
    print(f"{path}\n  {'torch float32':22}{cost} a sentence", flush=True)
    for side, run, note in others():
        answer, cost = timed(run)
        print(f"  {side:22}{cost}, {_figures(reference, answer, mask)}  {note}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.int8_text", description=__doc__)
    parser.add_argument("text", type=Path, help="a sentence a line, in UTF-8")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    sides = ["default", "all_integer", "onnxruntime"]
    parser.add_argument("--sides", nargs="+", choices=sides, default=sides)
    parser.add_argument("--calibration", type=int, default=4, help="batches of 16 (default: 4)")
    parser.add_argument("--checks", type=int, default=32, help="batches of 16 (default: 32)")
    options = parser.parse_args()
    lines = sorted({line for line in options.text.read_text("utf-8").splitlines() if line.strip()})
    first, second = BATCH * options.calibration, BATCH * options.checks
    if min(first, second) < 1 or first + second > len(lines):
        parser.error(f"the text's {len(lines)} sentences must fill at least one batch for each use")
    random.Random(0).shuffle(lines)
    for name in options.models:
        compare(name, lines[:first], lines[first : first + second], options.sides)


if __name__ == "__main__":
    main()
