"""Work in a forked child, which a test may limit or kill, and what such work leaves on disk."""

import hashlib
import os
import signal
import sys
import threading
import traceback
import warnings
from pathlib import Path

_PATIENCE = 60


def in_child(work):
    """The exit status of a child that calls `work`, or minus the signal that killed it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About threads, from Python 3.12.
        pid = os.fork()
    if pid:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    status = 99
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_PATIENCE)
        for number in (signal.SIGINT, signal.SIGHUP):  # A background job inherits them ignored.
            signal.signal(number, signal.SIG_DFL)
        status = work() or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(status)


def signalled_in_a_long_call(number):
    """A function that gets a signal during a call of C that runs for many minutes."""

    def stall(*_, **__):
        threading.Timer(0.02, os.kill, (os.getpid(), number)).start()
        hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)

    return stall


def contents(path="."):
    """The bytes of a file, or of all that is in a directory, with None for a folder."""
    path = Path(path)
    if path.is_file():
        return path.read_bytes()
    inside = sorted(path.rglob("*"))
    return {str(p.relative_to(path)): None if p.is_dir() else p.read_bytes() for p in inside}
