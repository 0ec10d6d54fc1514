"""Hub names, through the real client and a hub on the loopback address."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from safetensors.numpy import save

from support.children import NUMPY, python

NAME = "someone/tiny"
SCRIPT = f"""
from roundel.io import hub
try:
    print(*sorted(path.name for path in hub.locate({NAME!r}).iterdir()))
except hub.HubError as error:
    print(type(error).__name__, error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        files, commit = self.server.files, self.server.commit
        digests = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        name = self.path.rpartition("/")[2]
        if "/resolve/" in self.path:
            body = files[name]
        elif "/tree/" in self.path:
            tree = [
                {"type": "file", "path": path, "size": len(data), "oid": digests[path]}
                for path, data in files.items()
            ]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": path} for path in files]
            body = json.dumps({"id": NAME, "sha": commit, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", digests.get(name, commit))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        weights = save({"weight": np.ones(2, np.float32)})
        server.files = {"model.safetensors": weights, "pytorch_model.bin": b"a copy"}
        server.commit = "a" * 40
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def locate(hub, tmp_path):
    settings = {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_DISABLE_PROGRESS_BARS": "0",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "no_proxy": "127.0.0.1",
    }
    return lambda offline=False, script=SCRIPT: python(
        "-c", script, after=NUMPY, cwd=tmp_path, HF_HUB_OFFLINE=str(int(offline)), **settings
    )


def test_a_model_is_fetched_once_and_again_when_it_changes(hub, locate):
    assert locate().stdout == "model.safetensors\n"
    again = locate()
    assert (again.stdout, again.stderr) == ("model.safetensors\n", "")
    hub.files["config.json"], hub.commit = b"{}", "b" * 40
    assert locate().stdout == "config.json model.safetensors\n"
    offline = locate(offline=True)
    assert offline.stdout == "config.json model.safetensors\n"
    assert "HF_HUB_OFFLINE is set); using its cached files" in offline.stderr


def test_a_cached_tokenizer_is_no_cached_model(locate, tmp_path):
    folder = tmp_path / "cache" / "models--someone--tiny"
    for path, text in ("refs/main", "a" * 40), (f"snapshots/{'a' * 40}/tokenizer.json", "{}"):
        (folder / path).parent.mkdir(parents=True)
        (folder / path).write_text(text)
    assert locate(offline=True).stdout.startswith("HubUnreachableError")
    assert locate().stdout == "model.safetensors tokenizer.json\n"


def test_a_family_that_gguf_does_not_take_is_refused_before_its_weights_come(hub, locate, tmp_path):
    hub.files["config.json"] = b'{"model_type": "gemma"}'
    line = ["quantize", NAME, "-s", "q4_0", "-o", "m.gguf"]
    result = locate(script=f"from roundel.cli import main; main({line})")
    assert "not 'gemma'; make a GGUF file with llama.cpp's convert_hf_to_gguf.py" in result.stderr
    assert [path.name for path in tmp_path.glob("cache/*/snapshots/*/*")] == ["config.json"]
