"""The tests of CUDA tensors, on CPU tensors that pose as those of the emulator's device.

The driver is found when a process starts, so `Emulated` runs in a new one.
"""

import contextlib
import copy
import os
import sys
import tempfile
import types
import unittest
from pathlib import Path
from unittest import mock

import pytest
import torch

import roundel
from roundel import _core
from roundel._bridge import cuda
from support import children

from .dispatch import REFUSING, Dispatch, bits, sample
from .training import MAKERS, Run

HOST_CALLS = "round", "quantize", "dequantize", "dequantize_rows", "matmul"
DECLINING_CALLS = "try_round", "try_quantize", "try_dequantize", "try_linear"
NO_KERNELS = 77


def test_on_the_emulator():
    drivers = list(children.ROOT.glob("build/*/tests/cuda/emulator/libcuda.so.1"))
    if not drivers:
        pytest.skip("no build has the CUDA emulator, which needs nvcc")
    newest = max(drivers, key=lambda path: path.stat().st_mtime)
    paths = filter(None, [str(newest.parent), os.environ.get("LD_LIBRARY_PATH")])
    done = children.call(
        run_emulated, check=False, LD_LIBRARY_PATH=":".join(paths), CUDA_VISIBLE_DEVICES=""
    )
    if done.returncode == NO_KERNELS:
        pytest.skip("the extension was built without CUDA")
    assert done.returncode == 0, done.stderr


def refusing_tensors(function):
    """As the extension refuses a real device's, so that nothing can be computed on the host."""

    def call(*arguments):
        if any(isinstance(argument, torch.Tensor) for argument in arguments):
            raise BufferError("this tensor is not in the host's memory")
        return function(*arguments)

    return call


class Emulated(Dispatch, unittest.TestCase):
    __test__ = False
    device = "cpu"

    @contextlib.contextmanager
    def on_device(self, host_calls=HOST_CALLS):
        # The emulator refuses to wait for a stream that it did not make.
        stream = types.SimpleNamespace(cuda_stream=0x1000)
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(cuda, "is_gpu", lambda d: d.type == "cpu"))
            stack.enter_context(mock.patch.object(torch.Tensor, "is_cpu", False))
            stack.enter_context(mock.patch.object(_core, "describe_tensor", lambda x: None))
            answers = {
                "current_stream": lambda index: stream,
                "is_current_stream_capturing": lambda: False,
            }
            stack.enter_context(mock.patch.multiple(torch.cuda, **answers))
            for name in host_calls:
                refusing = refusing_tensors(getattr(_core, name))
                stack.enter_context(mock.patch.object(_core, name, refusing))
            for name in DECLINING_CALLS if host_calls else ():
                stack.enter_context(mock.patch.object(_core, name, lambda *_: None))
            yield

    def test_a_failure_of_the_driver_is_a_runtime_error(self):
        failing = mock.patch.dict(os.environ, EMULATOR_FAIL="cuLaunchKernel")
        with self.on_device():
            roundel.round(sample(8), "e4m3")
            with failing, self.assertRaisesRegex(RuntimeError, "the emulator refused"):
                roundel.round(sample(8), "e4m3")

    def test_a_device_that_cannot_load_the_kernels_is_left_to_the_host(self):
        with self.on_device(), mock.patch.dict(os.environ, EMULATOR_UNSUITED="1"):
            self.assertFalse(cuda.serves(torch.device("cpu", 1)))

    def test_a_wait_is_refused_under_capture(self):
        with self.on_device(), mock.patch("torch.cuda.is_current_stream_capturing", lambda: True):
            roundel.quantize(sample(8), "int8")
            with self.assertRaisesRegex(RuntimeError, "int8.*cannot be captured"):
                roundel.quantize(sample(8), REFUSING)

    def test_the_host_serves_float64_and_gguf(self):
        x = sample(4, 64)
        expected = roundel.round(x, "mxfp4")
        with self.on_device(host_calls=()):
            q = roundel.quantize(x, "mxfp4")
            # The extension refuses a lazily negated tensor, as it does one on a GPU.
            blocks = roundel.quantize(torch._neg_view(-x), "mxfp4", out=q.to_layout("gguf"))
            results = [
                roundel.round(x.double(), "mxfp4"),
                q.dequantize(torch.float64),
                blocks.dequantize(),
                roundel.torch.QuantizedLinear(blocks)(torch.eye(64)).t(),
                roundel.matmul(torch.eye(64), q).t(),
            ]
        for result in results:
            self.assertTrue(torch.equal(result.float(), expected))

    def test_optimizers_step_on_the_device(self):
        def no_parameters(groups, step=_core.optimizer_step):
            assert not any(parameters for _, parameters in groups)
            return step(groups)

        for name, make in MAKERS.items():
            expected = Run(make, "cpu").steps(3).outcome()
            first, resumed = Run(make, "cpu", strided=False), Run(make, "cpu").steps(2)
            saved = copy.deepcopy(resumed.optimizer.state_dict())
            only_device = mock.patch.object(_core, "optimizer_step", no_parameters)
            with self.subTest(name), self.on_device(host_calls=()), only_device:
                self.assertEqual(first.steps(3).outcome(), expected)
                self.assertEqual(copy.deepcopy(first.optimizer).skipped, 3)
                resumed.optimizer.load_state_dict(saved)
                self.assertEqual(resumed.steps(1).outcome(), expected)

    def test_a_bad_group_moves_no_weight(self):
        for strided in False, True:
            with self.on_device(host_calls=()):
                run = Run(MAKERS["AdamW"], "cpu", strided=strided).steps(1)
                state = run.optimizer.state[run.weights[-1]]
                state["exp_avg_scales"] = state["exp_avg_scales"][:4]
                before = run.outcome()
                with self.assertRaisesRegex(ValueError, "scales"):
                    run.steps(1)
                self.assertEqual(run.outcome(), before)

    def test_a_file_holds_the_devices_bytes(self):
        x = sample(4, 64)
        with self.on_device(), tempfile.TemporaryDirectory() as folder:
            roundel.save(path := Path(folder, "q.safetensors"), {"q": roundel.quantize(x, "nvfp4")})
            values = torch.from_numpy(roundel.load(path)["q"].dequantize())
        self.assertEqual(bits(values), bits(roundel.round(x, "nvfp4")))


def run_emulated():
    if not _core.cuda_device_count():
        sys.exit(NO_KERNELS)
    unittest.main(__name__, "Emulated")
