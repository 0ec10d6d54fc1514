"""Torch's CUDA tensors against the same calls on the CPU.

`make test-gpu` runs this with unittest, where only NumPy and torch are installed. Without a GPU,
test_emulated.py runs `Dispatch` on the emulator.
"""

import unittest

import torch

import roundel
import roundel.torch

from .dispatch import NOISY, REFUSING, Dispatch, bits, sample


@unittest.skipUnless(torch.cuda.is_available(), "there is no GPU")
class TestOnGpu(Dispatch, unittest.TestCase):
    def test_work_follows_the_current_stream(self):
        source, x, side = sample(1 << 16).cuda(), torch.zeros(1 << 16).cuda(), torch.cuda.Stream()
        roundel.round(x, "nf4")
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(100_000_000)  # On any other stream, the kernel would read zeros.
            y = roundel.round(x.copy_(source), "nf4")
        side.synchronize()
        self.assertEqual(bits(y), bits(roundel.round(source.cpu(), "nf4")))

    def test_a_replayed_graph_draws_fresh_bits(self):
        x, graph = sample(64, 64).cuda(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            noisy, exact = roundel.round(x, NOISY), roundel.quantize(x, "nvfp4").dequantize()
            with self.assertRaisesRegex(RuntimeError, "cannot be captured"):
                roundel.quantize(x, REFUSING)
        x.copy_(sample(64, 64, seed=1))
        graph.replay()
        first = bits(noisy)
        graph.replay()
        self.assertNotEqual(bits(noisy), first)
        self.assertEqual(bits(exact), bits(roundel.round(x.cpu(), "nvfp4")))

    def test_nothing_waits(self):
        x, indices = sample(8, 64).cuda().requires_grad_(), torch.tensor([3, 1]).cuda()
        torch.cuda.set_sync_debug_mode("error")
        try:
            q = roundel.quantize(x, "nf4")
            y = roundel.torch.QuantizedLinear(q)(roundel.torch.Quantizer(NOISY, NOISY)(x))
            (y.sum() + roundel.torch.QuantizedEmbedding(q)(indices).sum()).backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        self.assertEqual(x.grad.shape, x.shape)

    def test_float64_goes_through_the_host(self):
        x = sample(4, 32, dtype=torch.float64)
        roundel._bridge.tensors._warned_devices.clear()
        with self.assertWarnsRegex(RuntimeWarning, "no backend for cuda"):
            y = roundel.round(x.cuda(), "mxfp4")
        self.assertEqual((y.is_cuda, bits(y)), (True, bits(roundel.round(x, "mxfp4"))))
