"""Checks of tensors on a device, which a GPU and the emulator must both pass."""

import contextlib
import copy
import io
import pickle
import warnings

import torch

import roundel
import roundel.torch
from roundel.compat import bitsandbytes as bnb
from roundel.compat import xla
from roundel.compat.qtorch import quant

DTYPES = torch.float32, torch.float16, torch.bfloat16
NOISY = "e4m3:rounding=stochastic"
SCHEMES = "e4m3", NOISY, "int8", "uint4:group=32", "nf4", "mxfp4", "nvfp4", "int3:group=axis0"
REFUSING = "int8:scale=0.1"


def sample(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def bits(x):
    return x.dtype, x.shape, x.detach().cpu().contiguous().view(-1).view(torch.uint8).tolist()


class Dispatch:
    """Tests that need only a device. A copy through the host fails them, by its warning."""

    device = "cuda"

    @contextlib.contextmanager
    def on_device(self):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Roundel has no backend")
            roundel._bridge.tensors._warned_devices.clear()
            yield

    def send(self, x):
        return x.to(self.device, copy=True)

    def both(self, function, *inputs):
        """Pairs of what `function` gives on the CPU and on the device."""
        expected = function(*(x.clone() for x in inputs))
        with self.on_device():
            actual = function(*map(self.send, inputs))
        if isinstance(expected, torch.Tensor):
            expected, actual = [expected], [actual]
        for result in actual:
            self.assertEqual(result.device.type, self.device)
        return zip(actual, expected, strict=True)

    def check(self, function, *inputs):
        for actual, expected in self.both(function, *inputs):
            self.assertEqual(bits(actual), bits(expected))

    def check_close(self, function, *inputs):
        # Torch sums a few dozen float32 terms of about 1 in an order of its own.
        for actual, expected in self.both(function, *inputs):
            torch.testing.assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-4)

    def test_round(self):
        for scheme in SCHEMES:
            for dtype in DTYPES:
                with self.subTest(scheme=scheme, dtype=dtype):
                    keys = {"seed": 2**64 - 3, "stream": 2, "offset": 7}
                    x = sample(5, 70, dtype=dtype)
                    self.check(lambda x, s=scheme, k=keys: roundel.round(x, s, **k), x)

    def test_views_keep_their_indices_and_strides(self):
        def views(x):
            chosen = x.t(), x[:, ::3], x.view(-1)[1:], x[2, 3], x[:0], x[:1].expand(3, -1)
            results = [roundel.round(v, NOISY, seed=1) for v in (*chosen, torch._neg_view(x))]
            self.assertEqual(results[0].stride(), x.t().stride())
            return results

        self.check(views, sample(6, 20))

    def test_out(self):
        def fill(x):
            version, wide = x._version, x.new_zeros(6, 40)
            roundel.round(x, NOISY, seed=1, out=wide[:, ::2])
            self.assertIs(roundel.round(x, "nf4", out=x), x)
            self.assertGreater(x._version, version)
            with self.assertRaisesRegex(ValueError, "overlap"):
                roundel.round(x[1:], "e4m3", out=x[:-1])
            return x, wide

        self.check(fill, sample(6, 20))

    def test_a_freed_storage_is_refused(self):
        with self.on_device():
            x = self.send(sample(8))
            q, views = roundel.quantize(x[:4], "e4m3"), (x[4:], x[::2])
            x.untyped_storage().resize_(0)
            refusal = (BufferError, RuntimeError), "no memory|out of bounds"
            for view in views:
                with self.assertRaisesRegex(*refusal):
                    roundel.round(view, "e4m3")
                with self.assertRaisesRegex(*refusal):
                    q.dequantize(out=view)

    def test_operators_take_a_seed_on_either_side(self):
        text = roundel.Scheme(NOISY).expansion

        def call(x, seed):
            with self.assertRaisesRegex(ValueError, "needs a seed"):
                torch.ops.roundel.round(x, text)
            return [torch.ops.roundel.round(x, text, s, -1, 3) for s in (seed, torch.tensor(-5))]

        self.check(call, sample(100), torch.tensor(-5))

    def test_quantizer_masks_and_rounds_its_gradient(self):
        layer = roundel.torch.Quantizer("e2m1", "e5m2", zero_clipped_gradient=True)

        def step(x, gradient):
            y = layer(x.requires_grad_().t())
            by_operator = torch.func.vjp(layer, x.t())[1](gradient)[0]
            return y, torch.autograd.grad(y, x, gradient)[0], by_operator

        self.check(step, sample(9, 11) * 6, sample(11, 9, seed=1))

    def test_a_drawn_seed_is_the_devices(self):
        layer = roundel.torch.Quantizer(NOISY, NOISY)
        with self.on_device():
            x = self.send(sample(200)).requires_grad_()
            torch.manual_seed(3)
            seeds = [int(torch.randint(2**62, (), device=self.device)) for _ in range(3)]
            torch.manual_seed(3)
            results = [roundel.round(x, NOISY), roundel.quantize(x, NOISY).dequantize(), layer(x)]
            results += torch.autograd.grad(results[2], x, x.detach())
        for result, seed, stream in zip(results, [*seeds, seeds[2]], [0, 0, 0, 1], strict=True):
            expected = roundel.round(sample(200), NOISY, seed=seed, stream=stream)
            self.assertEqual(bits(result), bits(expected))

    def test_qtorch(self):
        def call(x):
            return (
                quant.float_quantize(x, 5, 2, "nearest"),
                quant.fixed_point_quantize(x * 1e9, 40, 12, rounding="nearest"),
                quant.block_quantize(x, 6, 0, "nearest"),
            )

        self.check(call, sample(7, 33))

    def test_low_precision_rounds_weights_in_place(self):
        def step(x):
            weight = torch.nn.Parameter(x)
            weight.grad = torch.ones_like(x)
            sgd = torch.optim.SGD([weight], lr=0.125)
            roundel.torch.optim.LowPrecision(sgd, weights=NOISY, seed=4).step()
            return weight

        self.check(step, sample(7, 33))

    def test_quantize(self):
        for scheme in (*SCHEMES, REFUSING):

            def parts(x, scheme=scheme):
                q = roundel.quantize(x.t(), scheme, seed=5)
                out = q.dequantize(out=x.new_empty(x.shape, dtype=torch.float32).t())
                found = q.data, q.codes, q.scales, q.zero_points, q.dequantize(), out
                return [part for part in found if part is not None]

            with self.subTest(scheme=scheme):
                self.check(parts, sample(70, 5, dtype=torch.bfloat16))

    def test_quantized_stays_on_the_device_and_can_be_kept(self):
        expected = roundel.quantize(sample(4, 64), "nf4")
        with self.on_device():
            q = roundel.quantize(self.send(sample(4, 64)), "nf4")
            file = io.BytesIO()
            torch.save(q, file)
            file.seek(0)
            copies = [
                pickle.loads(pickle.dumps(q)),
                copy.deepcopy(q),
                torch.load(file, weights_only=False),
                q.to_layout("bitsandbytes").to_layout("native"),
                roundel.Quantized.from_parts("nf4", q.shape, q.data, q.scales),
            ]
            q.data.zero_()
            self.assertFalse(q.codes.any())
            for other in copies:
                self.assertEqual((other, other.nbytes), (expected, expected.nbytes))
                other.dequantize()
            values = copies[0].dequantize()
        self.assertEqual(bits(values), bits(expected.dequantize()))

    def test_out_is_filled_wherever_it_is(self):
        x, y = sample(4, 64), sample(4, 64, seed=1)
        on_host = roundel.quantize(x, "nf4")
        with self.on_device():
            q = roundel.quantize(self.send(x), "nf4")
            storage = q.data
            roundel.quantize(self.send(y), "nf4", out=on_host)
            roundel.quantize(self.send(y), "nf4", out=q)
        expected = roundel.quantize(y, "nf4")
        self.assertEqual((q, on_host), (expected, expected))
        roundel.quantize(x.numpy(), "nf4", out=q)
        self.assertEqual(bits(storage), bits(roundel.quantize(x, "nf4").data))

    def test_a_value_that_cannot_be_stored_is_named(self):
        def attempt(x, bad):
            q = roundel.quantize(x, REFUSING)
            with self.assertRaises(ValueError) as caught:
                roundel.quantize(bad, REFUSING, out=q)
            messages.append(str(caught.exception))
            return q.data

        messages, bad = [], sample(3, 9, seed=1)
        bad[1, 4] = bad[2, 0] = torch.nan
        self.check(attempt, sample(3, 9), bad)
        self.assertEqual(*messages)

    def test_linear(self):
        for scheme, activations in ("nf4", None), ("int8:group=row", "int8:group=row"):

            def step(x, weight, bias, scheme=scheme, activations=activations):
                q = roundel.quantize(weight, scheme)
                layer = roundel.torch.QuantizedLinear(q, bias, activations)
                self.assertEqual(layer.quantized.data.data_ptr(), q.data.data_ptr())
                with torch.no_grad():
                    direct = layer(x)
                    with torch.autocast(x.device.type, torch.bfloat16):
                        self.assertEqual(layer(x).dtype, torch.bfloat16)
                with self.assertRaisesRegex(ValueError, "x has shape"):
                    layer(x[..., 1:])
                y = layer(x.requires_grad_())
                return direct, y, *torch.autograd.grad(y.sum(), (x, layer.bias))

            self.check_close(step, sample(2, 3, 64), sample(5, 64, seed=1), sample(5, seed=2))

    def test_weights_packed_in_inference_mode_pass_a_gradient(self):
        def step(x, weight):
            with torch.inference_mode():
                q = roundel.quantize(weight, "nf4")
            layer = roundel.torch.QuantizedLinear(q)
            gradient = torch.autograd.grad(layer(x.requires_grad_()).sum(), x)[0]
            layer.cpu()
            return gradient, q.dequantize()

        self.check_close(step, sample(3, 64), sample(5, 64, seed=1))

    def test_whole_models(self):
        def run(x):
            torch.manual_seed(0)
            model = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU()).to(x.device)
            roundel.torch.quantize_model(model, "nf4")
            self.assertIsInstance(model[0], roundel.torch.QuantizedLinear)
            return model(x), copy.deepcopy(model)(x), torch.export.export(model, (x,)).module()(x)

        self.check_close(run, sample(3, 64))

    def test_embedding(self):
        picked = "e4m3", "int8", "int4:group=row", "uint4:group=16", "nf4:group=flat32", "nvfp4"
        whole = "uint4:group=row", "nf4:group=flat128", "int8:group=axis1", "int4:group=2x32"
        for scheme in (*picked, "int3:group=axis0", *whole):

            def look_up(indices, table, scheme=scheme):
                layer = roundel.torch.QuantizedEmbedding(roundel.quantize(table, scheme))
                return layer(indices), layer(indices.int()[0, 0]), layer(indices[:0])

            with self.subTest(scheme=scheme):
                self.check(look_up, torch.tensor([[6, 0, 3], [3, 1, 5]]), sample(7, 64))

    def test_bitsandbytes_codes(self):
        def call(x):
            results, functional = [], bnb.functional
            for nested in False, True:
                codes, state = functional.quantize_nf4(x, compress_statistics=nested)
                results += codes, state.absmax, functional.dequantize_4bit(codes, state)
            codes, state = functional.quantize_blockwise(x, blocksize=64)
            results += codes, functional.dequantize_blockwise(codes, state, out=x.clone())
            codes, absmax, _ = functional.int8_vectorwise_quant(x)
            results += [functional.int8_vectorwise_dequant(codes, absmax)]
            return *results, codes, functional.int8_linear_matmul(codes, codes)

        self.check(call, sample(5, 70, dtype=torch.float16))

    def test_products_of_bitsandbytes_and_xla(self):
        def call(x, weight):
            codes, state = bnb.functional.quantize_4bit(weight)
            rows, absmax, _ = bnb.functional.int8_vectorwise_quant(weight)
            layer = bnb.nn.Linear8bitLt(64, 5, False, has_fp16_weights=False, threshold=2.0)
            layer.weight = bnb.nn.Int8Params(weight, False)
            return (
                bnb.matmul_4bit(x, codes, state),
                layer.to(x.device).eval()(x),
                xla.quantized_matmul(x, rows, absmax / 127, absmax, quantize_activation=True),
            )

        self.check_close(call, sample(3, 64), sample(5, 64, seed=1))
