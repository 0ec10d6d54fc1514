"""Turning whatever ends a command into one line and an exit status."""

import io
import os
import signal
import sys
from collections.abc import Callable

from roundel._text import printable
from roundel.cli.signals import SIGNALLED, ending_on_signals


class UsageError(ValueError):
    """The command line itself is wrong."""


class AlreadyReportedError(Exception):
    """The command failed, and another process says why."""


def run_guarded(command: Callable[[], None]) -> int:
    """Run `command` and return the exit status. Only a fault in Roundel leaves a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with ending_on_signals():
            command()
            sys.stdout.flush()
    except KeyboardInterrupt:
        print("roundel: interrupted", file=sys.stderr)
        return SIGNALLED + signal.SIGINT
    except BrokenPipeError:
        # Otherwise Python reports the same failure when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return SIGNALLED + signal.SIGPIPE
    except AlreadyReportedError:
        return 1
    except (ValueError, OSError, MemoryError) as error:
        message = "; ".join([_message(error), *getattr(error, "__notes__", [])])
        print(f"roundel: error: {printable(message)}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    return 0


def _message(error: Exception) -> str:
    if isinstance(error, FileExistsError):
        return f"{error.filename} exists; pass --force to replace it"
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return f"out of memory. {error}".strip()
    return str(error)
