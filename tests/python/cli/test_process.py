"""What only a real process shows: signals, pipes, terminals, limits and memory."""

import os
import pty
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import roundel
from roundel.cli import main
from support import children

ROUNDEL = [sys.executable, "-m", "roundel"]
QUANTIZE = ["quantize", "m.safetensors", "-s", "int8", "-o", "out.safetensors", "--force"]

# Raises a signal in the command once it has begun to write.
INTERRUPTED = """
import signal, sys, roundel.cli, roundel._plan.guard as guard
signal.signal(signal.SIGINT, signal.default_int_handler)
guard.quantize = lambda *_, **__: signal.raise_signal(int(sys.argv[1]))
sys.exit(roundel.cli.main(sys.argv[2:]))
"""


@pytest.fixture(autouse=True)
def _model(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", children.environment()["PYTHONPATH"])
    monkeypatch.chdir(tmp_path)
    roundel.save("m.safetensors", {"poids é": np.ones((256, 256), np.float32)})
    Path("out.safetensors").touch()


def assert_untouched():
    assert Path("out.safetensors").read_bytes() == b""
    assert sorted(os.listdir()) == ["m.safetensors", "out.safetensors"]


@pytest.mark.parametrize(
    ("number", "message"), [(signal.SIGINT, "roundel: interrupted\n"), (signal.SIGTERM, "")]
)
def test_a_signal_cleans_up(number, message):
    result = children.python(
        "-c", INTERRUPTED, number.value, *QUANTIZE, after=children.NUMPY, check=False
    )
    assert (result.returncode, result.stderr) == (128 + number, message)
    assert_untouched()


def test_a_failed_write_cleans_up():
    limit = ["sh", "-c", 'ulimit -f 8 && exec "$@"', "sh"]
    result = subprocess.run([*limit, *ROUNDEL, *QUANTIZE], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr == "roundel: error: out.safetensors: File too large\n"
    assert_untouched()


@pytest.mark.parametrize("arguments", [["formats"], ["inspect", "m.safetensors", "--json"]])
def test_a_closed_pipe_is_quiet(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*ROUNDEL, *arguments], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, b"")


def test_an_ascii_terminal_gets_escapes(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert b"poids \\xe9" in subprocess.check_output([*ROUNDEL, "inspect", "m.safetensors"])


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    output = subprocess.check_output([*ROUNDEL, *QUANTIZE], stderr=terminal)
    os.write(terminal, b"end")  # So that the read returns even if nothing was drawn.
    drawn = os.read(screen, 65536)
    os.close(screen)
    os.close(terminal)
    assert b"Quantizing" in drawn
    assert output.startswith(b"Quantized 1 of 1 tensor")


def test_the_slow_imports_wait_until_they_are_needed():
    script = "import sys, roundel.cli; print(*sys.modules)"
    modules = children.python("-c", script, after=children.NUMPY).stdout.split()
    assert not {"torch", "matplotlib", "huggingface_hub"} & set(modules)


@pytest.mark.parametrize("scheme", ["int4:group=32", "fp32"])
def test_memory_stays_within_three_tensors(scheme):
    tensor = np.ones((1024, 1024), ml_dtypes.bfloat16)
    roundel.save("m.safetensors", {f"{number}.weight": tensor for number in range(8)})
    for line in [
        f"quantize m.safetensors -s {scheme} --include * -o q.safetensors",
        "dequantize q.safetensors -o d.safetensors",
        f"compare m.safetensors -s {scheme}",
    ]:
        tracemalloc.start()
        try:
            assert main(line.split()) == 0
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert tensor.nbytes < peak < 3 * tensor.nbytes + 500_000
