"""Calling, storing and sharing an Int8Model."""

import copy
import os
import pickle
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import roundel
from roundel import Int8Model
from support.small_int8 import classifier, classify, images, sum_and_join


@pytest.fixture
def model():
    return classifier()


@pytest.fixture
def restore_threads():
    before = roundel.get_num_threads()
    yield
    roundel.set_num_threads(before)


@pytest.mark.parametrize("batch", [0, 1, 131])
def test_any_batch_size(model, batch):
    x = images(batch)
    result = model(x)
    assert (result.shape, result.dtype) == ((batch, 7), np.float32)
    assert np.array_equal(result, classify(model, x)[1])


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f4", "f8", ml_dtypes.bfloat16])
def test_any_dtype_and_strides(model, dtype):
    x = np.asfortranarray(images(6).astype(dtype))[::-2]
    x.flags.writeable = False
    assert np.array_equal(model(x), classify(model, x)[1])


def test_unaligned_and_huge_values(model):
    x = images(2)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    assert np.array_equal(model(unaligned), model(x))
    assert np.array_equal(model(np.sign(x, dtype=float) * 1e300), model(np.sign(x) * 4))


def test_tensors_give_tensors(model):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(images(3)).to(torch.bfloat16, memory_format=torch.channels_last)
    result = model(x.requires_grad_())
    assert torch.equal(result, torch.from_numpy(classify(model, x.detach().float().numpy())[1]))
    assert model.codes(x)["conv"].dtype == torch.uint8
    assert model(x[:0]).shape == (0, 7)
    with pytest.raises(TypeError, match=r"image has dtype torch\.uint8"):
        model(x.detach().byte())


def test_several_inputs_and_outputs():
    model = sum_and_join()
    assert (model.input_names, model.output_names) == (("a", "b"), ("sum", "both"))
    assert [y.tolist() for y in model([[1, 2]], [[10, -20]])] == [[[11, -18]], [[1, 2, 10, -20]]]
    with pytest.raises(ValueError, match="'b' has a batch of 1, but must have the 2 of 'a'"):
        model(np.ones((2, 2)), np.ones((1, 2)))


@pytest.mark.parametrize(
    "names", [("", "", "", ""), ("x", "x", "x", "x"), ("", "input", "add", "")]
)
def test_names_are_made_unique(names):
    model = sum_and_join(names)
    x = np.ones((1, 2))
    shown = [*model.input_names, *model.output_names, *model.profile(x, x)]
    assert len(set(shown)) == len(shown) == len(model._graph)


def test_codes_of_every_tensor(model):
    x = images(70)
    expected = classify(model, x)[0]
    codes = model.codes(x)
    assert list(codes)[1:] == ["conv", "flat", "head"]
    assert [array.dtype for array in codes.values()] == [np.int8, np.uint8, np.uint8, np.int8]
    for actual, wanted in zip(codes.values(), expected.values(), strict=True):
        assert np.array_equal(actual, wanted)


def test_profile_covers_the_layers(model):
    seconds = model.profile(images(50))
    assert {"conv", "head"} <= seconds.keys()
    assert min(seconds.values()) >= 0 < seconds["conv"]


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ((), TypeError, r"takes 1 input \(image\), but was given 0"),
        ((images(1)[0],), ValueError, r"must have \(N, 3, 6, 5\).*add the batch axis"),
        ((images(1, (3, 5, 6)),), ValueError, r"'image' has shape \(1, 3, 5, 6\)"),
        ((1.0,), ValueError, r"has shape \(\)"),
        ((np.ones((1, 3, 6, 5), np.uint8),), TypeError, "image has dtype uint8"),
        ((images(1) * np.nan,), ValueError, "NaN"),
    ],
)
def test_bad_inputs_leave_the_model_usable(model, inputs, error, message):
    with pytest.raises(error, match=message):
        model(*inputs)
    assert np.array_equal(model(images(2)), classify(model, images(2))[1])


def test_threads_share_a_model(model):
    batches = [images(200, seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(model, batches * 20))
    expected = [classify(model, x)[1] for x in batches] * 20
    assert all(map(np.array_equal, results, expected))


@pytest.mark.usefixtures("restore_threads")
def test_runners_are_reused_until_more_threads_are_allowed(model):
    def runner_after_a_call_on(threads):
        roundel.set_num_threads(threads)
        assert np.array_equal(model(images(9)), classify(model, images(9))[1])
        (idle,) = model._idle[False]
        return idle

    one, again, three, fewer = map(runner_after_a_call_on, (1, 1, 3, 2))
    assert (one[0], three[0]) == (1, 3)
    assert (again, fewer) == (one, three)


@pytest.mark.usefixtures("restore_threads")
def test_a_fork_while_another_thread_runs_the_model():
    roundel.set_num_threads(2)
    model, x = classifier(3, 40, 40), images(20, (3, 40, 40))
    expected, done = model(x), threading.Event()

    def keep_running():
        while not done.is_set():
            model(x)

    def child_status():
        with warnings.catch_warnings(action="ignore"):  # About forking beside other threads.
            child = os.fork()
        if child == 0:
            status = 1
            try:
                signal.alarm(60)
                status = int(not np.array_equal(model(x), expected))
            finally:
                os._exit(status)
        return os.waitpid(child, 0)[1]

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(keep_running)
        try:
            statuses = [child_status() for _ in range(3)]
        finally:
            done.set()
    running.result()
    assert statuses == [0, 0, 0]


def test_copies_give_the_same_results(model, tmp_path):
    model.save(tmp_path / "first.rdl")
    loaded = Int8Model.load(str(tmp_path / "first.rdl"))
    loaded.save(tmp_path / "second.rdl")
    assert (tmp_path / "first.rdl").read_bytes() == (tmp_path / "second.rdl").read_bytes()
    for twin in (loaded, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert repr(twin) == repr(model)
        assert np.array_equal(twin(images(4)), model(images(4)))


def test_a_failed_save_keeps_the_old_file(model, tmp_path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "model.rdl"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"No space.*model\.rdl"):
        model.save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[:5], "not an int8 model"),
        (lambda data: data[:20], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: data + b"\0", "too long"),
        (lambda data: data[:-500] + bytes([data[-500] ^ 1]) + data[-499:], "damaged"),
        (lambda data: data[:8] + b"\x63" + data[9:], "version 99"),
        (lambda data: b"\x08\x09\x12\x07pytorch" * 9, "not an int8 model"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_bad_file_is_named_as_such(model, tmp_path, change, message):
    path = tmp_path / "model.rdl"
    model.save(path)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ValueError, match=rf"model\.rdl: .*{message}"):
        Int8Model.load(path)


def test_the_loader_of_tensors_points_to_the_right_one(model, tmp_path):
    model.save(tmp_path / "model.rdl")
    with pytest.raises(ValueError, match=r"Int8Model\.load"):
        roundel.load(tmp_path / "model.rdl")
