"""The public headers as clang reads them, for one target whatever the machine."""

import json
import os
import shutil
import subprocess
from functools import partial

from .records import HERE, ROOT, Record

CLANG = shutil.which(os.environ.get("CLANG", "clang"))
_FLAGS = ("-x", "c", "-std=c11", "-ffreestanding", "--target=x86_64-linux-gnu")
_FREE_TO_CHANGE = ("RDL_VERSION", "RDL_API")


def _clang(include, source, *flags):
    command = [CLANG, *_FLAGS, "-I", include, *flags, "-"]
    return subprocess.run(
        command, input=source, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def _declarations(include, source):
    return json.loads(_clang(include, source, "-fsyntax-only", "-Xclang", "-ast-dump=json"))[
        "inner"
    ]


def _children(node, kind):
    return [child for child in node.get("inner", []) if child.get("kind") == kind]


def _type(node):
    """Releases of clang differ in these spellings."""
    return node["type"]["qualType"].replace("_Bool", "bool").replace(" [", "[")


def _evaluate(include, source, expressions):
    probes = "".join(f"enum {{ probe{i} = {text} }};\n" for i, text in enumerate(expressions))
    nodes = _declarations(include, f"{source}#include <stddef.h>\n{probes}")
    for node in nodes[len(nodes) - len(expressions) :]:
        while "value" not in node:
            node = node["inner"][0]
        yield node["value"]


def _outline(node):
    """The name of each line, its text, and the constant expressions that fill the text in."""
    name, kind = node.get("name", ""), node["kind"]
    if kind == "EnumDecl":
        for constant in (child["name"] for child in _children(node, "EnumConstantDecl")):
            if constant.startswith("RDL_"):
                yield f"enum {name or 'unnamed'}.{constant}", "{}", [constant]
    elif not name.startswith("rdl_"):
        return
    elif kind in ("FunctionDecl", "VarDecl"):
        linkage = "exported" if _children(node, "VisibilityAttr") else "not exported"
        yield f"symbol {name}", f"{_type(node)}, {linkage}", []
    elif kind == "TypedefDecl":
        yield f"typedef {name}", _type(node), []
    elif kind == "RecordDecl" and node.get("completeDefinition"):
        tag, fields = f"{node['tagUsed']} {name}", _children(node, "FieldDecl")
        growth = "may grow" if fields[0]["name"] == "struct_size" else "fixed"
        yield tag, "{} bytes, aligned to {}, " + growth, [f"sizeof({tag})", f"_Alignof({tag})"]
        for field in fields:
            place = [f"offsetof({tag}, {field['name']})", f"sizeof((({tag} *)0)->{field['name']})"]
            yield f"{tag}.{field['name']}", "at {} for {} bytes, " + _type(field), place


def describe(include):
    headers = sorted(path.relative_to(include).as_posix() for path in include.rglob("*.h"))
    source = "".join(f"#include <{header}>\n" for header in headers)
    lines = {f"header {header}": "present" for header in headers}
    for definition in sorted(_clang(include, source, "-E", "-dM").splitlines()):
        name, _, body = definition.removeprefix("#define ").partition(" ")
        if name.startswith("RDL_"):
            lines[f"macro {name}"] = "defined" if name in _FREE_TO_CHANGE or not body else body
    outline = [line for node in _declarations(include, source) for line in _outline(node)]
    values = _evaluate(include, source, [text for *_, needed in outline for text in needed])
    for name, text, needed in outline:
        lines[name] = text.format(*[next(values) for _ in needed])
    return lines


def widens(name, old, new):
    (old_size, old_rest), (new_size, new_rest) = old.partition(" ")[::2], new.partition(" ")[::2]
    return old.endswith("may grow") and old_rest == new_rest and int(new_size) > int(old_size)


def intrudes(name, old, new):
    """A field in old padding moves nothing, but old callers leave anything there."""
    struct = name.partition(".")[0]
    if struct not in old:
        return False
    old_size, offset = int(old[struct].split()[0]), int(new[name].split()[1])
    return not (old[struct].endswith("may grow") and offset >= old_size)


RECORD = Record(HERE / "surface" / "c.txt", partial(describe, ROOT / "include"), widens, intrudes)
