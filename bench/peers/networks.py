"""Whole networks in onnxruntime: in float32, and under its static quantization."""

import io
import multiprocessing
import tempfile
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import roundel
from bench.agreement import Array
from bench.peers import matmul


def sqnr(reference: Array, answer: Array) -> float:
    """In dB, over all values."""
    with np.errstate(divide="ignore"):
        return float(20 * np.log10(np.linalg.norm(reference) / np.linalg.norm(answer - reference)))


def onnx_float32(model: nn.Module, image: Tensor) -> bytes:
    """The model at the shape of `image`, with batch norm folded."""
    file: Any = io.BytesIO()
    # The tracing exporter is deprecated, but takes a tenth of the time.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (image,), file, input_names=["x"], opset_version=17, dynamo=False)
    return bytes(file.getvalue())


class _Reader:
    def __init__(self, images: Sequence[Array]) -> None:
        self._feeds = ({"x": image} for image in images)

    def get_next(self) -> dict[str, Array] | None:
        return next(self._feeds, None)


def onnx_int8(float32: bytes, images: Sequence[Tensor], *, signed_weights: bool) -> bytes:
    """QDQ, with uint8 activations calibrated by min-max and a weight scale for each channel."""
    arrays = [image.numpy() for image in images]
    # Calibration opens a session with threads of its own, which the shared pool here forbids.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_quantize, float32, arrays, signed_weights).result()


def _quantize(float32: bytes, images: Sequence[Array], signed_weights: bool) -> bytes:
    from onnxruntime import quantization
    from onnxruntime.quantization import QuantType

    with tempfile.TemporaryDirectory() as folder:
        source, prepared, target = (Path(folder, f"{name}.onnx") for name in "abc")
        source.write_bytes(float32)
        quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
        quantization.quantize_static(
            prepared,
            target,
            _Reader(images),
            per_channel=True,
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8 if signed_weights else QuantType.QUInt8,
            calibrate_method=quantization.CalibrationMethod.MinMax,
        )
        return target.read_bytes()


def has_exact_u8s8() -> bool:
    """Without VNNI, x86 sums pairs of such products in 16 bits, which saturate."""
    codes, x = np.full((64, 64), 127, np.int8), np.full((16, 64), 255, np.float32)
    ones = np.ones(len(codes), np.float32)
    w = roundel.Quantized.from_parts("int8:group=row", codes.shape, codes=codes, scales=ones)
    return bool(np.all(matmul.onnx_int8(w, signed=True)()(x)() == 64 * 255 * 127))


def onnx_runner(model: bytes) -> Callable[[Array], Array]:
    import onnxruntime

    session = onnxruntime.InferenceSession(
        model, matmul.session_options(), ["CPUExecutionProvider"]
    )
    return lambda x: session.run(None, {"x": x})[0]
