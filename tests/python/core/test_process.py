"""Imports, threads, fork and the environment."""

import functools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import roundel
from support import children

run = functools.partial(children.run, after=children.NUMPY)
# Large enough to be split among threads.
X = np.random.default_rng(2).standard_normal((512, 1024), np.float32)


@pytest.fixture
def restore_threads():
    count = roundel.get_num_threads()
    yield
    roundel.set_num_threads(count)


def test_importing_and_rounding_load_nothing_heavy():
    loaded = run("import sys; roundel.round([1.0], 'e4m3'); print(*sys.modules)").split()
    assert "roundel._core" in loaded
    assert not {"torch", "rich", "huggingface_hub", "matplotlib"} & set(loaded)


@pytest.mark.usefixtures("restore_threads")
@pytest.mark.parametrize("scheme", ["e4m3:rounding=stochastic", "int8", "nvfp4"])
def test_the_thread_count_changes_nothing(scheme):
    results = []
    for count in (1, 2, 5):
        roundel.set_num_threads(count)
        assert roundel.get_num_threads() == count
        rounded = roundel.round(X, scheme, seed=3).tobytes()
        results.append((rounded, roundel.quantize(X, scheme, seed=3)))
    assert results[0] == results[1] == results[2]


def test_a_bad_thread_count_is_refused():
    before = roundel.get_num_threads()
    for count in (0, -1, 1025, 2**32 + 1):
        with pytest.raises(ValueError, match=rf"1\.\.1024, not {count}"):
            roundel.set_num_threads(count)
    with pytest.raises(TypeError, match=r"not 2\.0"):
        roundel.set_num_threads(2.0)
    assert roundel.get_num_threads() == before


@pytest.mark.usefixtures("restore_threads")
def test_calls_from_several_threads_get_their_own_results_and_errors():
    roundel.set_num_threads(3)

    def work(seed):
        with pytest.raises(ValueError, match=f"axis ?{seed + 2}"):
            roundel.round(X, f"int8:group=axis{seed + 2}")
        return roundel.quantize(X, "mxfp4", rounding="stochastic", seed=seed)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(12))) == list(map(work, range(12)))


def test_a_first_tensor_may_come_while_another_thread_imports_the_torch_layer():
    script = """
        import sys, threading, torch
        results = []
        worker = threading.Thread(
            target=lambda: results.append(roundel.round(torch.tensor(0.3), "e4m3").item())
        )

        def start_midway(event, arguments):
            if event == "import" and "roundel.torch" in sys.modules and worker.ident is None:
                worker.start()
                worker.join(0.2)  # It cannot finish; this lets it get as far as it can.

        sys.addaudithook(start_midway)
        import roundel.torch
        worker.join()
        print(*results)
    """
    assert children.run(script, after=children.TORCH) == "0.3125"


def test_other_threads_run_during_a_large_call():
    # With so long an interval, this thread only gets the lock back if the worker lets go of it.
    interval = sys.getswitchinterval()
    seen = []
    out = np.empty_like(X)

    def work():
        for _ in range(2000):
            roundel.round(X, "e4m3", out=out)
            if seen:
                return
        seen.append("worker")

    sys.setswitchinterval(1000)
    try:
        worker = threading.Thread(target=work)
        worker.start()
        seen.append("main")
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert seen == ["main"]


def test_a_forked_child_uses_threads_and_draws_its_own_seeds():
    script = """
        import multiprocessing, numpy as np
        x = np.linspace(-1, 1, 1 << 20, dtype=np.float32)
        def work(seed):
            return roundel.quantize(x, "mxfp4", rounding="stochastic", seed=seed)
        expected = work(5)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply(work, [5]) == expected == work(5))
            print(pool.apply(work, [None]) == work(None))
    """
    assert run(script, ROUNDEL_NUM_THREADS="3").split() == ["True", "False"]


def test_the_environment_chooses_backend_and_threads():
    script = "print(roundel._core.backend(), roundel.get_num_threads(), *roundel.backends())"
    names = roundel.backends()
    assert names[0] == "scalar"
    assert run(script).split()[0] == names[-1]
    for name in names:
        output = run(script, ROUNDEL_BACKEND=name, ROUNDEL_NUM_THREADS="7")
        assert output.split() == [name, "7", *names]


@pytest.mark.parametrize(
    ("variable", "value"), [("ROUNDEL_BACKEND", "mmx"), ("ROUNDEL_NUM_THREADS", "many")]
)
def test_a_bad_variable_is_named_by_the_first_call(variable, value):
    script = """
        try:
            roundel.round([1.0], "e4m3")
        except ValueError as error:
            print(error)
    """
    message = run(script, **{variable: value})
    assert variable in message
    assert value in message
