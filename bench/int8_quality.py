"""How close Roundel's int8 ResNet-50 stays to float32, beside onnxruntime's static quantization.

Both calibrate by min-max on the same crops of the photographs in scikit-image and scikit-learn, and
are checked on other crops of them. The model is downloaded.
"""

import argparse
import tempfile
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from bench import classifiers
from bench.agreement import Array
from bench.peers import networks as peers

MODEL = "microsoft/resnet-50"
PHOTOGRAPHS = {
    "skimage.data": (
        "astronaut.png",
        "brick.png",
        "camera.png",
        "chelsea.png",
        "coffee.png",
        "coins.png",
        "grass.png",
        "gravel.png",
        "hubble_deep_field.jpg",
        "motorcycle_left.png",
        "rocket.jpg",
    ),
    "sklearn.datasets.images": ("china.jpg", "flower.jpg"),
}
MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


class Side(NamedTuple):
    name: str
    run: Callable[[Array], Array]
    size: int  # Of its file, in bytes.
    note: str = ""


def _photographs() -> Iterator[Image.Image]:
    for package, names in PHOTOGRAPHS.items():
        for name in names:
            with (resources.files(package) / name).open("rb") as file:
                yield Image.open(file).convert("RGB")


def crops(count: int, seed: int) -> list[Tensor]:
    """Squares of 40% to 100% of the shorter side, from each photograph in turn, as batches of 1."""
    generator, photographs, images = np.random.default_rng(seed), list(_photographs()), []
    for index in range(count):
        photograph = photographs[index % len(photographs)]
        side = generator.uniform(0.4, 1) * min(photograph.size)
        left, top = (generator.uniform(0, extent - side) for extent in photograph.size)
        box = left, top, left + side, top + side
        pixels = np.array(photograph.resize(classifiers.IMAGE[1:], Image.Resampling.BICUBIC, box))
        normalized = (torch.from_numpy(pixels) / 255 - MEAN) / DEVIATION
        images.append(normalized.permute(2, 0, 1).unsqueeze(0).contiguous())
    return images


class _Logits(nn.Module):
    """A transformers classifier, from a tensor to a tensor."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.model(images).logits
        return logits


def pretrained() -> nn.Module:
    from transformers import ResNetForImageClassification

    return _Logits(ResNetForImageClassification.from_pretrained(MODEL)).eval()


def _roundel(model: nn.Module, calibration: Sequence[Tensor]) -> Iterator[Side]:
    convolutions = sum(isinstance(layer, nn.Conv2d) for layer in model.modules())
    for name, unsigned in (("Roundel", True), ("Roundel, all signed", False)):
        converted = classifiers.to_int8(model, calibration, unsigned=unsigned)
        in_int8 = sum(node.op == "convolution" for node in converted._graph)
        with tempfile.TemporaryDirectory() as folder:
            converted.save(Path(folder, "model.rdl"))
            size = Path(folder, "model.rdl").stat().st_size
        yield Side(name, converted, size, f"{in_int8} of {convolutions} convolutions in int8")


def _onnxruntime(float32: bytes, calibration: Sequence[Tensor]) -> Iterator[Side]:
    for signed in (False, True) if peers.has_exact_u8s8() else (False,):
        file = peers.onnx_int8(float32, calibration, signed_weights=signed)
        yield Side(
            f"onnxruntime {'u8s8' if signed else 'u8u8'}", peers.onnx_runner(file), len(file)
        )


def compare(model: nn.Module, calibration: Sequence[Tensor], checks: Sequence[Tensor]) -> None:
    with torch.no_grad():
        reference = torch.cat([model(image) for image in checks]).numpy()
    float32 = peers.onnx_float32(model, calibration[0])
    print(f"{'':20}{'SQNR, dB':>10}{'same top-1':>12}{'file':>8}")
    for side in chain(_roundel(model, calibration), _onnxruntime(float32, calibration)):
        logits = np.concatenate([side.run(image.numpy()) for image in checks])
        agreement = np.mean(logits.argmax(1) == reference.argmax(1))
        figures = f"{peers.sqnr(reference, logits):10.2f}{agreement:12.1%}"
        print(f"{side.name:20}{figures}{side.size / len(float32):8.1%}  {side.note}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.int8_quality", description=__doc__)
    parser.add_argument("--calibration", type=int, default=104, help="crops (default: 104)")
    parser.add_argument("--checks", type=int, default=520, help="crops (default: 520)")
    options = parser.parse_args()
    for name, count in vars(options).items():
        if count < 1:
            parser.error(f"--{name} is {count}, but must be at least 1")
    compare(pretrained(), crops(options.calibration, seed=0), crops(options.checks, seed=1))


if __name__ == "__main__":
    main()
