"""A `roundel quantize` that is cut short."""

import signal

import roundel
from roundel._plan import guard
from roundel.cli import main
from support.processes import in_child, signalled_in_a_long_call

LINE = "quantize model -s int4:group=32,rounding=stochastic"
QUANTIZE = roundel.quantize


def at_third_tensor(action):
    calls = []

    def quantize(*arguments, **options):
        calls.append(None)
        if len(calls) == 3:
            action()
        return QUANTIZE(*arguments, **options)

    return quantize


def cut_short(line=f"{LINE} -o out", number=signal.SIGKILL):
    def work():
        guard.quantize = at_third_tensor(signalled_in_a_long_call(number))
        return main(line.split())

    assert in_child(work) == (-number if number == signal.SIGKILL else 128 + number)
