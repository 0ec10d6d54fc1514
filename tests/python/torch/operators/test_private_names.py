"""torch's private names are in one module, and a missing one breaks only what needs it."""

import ast
import re
from pathlib import Path

import pytest
import torch

import roundel.torch
from roundel._bridge import private
from support.children import NUMPY, python

PACKAGE = Path(roundel.__file__).parent
DECLARED = list(private.__annotations__)
# Handed to the extension if this torch has it, and else done without.
ALLOCATOR = [] if hasattr(torch.Tensor, "has_names") else ["empty_strided_cpu"]


def is_private(path):
    names = path.split(".")
    return names[:2] != ["torch", "ops"] and any(re.match(r"_(?!_.*__$)", name) for name in names)


def offences(source):
    """The private paths into torch that a module spells, and the names that it looks up early."""
    nodes, paths, found = list(ast.walk(ast.parse(source))), {}, []
    for node in nodes:
        if isinstance(node, ast.Import):
            for alias in node.names:
                root = alias.name.partition(".")[0]
                paths[alias.asname or root] = alias.name if alias.asname else root
                found.append(alias.name)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                paths[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                found.append(f"{node.module}.{alias.name}")
    for node in nodes:
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            found.append(f"{paths.get(root)}.{rest}")
    early = {f"{private.__name__}.{name}" for name in DECLARED} & set(paths.values())
    return early | {path for path in found if path.startswith("torch.") and is_private(path)}


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch._C import Graph",
        "from torch.utils import _pytree as pytree",
        "import torch.distributed as dist\ndist.distributed_c10d._world",
        "from torch import Tensor\ndef f(): Tensor._make_subclass()",
        "from roundel._bridge.private import is_tracing",
    ],
)
def test_the_search_finds(source):
    assert offences(source)


def test_no_other_module_spells_one():
    modules = set(PACKAGE.rglob("*.py")) - {Path(private.__file__)}
    found = {str(path): offences(path.read_text()) for path in modules}
    assert {path: names for path, names in found.items() if names} == {}


def test_no_other_module_reads_a_private_member_of_torchs_classes():
    nn = torch.nn
    weight = nn.Parameter(torch.ones(1))
    layers = nn.Conv2d(1, 1, 1), nn.LSTM(1, 1), nn.Embedding(1, 1), nn.BatchNorm1d(1)
    samples = weight, *layers, torch.optim.SGD([weight]), torch.amp.GradScaler("cpu")
    members = {name for sample in samples for name in dir(sample) if is_private(name)}
    read, own = set(), {"_parameters", "_buffers", "_modules", "_get_name"}
    for path in set(PACKAGE.rglob("*.py")) - {Path(private.__file__)}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute):
                (read if isinstance(node.ctx, ast.Load) else own).add(node.attr)
            elif isinstance(node, ast.FunctionDef):
                own.add(node.name)
    assert (read - own) & members == set()


def test_this_torch_has_them_all():
    assert all(getattr(private, name) is not None for name in DECLARED)


def test_a_missing_one_breaks_only_the_calls_that_need_it(monkeypatch):
    x = torch.tensor([0.3])
    with monkeypatch.context() as patch:
        patch.delitem(vars(private), "increment_version", raising=False)
        patch.delattr(torch._C, "_increment_version")
        assert roundel.round(x, "e4m3").item() == 0.3125
        message = rf"_C\._increment_version.* torch {re.escape(torch.__version__)}.*upgrade Roundel"
        with pytest.raises(RuntimeError, match=message):
            roundel.round(x, "e4m3", out=torch.empty(1))
    assert roundel.round(x, "e4m3", out=torch.empty(1)).item() == 0.3125


def test_a_first_use_compiles_whole():
    for name in DECLARED:
        vars(private).pop(name, None)
    model = roundel.torch.lower(torch.nn.Linear(4, 4), weights="e4m3")
    x = torch.randn(2, 4)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))


def test_an_import_looks_up_only_the_extension_itself():
    script = (
        "import roundel.torch.distributed, roundel.compat.bitsandbytes, roundel.compat.qtorch\n"
        "from roundel._bridge import private\n"
        "print(*(name for name in private.__annotations__ if name in vars(private)))"
    )
    assert python("-c", script, after=NUMPY).stdout.split() == ["extension", *ALLOCATOR]
