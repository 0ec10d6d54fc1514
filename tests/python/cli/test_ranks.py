"""`roundel quantize` under torchrun. Starting ranks is slow, so one launch runs every command."""

import contextlib
import io
import json
import os
import signal
import socket
import sys
from pathlib import Path

import numpy as np
import pytest

import roundel
from roundel._plan import guard
from roundel.cli import main
from support.checkpoints import LAYERS, write_gguf, write_sharded
from support.children import TORCH, python
from support.processes import contents

from .interrupted import cut_short

RANKS = 3
# The ranks are forked, so they share the slow imports that the launcher makes first.
TORCHRUN = """
import gc, roundel.torch, torch.distributed.run, transformers.models.llama.modeling_llama
gc.freeze()
torch.distributed.run.main()
"""
STOCHASTIC = "-s int4:group=32,rounding=stochastic"
# By their outputs.
COMMANDS = {
    "native": f"quantize model {STOCHASTIC}",
    "seeded": f"quantize model {STOCHASTIC} --seed 7",
    "merged.safetensors": f"quantize model {STOCHASTIC}",
    "bnb": "quantize model -s nf4:rounding=stochastic --layout bitsandbytes",
    "fused": "quantize model -s nvfp4:rounding=stochastic --layout compressed-tensors",
    "few": f"quantize two {STOCHASTIC}",
    "one.safetensors": f"quantize model/model-00001-of-00004.safetensors {STOCHASTIC}",
    "blocks.gguf": "quantize model.gguf -s q4_0:rounding=stochastic",
    "floats": "dequantize native",
    "floats.safetensors": "dequantize bnb --dtype float16",
    "resumed": f"quantize model {STOCHASTIC}",
    "copies": f"quantize copyRANK {STOCHASTIC}",
}
FAILURES = {
    "bad scheme": "quantize model -s int99 -o never",
    "exists": f"quantize model {STOCHASTIC} -o native",
    "disagree": f"quantize model {STOCHASTIC} --seed RANK -o never",
    "revisions": f"quantize revisionRANK {STOCHASTIC} -o never",
    "nan": "quantize nan -s e2m1 -o spoilt",
}


def run_as_rank():
    rank, quantize = os.environ["RANK"], roundel.quantize
    # The launcher would end the others when one dies; this shows that they end by themselves.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    lines = {output: f"{line} -o {output}" for output, line in COMMANDS.items()} | FAILURES
    lines["killed"] = f"quantize model {STOCHASTIC} -o killed"
    calls, records = [], {}

    def counting(*arguments, **options):
        calls.append(name)
        if (name, rank) == ("killed", "1"):
            os.kill(os.getpid(), signal.SIGKILL)
        return quantize(*arguments, **options)

    guard.quantize = counting
    for name, line in lines.items():
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = main(line.replace("RANK", rank).split())
        records[name] = [status, out.getvalue(), err.getvalue(), calls.count(name)]
        Path(f"rank{rank}.json").write_text(json.dumps(records))


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with contextlib.chdir(folder):
        write_sharded("model")
        write_sharded("two", LAYERS[:2])
        for rank in range(RANKS):  # As if each machine had its own.
            write_sharded(f"copy{rank}")
            write_sharded(f"revision{rank}", seed=rank // 2)
        Path("copy1/training_args.bin").write_bytes(b"not read")
        spoilt = write_sharded("nan")[2]
        roundel.save(spoilt, {name: np.nan * x for name, x in roundel.load(spoilt).items()})
        write_gguf("model.gguf")
        cut_short(f"{COMMANDS['resumed']} -o resumed")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [f"--nproc-per-node={RANKS}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    options += ["--run-path", "--start-method=fork"]
    program = folder / "rank.py"
    program.write_text(f"from {__name__} import run_as_rank; run_as_rank()")
    loopback = "lo" if sys.platform == "linux" else "lo0"
    launcher = ["-c", TORCHRUN, *options, program]
    result = python(*launcher, after=TORCH, check=False, cwd=folder, GLOO_SOCKET_IFNAME=loopback)
    assert "SIGKILL" in result.stderr, result.stderr
    return folder, [json.loads((folder / f"rank{r}.json").read_text()) for r in range(RANKS)]


@pytest.fixture
def ranks(launch, monkeypatch):
    """For a command: the statuses, outputs, errors and tensors quantized, each by rank."""
    folder, records = launch
    monkeypatch.chdir(folder)
    return lambda name: list(zip(*(each[name] for each in records if name in each), strict=True))


def assert_as_one_process(line, output):
    assert main(f"{line} -o alone-{output}".replace("RANK", "0").split()) == 0
    assert contents(output) == contents(f"alone-{output}")


@pytest.mark.parametrize("output", COMMANDS)
def test_ranks_write_the_bytes_of_one_process_and_report_once(ranks, output):
    statuses, printed, errors, _ = ranks(output)
    assert (statuses, errors) == ((0, 0, 0), ("", "", ""))
    assert f"Wrote {output}" in printed[0]
    assert printed[1:] == ("", "")
    assert_as_one_process(COMMANDS[output], output)


@pytest.mark.parametrize(
    ("output", "tensors"),
    [
        ("native", (1, 1, 2)),
        ("merged.safetensors", (1, 1, 2)),
        ("few", (1, 1, 0)),
        ("one.safetensors", (1, 0, 0)),
        ("resumed", (1, 1, 0)),
    ],
)
def test_each_file_is_made_once(ranks, output, tensors):
    assert ranks(output)[3] == tensors


@pytest.mark.parametrize(
    ("name", "rank", "words"),
    [
        ("bad scheme", 0, "int99"),
        ("exists", 0, "native exists"),
        ("disagree", 0, "every rank must have the same"),
        ("revisions", 0, "every rank must have the same"),
        ("nan", 1, "q_proj.weight': the value at index"),
    ],
)
def test_a_failure_ends_every_rank_and_is_told_once(ranks, name, rank, words):
    statuses, printed, errors, _ = ranks(name)
    assert (statuses, printed) == ((1, 1, 1), ("", "", ""))
    assert [words in error for error in errors] == [each == rank for each in range(RANKS)]
    assert not {"never", "spoilt"} & set(os.listdir())


def test_a_rank_that_dies_ends_the_rest_and_one_process_resumes(ranks, capsys):
    statuses, _, errors, _ = ranks("killed")
    assert statuses == (1, 1)
    assert "another rank has stopped" in errors[0]
    assert not os.path.exists("killed")
    assert main(f"{COMMANDS['native']} -o killed".split()) == 0
    assert "had finished 3 of 4 files" in capsys.readouterr().out
    assert_as_one_process(COMMANDS["native"], "killed")
