"""roundel.round on torch tensors, called eagerly."""

import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import roundel
from roundel._bridge import tensors
from roundel._bridge.tensors import draw_seed
from roundel._compare import compare
from roundel.torch._operators.rounding import round_in_place
from support.children import NUMPY, TORCH, run
from support.tensors import FLOATS, NOISY, as_numpy, reference, same, sample, seeds_after

VIEWS = {
    "dense": lambda x: x,
    "permuted": lambda x: x.permute(2, 0, 3, 1),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "sliced": lambda x: x[1:, ::2, :, 1:].transpose(0, 3),
    "expanded": lambda x: x[:1].expand(3, -1, -1, -1),
    "negated": torch._neg_view,
    "one value": lambda x: x[1, 2, 3, 4],
    "empty": lambda x: x[:, :0],
    "parameter": torch.nn.Parameter,
}


@pytest.fixture(params=["exchange table", "capsule"])
def either_way_in(request):
    if request.param == "capsule":
        tensors.attach(None)
    yield
    tensors.attach(getattr(torch.Tensor, "__dlpack_c_exchange_api__", None))


@pytest.mark.usefixtures("either_way_in")
@pytest.mark.parametrize("view", VIEWS)
def test_a_tensor_rounds_as_an_array_does_and_is_laid_out_as_torch_would(view):
    for dtype in FLOATS:
        x = VIEWS[view](sample(2, 3, 4, 5, dtype=dtype))
        for scheme in ("e4m3", "int4", NOISY):
            keys = {"seed": 2**64 - 1, "stream": 2**63, "offset": 2**63 + 5}
            rounded = roundel.round(x, scheme, **keys)
            assert same(rounded, reference(x, scheme, **keys))
            assert type(rounded) is torch.Tensor
            assert not x.numel() or rounded.stride() == torch.sin(x).stride()


def test_views_without_plain_memory_are_resolved():
    x = torch.complex(sample(6), sample(6, seed=1))
    assert same(roundel.round(x.conj().imag, "e4m3"), reference(-x.imag, "e4m3"))
    zeros = torch._efficientzerotensor(6)
    assert same(roundel.round(zeros, "e4m3"), torch.zeros(6))
    assert same(roundel.round(zeros[2:], "e4m3"), torch.zeros(4))


def test_a_subclass_keeps_its_type():
    class Tagged(torch.Tensor):
        pass

    rounded = roundel.round(sample(8).as_subclass(Tagged), "e4m3")
    assert type(rounded) is Tagged
    assert same(rounded, reference(sample(8), "e4m3"))


def test_meta_and_fake_tensors_give_their_like():
    meta = roundel.round(torch.empty(2, 3, device="meta", dtype=torch.half).t(), NOISY)
    assert (meta.is_meta, meta.dtype, meta.stride()) == (True, torch.half, (1, 3))
    with torch._subclasses.FakeTensorMode():
        fake = roundel.round(torch.empty(2, 3), NOISY)
    assert (type(fake), fake.shape) == (torch._subclasses.FakeTensor, (2, 3))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors", "ignore:Sparse")
@pytest.mark.parametrize("call", [roundel.round, roundel.quantize])
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: x.int(), "dtype torch.int32, but must be float32"),
        (lambda x: x.cfloat(), "dtype torch.complex64"),
        (lambda x: x.to(torch.float8_e5m2), "dtype torch.float8_e5m2"),
        (lambda x: x.to_sparse(), "layout torch.sparse_coo"),
        (lambda x: x.to_sparse_csr(), "layout torch.sparse_csr"),
        (lambda x: torch.nested.nested_tensor([x, x[:1]]), "nested"),
        (lambda x: torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged), "nested"),
    ],
)
def test_other_kinds_of_tensor_are_refused(call, make, message):
    with pytest.raises(TypeError, match=message):
        call(make(sample(2, 4)), "e4m3")


def test_a_refused_output_leaves_the_generator_alone():
    x, state = sample(4), torch.get_rng_state()
    with pytest.raises(ValueError, match="shape"):
        roundel.round(x, NOISY, out=torch.empty(5))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", ["seed", "stream", "offset"])
def test_a_bad_key_is_refused_on_both_paths(device, name):
    x = sample(4).to(device)
    for value in (-1, 2**64):
        with pytest.raises(ValueError, match=f"{name} must be in 0"):
            roundel.round(x, NOISY, **{name: value})
    for value in (1.0, True):
        with pytest.raises(TypeError, match=f"{name} must be an integer"):
            roundel.round(x, NOISY, **{name: value})


