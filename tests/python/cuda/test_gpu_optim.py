"""Optimizer steps on a real GPU against the processor's. `make test-gpu` runs it without pytest."""

import copy
import functools
import unittest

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


@unittest.skipUnless(torch.cuda.is_available(), "there is no GPU")
class OnGpu(unittest.TestCase):
    def check(self, run, make, steps):
        expected = Run(make, "cpu").steps(steps).outcome()
        assert expected[0] == steps
        assert run.outcome() == expected
        assert all(tensor.device == device for tensor, device in run.tensors())

    def test_steps_have_the_processors_bits(self):
        last = f"cuda:{torch.cuda.device_count() - 1}"
        for name, make in MAKERS.items():
            with self.subTest(name):
                self.check(Run(make, "cuda", strided=False).steps(3), make, 3)
                self.check(Run(make, last).steps(3), make, 3)
                self.check(Run(make, "cuda", "cpu", last).steps(3), make, 3)

    def test_a_step_follows_a_side_stream_and_does_not_wait(self):
        for name, make in MAKERS.items():
            with self.subTest(name), torch.cuda.stream(torch.cuda.Stream()):
                run = Run(make, "cuda").steps(2)
                run.draw_gradients()
                gradient = run.weights[0].grad
                saved = gradient.clone()
                gradient.zero_()
                # A step on any other stream would read the zeros.
                torch.cuda._sleep(10**9)
                gradient.copy_(saved)
                run.optimizer.step()
                assert not torch.cuda.current_stream().query()
                self.check(run, make, 3)

    def test_checkpoints_move_between_devices(self):
        for name, make in MAKERS.items():
            for source, target in ("cpu", "cuda"), ("cuda", "cpu"):
                with self.subTest(name, source=source):
                    before, after = Run(make, source).steps(2), Run(make, target).steps(2)
                    after.optimizer.state.clear()
                    after.optimizer.load_state_dict(copy.deepcopy(before.optimizer.state_dict()))
                    assert all(tensor.device == device for tensor, device in after.tensors())
                    self.check(after.steps(1), make, 3)

    def test_state_follows_a_moved_model(self):
        for name, make in MAKERS.items():
            with self.subTest(name):
                run = Run(make, "cpu").steps(1)
                for device in "cuda", "cpu", "cuda":
                    for weight in run.weights:
                        weight.grad, weight.data = None, weight.data.to(device)
                    run.steps(1)
                self.check(run, make, 4)

    def test_capture_is_refused(self):
        make = MAKERS["AdamW"]
        run, scratch = Run(make, "cuda").steps(1), torch.zeros(1, device="cuda")
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            scratch.add_(1)  # An empty graph draws a warning.
            with self.assertRaisesRegex(RuntimeError, "cannot be captured"):
                run.optimizer.step()
        self.check(run.steps(1), make, 2)
