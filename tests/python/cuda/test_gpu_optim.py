"""Optimizer steps on a real GPU against the processor's. `make test-gpu` runs it without pytest."""

import copy
import unittest

import torch

from .training import MAKERS, Run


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
