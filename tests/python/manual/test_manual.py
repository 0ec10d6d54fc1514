"""Every code block of the README and docs/, and every example in --help."""

import contextlib
import doctest
import importlib
import os
import re
import shlex
import sysconfig
from pathlib import Path

import pytest
import torch
from torch import distributed

import roundel
from manual import inputs, shell
from manual.blocks import FRAMES, Reader, frame_of
from manual.pages import PATHS, ROOT, blocks
from roundel.cli import _parser, main
from roundel.io import hub

(COMMANDS,) = [list(action.choices) for action in _parser()._actions if action.choices]
PUBLIC_MODULES = [
    "roundel",
    "roundel.compat",
    "roundel.torch",
    "roundel.torch.distributed",
    "roundel.torch.optim",
    "roundel.transformers",
]
# torch's ONNX exporter raises these about its own code.
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:TypedStorage"
)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    inputs.write_files(folder)
    return folder


@pytest.fixture
def follow(files, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(hub, "_fetch", lambda name, *_: pytest.fail(f"{name} has no stand-in"))
    monkeypatch.setattr("roundel.torch._calibration.text.CALIBRATION_TOKENS", 256)

    def alone(backend, join=distributed.init_process_group):
        """In place of torchrun. The scenarios of the distributed tests run on four ranks."""
        join(backend, store=distributed.HashStore(), rank=0, world_size=1)
        cleanup.callback(distributed.destroy_process_group)

    monkeypatch.setattr(distributed, "init_process_group", alone)

    def page(path):
        reader = Reader(files, capsys)
        for block in blocks(path):
            try:
                reader.follow(block)
            except BaseException as error:
                error.add_note(f"In the block at {path.name}:{block.line}")
                raise

    with contextlib.ExitStack() as cleanup, torch.random.fork_rng(devices=[]):
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        torch.manual_seed(0)
        yield page


@pytest.mark.parametrize("path", PATHS, ids=lambda path: str(path.relative_to(ROOT)))
def test_blocks(follow, path):
    follow(path)


def test_the_api_pages_have_every_public_name_and_header():
    text = "".join(path.read_text("utf-8") for path in ROOT.glob("docs/reference/*-api.md"))
    public = {
        f"{module}.{name}"
        for module in PUBLIC_MODULES
        for name in importlib.import_module(module).__all__
    }
    assert set(re.findall(r"^::: (.*)", text, re.M)) == public - set(PUBLIC_MODULES)
    headers = re.findall(r'^--8<-- "(.*)"', text, re.M)
    assert {ROOT / name for name in headers} == set(ROOT.glob("include/roundel/*.h"))


def test_the_readme_lists_every_page():
    listing = (ROOT / "README.md").read_text("utf-8").partition("## Documentation")[2]
    listed = {ROOT / name for name in re.findall(r"\]\((.*?)\)", listing)}
    assert set(PATHS) - listed == {ROOT / "README.md"}


def test_every_frame_is_for_a_block():
    sections = {block.section for path in PATHS for block in blocks(path)}
    assert set(FRAMES.glob("*.c")) <= set(map(frame_of, sections))


@pytest.mark.usefixtures("follow")
@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=" ".join)
def test_the_examples_in_help_run(command, files, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command, "--help"])
    examples = capsys.readouterr().out.partition("\nexamples:\n")[2].partition("\n\n")[0]
    assert examples.startswith(f"  {shlex.join(['roundel', *command])}")
    for words in shell.commands(examples):
        shell.run(words, files)


def test_the_packages_docstring():
    results = doctest.testmod(roundel, verbose=False)
    assert results.attempted
    assert not results.failed


WRONG = {
    "no kind": "```\nx = 1\n```",
    "indented": "Text.\n\n    x = 1",
    "in a list": "- Text.\n\n  ```python\n  assert False\n  ```",
    "session": "```pycon\n>>> 1 + 1\n3\n```",
    "signature": "```python signature\nroundel.load(path, mode=None)\n```",
    "operator": "```text operators\nroundel::round(Tensor x) -> Tensor\n```",
    "program": "```sh\nunheard-of --help\n```",
    "option": "```sh\nroundel formats && roundel formats --all\n```",
    "target": "```sh\nmake unheard-of\n```",
    "extra": "```sh\npip install '.[unheard-of]'\n```",
    "console": "```console\n$ roundel formats e4m3\nscheme e5m2\n```",
    "output": "```python\nprint('took 1 s')\n```\n```text output\ntook 2 s\n```",
    "sample": "```python\nprint('took 1 s')\n```\n```text sample\nlasted 2 s\n```",
    "fragment": "```c\nint x = 0;\n```",
}


@pytest.mark.parametrize("text", WRONG.values(), ids=WRONG)
def test_a_wrong_block_fails(follow, text):
    Path("page.md").write_text(text + "\n")
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        follow(Path("page.md"))
