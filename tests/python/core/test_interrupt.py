"""Signal handlers run during a long call of C, and what they raise ends it."""

import signal
from functools import partial

import numpy as np
import pytest

import roundel
from support import small_int8

SEARCH = "int4:group=32,scale=mse"


class AlarmError(Exception):
    pass


@pytest.fixture
def alarm():
    """It counts the process's own time, so it rings inside the call, however busy the machine."""

    def start(handler, interval=0):
        signal.signal(signal.SIGVTALRM, handler)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02, interval)

    before = signal.getsignal(signal.SIGVTALRM)
    yield start
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, before)


def ring(*_):
    raise AlarmError


def rows(count, width=1024):
    return np.broadcast_to(np.linspace(-1, 1, width, dtype=np.float32), (count, width))


def marked(*shape):
    return np.full(shape, np.nan, np.float32)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_search_in_place_changes_nothing(alarm, threads, request):
    request.addfinalizer(partial(roundel.set_num_threads, roundel.get_num_threads()))
    roundel.set_num_threads(threads)
    x = rows(2**15).copy()
    alarm(ring)
    with pytest.raises(AlarmError):
        roundel.round(x, SEARCH, out=x)
    assert (x == rows(1)).all()


def test_a_matmul_stops_short(alarm):
    weights, out = roundel.quantize(rows(2048, 8192), "nf4"), marked(8192, 2048)
    alarm(ring)
    with pytest.raises(AlarmError):
        roundel.matmul(rows(8192, 8192), weights, out=out)
    assert np.isnan(out[-1]).all()


def test_torchs_threads_stop_too(alarm):
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(rows(2**15).copy())
    roundel.round(x[:1], SEARCH)
    alarm(ring)
    with pytest.raises(AlarmError):
        roundel.round(x, SEARCH, out=x)
    assert torch.equal(x[0], torch.from_numpy(rows(1)[0].copy()))


def test_a_handler_that_returns_may_call_the_library(alarm):
    model, images, seen = small_int8.classifier(), small_int8.images(2), []
    expected = roundel.round(rows(1), SEARCH)
    alarm(lambda *_: seen.append((model(images), roundel.round(rows(1), SEARCH))), 0.02)
    assert (roundel.round(rows(2**13), SEARCH) == expected).all()
    assert (seen[0][1] == expected).all()
