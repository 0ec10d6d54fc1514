"""What runs each kind of block. The blocks of a page share their variables and a directory."""

import ast
import doctest
import inspect
import re
import subprocess
from pathlib import Path

import pytest
import torch

import roundel
import roundel.torch
from manual import inputs, shell
from support.c_programs import compile_c

# A C fragment is compiled inside the program here that is named after its section.
FRAMES = Path(__file__).parent / "frames"


def frame_of(section):
    return FRAMES / (section.replace(".md#", "_").replace("-", "_") + ".c")


class Reader:
    """Does as a page says, from the top."""

    def __init__(self, files, capsys):
        self.files, self.capsys = files, capsys
        self.variables = {"__name__": "manual"}

    def follow(self, block):
        if block.kind not in KINDS:
            kinds = ", ".join(KINDS)
            pytest.fail(f"nothing runs a block marked '{block.kind}'; fence it as one of: {kinds}")
        if block.kind not in ("text output", "text sample"):
            self.printed()
        KINDS[block.kind](self, block)

    def printed(self):
        return self.capsys.readouterr().out

    def python(self, block):
        tree = ast.increment_lineno(ast.parse(block.code), block.line)
        inputs.provide(re.findall(r'"([\w./-]+)"', block.code), self.files)
        exec(compile(tree, block.page, "exec"), self.variables)

    def session(self, block):
        where = block.section, str(block.page), block.line
        examples = doctest.DocTestParser().get_doctest(block.code, self.variables, *where)
        complaints = []
        results = doctest.DocTestRunner(verbose=False).run(
            examples, out=complaints.append, clear_globs=False
        )
        assert results.attempted, "it has no >>>"
        assert not results.failed, "".join(complaints)
        self.variables |= examples.globs

    def signatures(self, block):
        known = vars(roundel.torch) | vars(roundel) | {"roundel": roundel}
        for line in _statements(block.code):
            name, _, rest = line.partition("(")
            actual = eval(name, self.variables | known)
            shown = eval(f"lambda {rest.removesuffix(')')}: None")
            assert _parameters(shown) == _parameters(actual), name

    def operators(self, block):
        for line in _statements(block.code):
            name = line.removeprefix("roundel::").partition("(")[0]
            schema = str(getattr(torch.ops.roundel, name).default._schema)
            pattern = re.escape(line).replace("WEIGHTS", "Tensor codes.*shape")
            later = re.escape("Tensor? offsets=None, Tensor? outer_offsets=None")
            assert re.fullmatch(pattern.replace("LATER", later), schema), schema

    def script(self, block):
        for words in shell.commands(block.code):
            shell.run(words, self.files)

    def console(self, block):
        before, *exchanges = re.split(r"^\$ ", block.code.replace("\\\n", " "), flags=re.MULTILINE)
        assert not before, "it must begin with $"
        for exchange in exchanges:
            command, _, shown = exchange.partition("\n")
            for words in shell.commands(command):
                shell.run(words, self.files)
            printed = self.printed()
            if command == "roundel selftest":
                printed, shown = _backends_in_both(printed, shown)
            _compare(printed, shown, block)

    def c(self, block):
        Path("block.c").write_text(block.code)
        sources = ["block.c"]
        if "int main(" not in block.code:
            sources = [frame_of(block.section)]
            assert sources[0].exists(), f"a fragment needs a program around it, in {sources[0]}"
        if "model_open(" in block.code:
            sources.append("model.c")
        flags = ["-std=c11", "-pedantic", "-Wall", "-Werror"]
        flags += ["-fopenmp"] * ("#pragma omp" in block.code)
        program = compile_c(Path.cwd(), *sources, flags=flags)
        print(subprocess.run([program], stdout=subprocess.PIPE, text=True, check=True).stdout)

    def output(self, block):
        _compare(self.printed(), block.code, block)


KINDS = {
    "python": Reader.python,
    "pycon": Reader.session,
    "python signature": Reader.signatures,
    "sh": Reader.script,
    "console": Reader.console,
    "console sample": Reader.console,
    "c": Reader.c,
    "text output": Reader.output,
    "text sample": Reader.output,
    "text operators": Reader.operators,
    "c header": lambda *_: None,  # The site puts a public header here.
    "text": lambda *_: None,  # A formula or a grammar.
}


def _statements(code):
    return re.sub(r"\n +", " ", code).splitlines()


def _parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in parameters]


def _compare(printed, shown, block):
    if block.kind.endswith("sample"):
        printed, shown = _form(printed), _form(shown)
    assert printed.rstrip().splitlines() == shown.rstrip().splitlines(), printed


def _form(text):
    """Without what depends on the model or the machine: figures, tensors' names and widths."""
    text = re.sub(r"\S+\.(weight|bias)\b", "TENSOR", text)
    text = re.sub(r"(?<![\w=])\d[\d,]*(\.\d+)?(%| [kM]?B| threads?)?", "N", text)
    return re.sub(r"([ ─])\1+", r"\1", text)


def _backends_in_both(*tables):
    """Of each table, the heading and the rows of the backends with one outcome in both."""
    rows = [{tuple(line.split()[:2]): line for line in table.splitlines()} for table in tables]
    common = [key for key in rows[0] if key in rows[1] and key[1:] != ("absent",)]
    assert {("backend", "outcome"), ("scalar", "reference")} <= set(common)
    return ["\n".join(table[key] for key in common) for table in rows]
