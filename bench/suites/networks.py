"""Whole networks in int8 at batch 1, from a float32 image to float32 logits.

`python -m bench.layers` gives Roundel's time for each layer.
"""

import copy
import functools

import numpy as np
import torch
from torch import nn

from bench import classifiers
from bench.model import ROUNDEL, BenchError, Call, Case, Setting, Suite, Target, Unit, Workload
from bench.peers import networks as peers

U8U8, U8S8, ORT_FLOAT32 = "ort u8u8", "ort u8s8", "ort float32"
TORCH, CHANNELS_LAST = FLOAT32 = ("torch float32", "torch float32, channels last")

# Every int8 side has 30 dB or more on these networks. Unrelated logits would have about 0.
LEAST_SQNR = 20


def _torch_call(model: nn.Module, image: torch.Tensor) -> Call:
    return functools.partial(torch.inference_mode()(model.__call__), image)


def _onnx_calls(model: nn.Module, images: list[torch.Tensor]) -> dict[str, Call]:
    float32 = peers.onnx_float32(model, images[0])
    files = {U8U8: peers.onnx_int8(float32, images, signed_weights=False), ORT_FLOAT32: float32}
    if peers.has_exact_u8s8():
        files[U8S8] = peers.onnx_int8(float32, images, signed_weights=True)
    x = images[0].numpy()
    return {name: functools.partial(peers.onnx_runner(file), x) for name, file in files.items()}


def _build(network: str, setting: Setting) -> Workload:
    model, images = classifiers.seeded(network)
    image = images[0]
    calls: dict[str, Call] = {
        ROUNDEL: functools.partial(classifiers.to_int8(model, images), image.numpy())
    }
    if setting.peers:
        calls |= _onnx_calls(model, images)
        clone = copy.deepcopy(model)
        clone.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        calls[CHANNELS_LAST] = _torch_call(clone, image.to(memory_format=torch.channels_last))
    calls[TORCH] = _torch_call(model, image)

    expected = np.asarray(calls[TORCH]())
    for name, call in calls.items():
        if not (sqnr := peers.sqnr(expected, np.asarray(call()))) >= LEAST_SQNR:
            raise BenchError(f"{name} has an SQNR of {sqnr:.1f} dB, but must reach {LEAST_SQNR}")
    return Workload(1, calls)


def _case(network: str, title: str) -> Case:
    rivals = ((U8U8, U8S8), 1.25), (FLOAT32, 1), ((ORT_FLOAT32,), None)
    targets = [
        Target("speed-up", names, bound, threads=threads)
        for threads in (1, 2)
        for names, bound in rivals
    ]
    return Case(network, title, functools.partial(_build, network), (*targets, Target("threads")))


SUITE = Suite(
    heading="Networks in int8, batch 1",
    unit=Unit("ms", 1e3),
    sizes=("224",),
    target_sizes=("224",),
    cases=(_case("resnet50", "ResNet-50"), _case("mobilenet-v2", "MobileNetV2")),
)