def test_the_same_manual_seed_gives_the_same_bits():
    x = sample(256)
    seeds = seeds_after(3, 2)
    roundel.round(x, "e2m1")  # Neither this nor the next may take from the generator.
    roundel.round(x, NOISY, seed=1)
    draws = [roundel.round(x, "e2m1", rounding="stochastic") for _ in seeds]
    assert all(same(y, reference(x, NOISY, seed=s)) for y, s in zip(draws, seeds, strict=True))
    assert not same(*draws)


def test_threads_that_draw_at_once_get_different_seeds():
    expected = seeds_after(0, 2000)
    with ThreadPoolExecutor(4) as pool:
        drawn = pool.map(lambda _: [draw_seed() for _ in range(500)], range(4))
    assert sorted(seed for seeds in drawn for seed in seeds) == sorted(expected)


def test_a_thread_may_first_draw_in_inference_mode():
    def draw_twice():
        with torch.inference_mode():
            first = roundel.round(sample(64), NOISY)
        return first, roundel.round(first / 3, NOISY)

    seeds = seeds_after(0, 2)
    with ThreadPoolExecutor(1) as pool:
        first, second = pool.submit(draw_twice).result()
    assert (first.is_inference(), second.is_inference()) == (True, False)
    assert same(second, reference(first / 3, NOISY, seed=seeds[1]))


def test_the_gradient_passes_straight_through_twice():
    x = sample(8).requires_grad_()
    (gradient,) = torch.autograd.grad((roundel.round(x, "e2m1") ** 3).sum(), x, create_graph=True)
    assert torch.equal(gradient, 3 * reference(x, "e2m1") ** 2)
    assert torch.equal(torch.autograd.grad(gradient.sum(), x)[0], 6 * reference(x, "e2m1"))
    with torch.no_grad():
        assert not roundel.round(x, "e2m1").requires_grad


def test_out_is_filled_and_autograd_notices():
    x, weight = sample(4, 6), sample(4, 6).requires_grad_()
    expected = reference(x, "mxfp4")
    for out in (torch.empty(6, 4).t(), torch._neg_view(torch.empty(4, 6)), x):
        loss = (out * weight).sum()
        version = out._version
        assert roundel.round(x, "mxfp4", out=out) is out
        assert same(out, expected)
        assert out._version > version
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_bad_out_is_refused_unwritten():
    x = sample(8)
    with torch.inference_mode():
        frozen = torch.zeros(8)
    for out, error, message in [
        (torch.zeros(7), ValueError, r"shape \(7,\), but must have \(8,\)"),
        (torch.zeros(8).double(), TypeError, "dtype torch.float64, but must be torch.float32"),
        (torch.zeros(8).numpy(), TypeError, "must be a torch tensor, not ndarray"),
        (torch.zeros(8, requires_grad=True), ValueError, "out requires a gradient"),
        (torch.zeros(1).expand(8), ValueError, "overlap"),
        (frozen, ValueError, "inference"),
    ]:
        with pytest.raises(error, match=message):
            roundel.round(x, "e4m3", out=out)
        assert not out.any()
    with pytest.raises(ValueError, match="out is on meta"):
        roundel.round(x, "e4m3", out=x.to("meta"))
    with pytest.raises(ValueError, match="x requires a gradient"):
        roundel.round(x.requires_grad_(), "e4m3", out=torch.zeros(8))


@pytest.mark.parametrize("observed", [False, True])
def test_rounding_in_place(observed):
    x, seen = sample(3, 5), []
    weight = torch.nn.Parameter(x.clone())
    observer = (lambda *parts: seen.extend(part.clone() for part in parts)) if observed else None
    round_in_place(weight, roundel.Scheme(NOISY), 4, 9, observer)
    assert same(weight, reference(x, NOISY, seed=4, stream=9))
    assert (weight._version, weight.is_leaf, len(seen)) == (1, True, 3 * observed)
    assert all(map(same, seen[:2], (x, weight)))


def test_compare_takes_tensors():
    x = torch.tensor([1.0, 0.01, 0.0, 7.0], requires_grad=True)
    rounded = roundel.round(x, "e2m1").bfloat16()
    assert compare(x, rounded) == compare(as_numpy(x), as_numpy(rounded))
    assert compare(x, rounded).flushed == 1


