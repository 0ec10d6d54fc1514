"""Ending a command at once on Ctrl-C, wherever it is.

Python runs a handler only between instructions of the main thread, which may be deep in one long
call of C; and any library may swallow what the handler raises. So another thread ends the process.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from roundel.io.output import atomic

SIGNALLED = 128  # A shell reports death by signal N as 128 + N.

_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_STANDARD_ERROR = 2
_DONE = 0


@contextmanager
def ending_on_signals() -> Iterator[None]:
    """Within the block, a signal removes unfinished output and ends the process."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # A signal stays ignored if nohup, or a shell that starts a background job, set it so.
    numbers = [each for each in _ENDING if signal.getsignal(each) not in (signal.SIG_IGN, None)]
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def watch() -> None:
        while (number := os.read(reader, 1)[0]) != _DONE:
            if number in numbers:
                _end(number)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    wakeup = signal.set_wakeup_fd(writer)
    handlers = {number: signal.signal(number, lambda *_: None) for number in numbers}
    try:
        yield
    finally:
        os.write(writer, bytes([_DONE]))
        watcher.join()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(wakeup)
        os.close(reader)
        os.close(writer)


def _end(number: int) -> None:
    try:
        atomic.abandon()
        if number == signal.SIGINT:
            with suppress(OSError):
                os.write(_STANDARD_ERROR, b"roundel: interrupted\n")
    finally:
        os._exit(SIGNALLED + number)
