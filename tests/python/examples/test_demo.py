"""The demo, and hub names in commands, through the real hub client against a local server."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import roundel
from roundel.cli.commands.compare import DEFAULT_SCHEMES
from support import children

DEMO = str(Path(__file__).parents[3] / "examples" / "demo.py")
COMMIT = "1" * 40
WEIGHTS = safetensors.numpy.save({"w": np.linspace(-1, 1, 256, dtype=np.float32).reshape(4, 64)})
REPOSITORIES = {
    "sentence-transformers/all-MiniLM-L6-v2": {
        "model.safetensors": WEIGHTS,
        "config.json": b"{}",
        "pytorch_model.bin": b"the same weights again",
    },
    "someone/old": {
        "pytorch_model.bin": b"version https://git-lfs.github.com/spec/v1",
        "training_args.bin": b"not the weights",
    },
    "someone/sharded": {
        "model.safetensors.index.json": b'{"weight_map": {"w": "part.safetensors"}}',
        "part.safetensors": WEIGHTS,
        "consolidated.safetensors": WEIGHTS,
        "1_Pooling/config.json": b"{}",
        "onnx/model.onnx": b"the same weights again",
    },
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        self.wfile.write(self.answer())

    def answer(self):
        path = self.path.partition("?")[0]
        path, is_tree, _ = path.partition("/tree/")
        path = path.partition("/revision/")[0]
        repository, _, file = path.removeprefix("/api/models").lstrip("/").partition("/resolve/")
        files = REPOSITORIES.get(repository)
        status, body = self.server.failure or 404, b"{}"
        if files and not self.server.failure:
            status = 200
            if file:
                name = file.partition("/")[2]
                self.server.fetched.add(name)
                body = files[name]
            elif is_tree:
                tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": n} for n in files]
                body = json.dumps(tree).encode()
            else:
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": repository, "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body

    def log_message(self, *_):
        """Keep the test's output clean."""


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.fetched, server.failure = set(), None
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    for name in list(os.environ):
        if name.upper().startswith(("HF_", "HUGGING")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.delenv("COLUMNS", raising=False)
    monkeypatch.chdir(tmp_path)
    yield server
    server.shutdown()
    server.server_close()
    thread.join()


def python(*arguments):
    return children.python(*arguments, after=children.NUMPY, check=False)


def assert_table(result, *, generated):
    assert result.returncode == 0, result.stderr
    assert ("Running on generated weights" in result.stdout) == generated
    rows = {line.split()[0]: line.split()[1:] for line in result.stdout.splitlines() if line}
    assert rows.keys() >= {str(roundel.Scheme(text)) for text in DEFAULT_SCHEMES}
    assert (rows["mxfp4"][0], rows["q8_0"][0]) == ("4.25", "8.50")
    assert 10 < float(rows["mxfp4"][1]) < float(rows["q8_0"][1])


def test_the_demo_fetches_only_weights_and_config_and_then_works_offline(hub, monkeypatch):
    assert_table(python(DEMO), generated=False)
    assert hub.fetched == {"config.json", "model.safetensors"}
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    result = python(DEMO, "")
    assert_table(result, generated=False)
    assert "using its cached files" in result.stderr


def test_the_demo_takes_a_local_path(hub):
    Path("w.safetensors").write_bytes(WEIGHTS)
    assert_table(python(DEMO, "w.safetensors"), generated=False)
    assert not hub.fetched


@pytest.mark.parametrize(("arguments", "failure"), [([], 403), (["someone/sharded"], 503)])
def test_the_demo_falls_back_when_the_hub_is_out_of_reach(hub, arguments, failure):
    hub.failure = failure
    result = python(DEMO, *arguments)
    assert_table(result, generated=True)
    assert f"HTTP {failure}" in result.stdout


def test_the_demo_falls_back_offline_but_not_for_a_mistyped_path(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    result = python(DEMO)
    assert_table(result, generated=True)
    assert "the hub cannot be reached" in result.stdout
    Path("models").mkdir()
    for name in ("models/typo", "typo", "gone/typo.safetensors"):
        result = python(DEMO, name)
        assert (result.returncode, result.stdout) == (1, "")
        assert result.stderr.lower().startswith(f"roundel: error: {name}: no such file")


def test_an_unknown_model_is_an_error():
    result = python(DEMO, "someone/else")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == (
        "roundel: error: someone/else: no such file or directory, and the hub has no such model "
        "that you may read (HTTP 404)\n"
    )


def test_quantizing_a_hub_model_fetches_what_the_directory_needs(hub):
    result = python("-m", "roundel", "quantize", "someone/sharded", "-s", "int8", "-o", "out")
    assert result.returncode == 0, result.stderr
    written = {str(path.relative_to("out")) for path in Path("out").rglob("*.*")}
    needed = {"model.safetensors.index.json", "part.safetensors", "1_Pooling/config.json"}
    assert hub.fetched == written == needed
    assert result.stdout.endswith("Left out: consolidated.safetensors, onnx/model.onnx\n")
    assert roundel.load("out")["w"].shape == (4, 64)


def test_without_safetensors_the_checkpoint_is_fetched_and_checked(hub):
    result = python("-m", "roundel", "inspect", "someone/old")
    assert "pytorch_model.bin: is a Git LFS pointer" in result.stderr
    assert hub.fetched == {"pytorch_model.bin"}
