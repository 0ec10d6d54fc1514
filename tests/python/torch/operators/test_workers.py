"""DataLoader workers, and a fork while other threads are inside calls."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import roundel
from roundel.io.output import atomic
from support.processes import in_child
from support.small_int8 import classifier, images

torch = pytest.importorskip("torch")

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*multi-threaded:DeprecationWarning", "ignore:This DataLoader will create"
)

# Large enough to be split among threads.
X = np.random.default_rng(3).standard_normal((512, 1024), np.float32)


class Samples:
    """It goes to a worker with a Scheme, a Quantized and a model, and sends such things back."""

    def __init__(self):
        self.scheme = roundel.Scheme("mxfp4:rounding=stochastic")
        self.weights = roundel.quantize(X, "int8:group=row")
        self.model = classifier()

    def __len__(self):
        return 2

    def __getitem__(self, at):
        return {
            "scheme": self.scheme,
            "of an array": roundel.quantize(X, self.scheme, seed=at),
            "of a tensor": roundel.quantize(torch.from_numpy(X), self.scheme, seed=at),
            "product": roundel.matmul(X[at : at + 8], self.weights).tobytes(),
            "logits": self.model(images(64, seed=at)).tobytes(),
            "unseeded": [
                roundel.round(x, self.scheme).tolist() for x in (X[0], torch.from_numpy(X[0]))
            ],
        }


@pytest.fixture(autouse=True)
def _threads():
    before = roundel.get_num_threads(), torch.get_num_threads()
    roundel.set_num_threads(3)
    torch.set_num_threads(2)
    yield
    roundel.set_num_threads(before[0])
    torch.set_num_threads(before[1])


@pytest.mark.parametrize(("start", "workers"), [("fork", 2), ("spawn", 1)])
def test_persistent_workers_give_what_the_parent_does(start, workers):
    samples = Samples()
    expected = [samples[0], samples[1]]  # Which also starts both pools of threads.
    loader = torch.utils.data.DataLoader(
        samples,
        batch_size=None,
        num_workers=workers,
        multiprocessing_context=start,
        persistent_workers=True,
        timeout=120,
    )
    found = [*loader, *loader]
    draws = [tuple(draw) for sample in (*expected, *found) for draw in sample.pop("unseeded")]
    assert found == 2 * expected
    assert isinstance(found[0]["of a tensor"].dequantize(), torch.Tensor)
    assert len(set(draws)) == len(draws)


def test_a_fork_while_other_threads_are_inside_calls(tmp_path):
    model, weights, batch = classifier(), roundel.quantize(X, "nf4"), images(64)

    def save():
        path = tmp_path / f"{os.getpid()}.safetensors"
        roundel.save(path, {"w": weights})
        return roundel.load(path)

    calls = [
        lambda: roundel.quantize(X, "nvfp4"),
        lambda: roundel.matmul(X[:32], weights).tobytes(),
        lambda: model(batch).tobytes(),
        save,
    ]
    expected, done = [call() for call in calls], threading.Event()

    def repeat(call, result):
        while not done.is_set():
            assert call() == result

    def check():
        assert [call() for call in calls] == expected

    with ThreadPoolExecutor(len(calls)) as pool:
        busy = pool.map(repeat, calls, expected)
        try:
            statuses = [in_child(check) for _ in range(3)]
        finally:
            done.set()
        list(busy)
    assert statuses == [0, 0, 0]


def test_a_fork_while_another_thread_is_renaming(tmp_path):
    path = tmp_path / "w.safetensors"
    with atomic._renaming, ThreadPoolExecutor(1) as pool:
        assert pool.submit(in_child, lambda: roundel.save(path, {"x": X[0]})).result() == 0
    assert np.array_equal(roundel.load(path)["x"], X[0])