def test_calls_keep_no_references(either_way_in):
    x, out = sample(8), sample(8)
    before = sys.getrefcount(x), x._use_count(), sys.getrefcount(out), out._use_count()
    roundel.round(x, "e4m3", out=out)
    with pytest.raises(ValueError, match="axis"):
        roundel.round(x, "int8:group=axis3", out=out)
    assert (sys.getrefcount(x), x._use_count(), sys.getrefcount(out), out._use_count()) == before


def test_another_device_goes_through_the_host_with_one_warning():
    backend = pytest.importorskip("torch._lazy.ts_backend", reason="the device that needs no card")
    backend.init()
    x = sample(4, 8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rounded = roundel.round(x.to("lazy"), NOISY, seed=1)
        unpacked = roundel.quantize(x.to("lazy"), NOISY, seed=1).dequantize()
    assert [str(warning.message).split(":")[0] for warning in caught] == [
        "Roundel has no backend for lazy that serves this call"
    ]
    for result in (rounded, unpacked):
        assert result.device.type == "lazy"
        assert same(result.cpu(), reference(x, NOISY, seed=1))


@pytest.mark.skipif(
    not os.path.exists("/sys/kernel/mm/transparent_hugepage"), reason="needs Linux's huge pages"
)
def test_a_large_output_asks_for_huge_pages():
    rounded = roundel.round(torch.zeros(1).expand(2**20), "e4m3")
    middle = rounded.data_ptr() + 2**21
    inside = False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        first, *rest = line.split()
        if not first.endswith(":"):
            start, end = (int(address, 16) for address in first.split("-"))
            inside = start <= middle < end
        elif inside and first == "VmFlags:":
            flags = rest
    assert "hg" in flags


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_work_runs_on_torchs_threads_and_survives_a_fork():
    script = """
        import os, torch
        def threads():
            return len(os.listdir("/proc/self/task"))
        def rounded(_=None):
            return roundel.round(x, "mxfp8", rounding="stochastic", seed=1)

        roundel.set_num_threads(8)
        torch.set_num_threads(1)
        x = torch.randn(512, 1024)
        before = threads()
        alone = rounded()
        print(threads() - before)
        torch.set_num_threads(3)
        before = threads()
        print(torch.equal(rounded(), alone), threads() - before)
        x.sin()
        print(threads() - before)
        loader = torch.utils.data.DataLoader(
            [0], collate_fn=rounded, num_workers=1, multiprocessing_context="fork", timeout=60
        )
        print(torch.equal(next(iter(loader)), alone))
    """
    # Torch's own operation starts no more threads, so the two that appeared were its own.
    assert run(script, after=NUMPY).split() == ["0", "True", "2", "2", "True"]


@pytest.mark.parametrize("start", [0, 10])
def test_a_tensor_whose_storage_was_freed_is_refused(start):
    """Sharded training frees storages so. Pytest cannot print such a tensor, hence the process."""
    code = f"""
import pytest, torch, roundel.torch
whole = torch.ones(100)
freed, sound = whole[{start}:][:4], torch.ones(4)
whole.untyped_storage().resize_(0)
for call in (
    lambda: roundel.round(freed, "e4m3"),
    lambda: roundel.round(sound, "e4m3", out=freed),
    lambda: roundel.quantize(freed, "e4m3"),
    lambda: roundel.quantize(sound, "e4m3").dequantize(out=freed),
    lambda: roundel.torch.rounded_matmul(freed, sound[:, None], "fp16"),
):
    with pytest.raises(BufferError, match="has no memory"):
        call()
assert roundel.round(torch._efficientzerotensor(12)[{start}:], "e4m3").sum() == 0
"""
    run(code, after=TORCH)


@pytest.mark.parametrize("shape", [(), (1,), (5,), (1, 5), (5, 1, 3), (0, 3), (2, 3, 1, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
def test_a_new_result_is_an_ordinary_tensor_like_the_input(shape, dtype):
    x = torch.ones(shape, dtype=dtype)
    if x.ndim == 4:
        x = x.to(memory_format=torch.channels_last)
    y, like = roundel.round(x, "e4m3"), torch.empty_like(x)
    assert (y.dtype, y.stride(), y.is_inference()) == (dtype, like.stride(), False)
    assert torch.equal(y, x)
    assert y.resize_(1000).shape == (1000,)
    with torch.inference_mode():
        assert roundel.round(x, "e4m3").is_inference()
