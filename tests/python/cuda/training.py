"""A few optimizer steps, on any devices."""

import functools

import torch

from roundel.compat.bitsandbytes import optim as bnb
from roundel.torch import optim

MAKERS = {
    "AdamW": functools.partial(optim.AdamW, seed=1, weight_rounding="stochastic"),
    "SGD": functools.partial(optim.SGD, seed=1, momentum=0.9, state="int4:group=128"),
    "LAMB": functools.partial(optim.LAMB, seed=1, state="dynamic8"),
    "Adam8bit": bnb.Adam8bit,
    "AdEMAMix8bit": bnb.AdEMAMix8bit,
}


class Run:
    """The same training, whatever the devices of its parameters."""

    def __init__(self, make, *devices, strided=True):
        self.generator = torch.Generator().manual_seed(0)
        image = self.draw((8, 16, 7, 5))
        values = [
            self.draw((4099,)),
            self.draw((65, 67)).bfloat16(),
            self.draw((9,)).half(),
            self.draw((0,)),
            image.to(memory_format=torch.channels_last) if strided else image,
        ]
        self.weights = [
            torch.nn.Parameter(value.to(devices[index % len(devices)]))
            for index, value in enumerate(values)
        ]
        groups = [{"params": self.weights[:2]}, {"params": self.weights[2:], "lr": 0.1}]
        self.optimizer = make(groups, lr=0.01)

    def draw(self, shape):
        return torch.randn(shape, generator=self.generator)

    def draw_gradients(self):
        for weight in self.weights:
            weight.grad = torch.empty_like(weight).copy_(self.draw(weight.shape).to(weight.dtype))
        self.weights[0].grad[5] = torch.inf

    def steps(self, count):
        for _ in range(count):
            self.draw_gradients()
            self.optimizer.step()
        return self

    def tensors(self):
        """Each weight and each tensor of its state, with the weight's device."""
        for weight in self.weights:
            state = sorted(self.optimizer.state[weight].items())
            for tensor in (weight, *(value for _, value in state if torch.is_tensor(value))):
                yield tensor, weight.device

    def outcome(self):
        flat = (tensor.detach().cpu().flatten() for tensor, _ in self.tensors())
        raw = [tensor.view(torch.uint8).tolist() for tensor in flat if len(tensor)]
        return self.optimizer.skipped, raw
