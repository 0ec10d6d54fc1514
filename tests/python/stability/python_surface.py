"""The public Python names, without type hints or what they inherit from other libraries."""

import ast
import functools
import importlib
import inspect
import re
import textwrap
import typing
from inspect import Parameter
from pathlib import Path

import torch

import roundel
import roundel.torch
from roundel.torch._int8.report import Int8Report, TensorRow
from roundel.torch._simulate.report import Row

from .records import HERE, Record

# Public, although they have underscores.
_PROTOCOLS = {"__call__", "__contains__", "__enter__", "__exit__", "__getitem__", "__iter__"}
_PROTOCOLS |= {"__len__", "__eq__"}
_INTERNAL = ("roundel.cli", "roundel.io")
# Users get these from a call, and never import them.
_RESULTS = {
    "roundel.torch.PreparedModel.report()": Int8Report,
    "roundel.torch.PreparedModel.report().tensors[]": TensorRow,
    "roundel.torch.Report.rows()[]": Row,
}
# Only a function of the package makes these.
_MADE = ("roundel.torch.ConvertedModel", "roundel.torch.PreparedModel")


class _Source(str):
    __repr__ = str.__str__


def _is_ours(thing, package):
    return str(getattr(thing, "__module__", "")).partition(".")[0] == package


def _literal(value):
    """As source that is the same in every process."""
    if isinstance(value, set | frozenset):
        return f"set({sorted(value)!r})"
    if isinstance(value, torch.dtype):
        return str(value)
    try:
        ast.literal_eval(repr(value))
    except (SyntaxError, ValueError):
        if isinstance(value, float | roundel.Scheme | torch.device):
            return f"{type(value).__name__}({str(value)!r})"
        return getattr(value, "__name__", f"{type(value).__name__}(...)").strip("<>")
    return repr(value)


def _unpacked(parameter, owner):
    """The keywords behind `**options: Unpack[...]`, with the defaults that a base gives them."""
    if typing.get_origin(parameter.annotation) is not typing.Unpack:
        return [parameter]
    defaults = {}
    for base in reversed(owner.__mro__ if owner else ()):
        defaults |= getattr(vars(base).get("__init__"), "__kwdefaults__", None) or {}
    (options,) = typing.get_args(parameter.annotation)
    return [
        Parameter(name, Parameter.KEYWORD_ONLY, default=defaults.get(name, ...))
        for name in options.__annotations__
    ]


def _signature(function, owner=None, bound=False):
    given = list(inspect.signature(function).parameters.values())
    if bound and given[0].kind is not Parameter.VAR_POSITIONAL:
        del given[0]
    parameters = {}
    for p in (each for parameter in given for each in _unpacked(parameter, owner)):
        default = p.empty if p.default is p.empty else _Source(_literal(p.default))
        parameters.setdefault(p.name, Parameter(p.name, p.kind, default=default))
    return str(inspect.Signature(list(parameters.values())))


@functools.cache
def _attributes(cls):
    """Those that the class declares, or that its __init__ sets."""
    names = set(inspect.get_annotations(cls))
    init = inspect.unwrap(vars(cls).get("__init__"))
    if inspect.isfunction(init) and not init.__code__.co_filename.startswith("<"):
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(init)))):
            stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if stored and ast.unparse(node.value) == "self":
                names.add(node.attr)
    return names


def _member(cls, value, package):
    if isinstance(value, property):
        return "attribute" if value.fset else "read-only attribute"
    function = inspect.unwrap(getattr(value, "__func__", value))
    if not inspect.isfunction(function):
        return "attribute"
    if not _is_ours(function, package):  # torch copies its own methods into subclasses.
        return None
    kind = type(value).__name__ if isinstance(value, classmethod | staticmethod) else "method"
    return kind + _signature(function, cls, bound=kind != "staticmethod")


def _class(name, cls, package):
    own = [base for base in cls.__mro__ if _is_ours(base, package)]
    makers = [vars(base).get(key) for base in own for key in ("__init__", "__new__")]
    maker = next((m for m in makers if _is_ours(getattr(m, "__func__", m), package)), None)
    yield name, "class" + (_signature(maker, cls, bound=True) if maker else "(*args, **kwargs)")
    others = {b for base in own for b in base.__bases__ if not _is_ours(b, package)}
    for base in sorted(base.__name__ for base in others - {object, typing.Generic}):
        yield f"{name} is a {base}", "yes"
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        yield f"{name} unpacks as", ", ".join(cls._fields)
    members = dict.fromkeys(key for base in own for key in _attributes(base))
    for base in reversed(own):
        members |= vars(base)
    for key in sorted(members):
        public = not key.startswith("_") or key in _PROTOCOLS
        if public and (text := _member(cls, members[key], package)):
            yield f"{name}.{key}", text


def _exported(module):
    if hasattr(module, "__all__"):
        return module.__all__
    things = vars(module).items()
    here = [name for name, thing in things if getattr(thing, "__module__", "") == module.__name__]
    return [name for name in here if not name.startswith("_")]


def describe_modules(modules, package):
    lines = {}
    for module in modules:
        lines[module.__name__] = "module"
        for key in sorted(_exported(module)):
            name, thing = f"{module.__name__}.{key}", getattr(module, key)
            if inspect.ismodule(thing):
                lines[name] = "module"
            elif inspect.isclass(thing):
                lines.update(_class(name, thing, package))
            else:
                lines[name] = "function" + _signature(thing) if callable(thing) else "value"
    return lines


def _modules(compat):
    folder = Path(roundel.__file__).parent
    paths = (path.relative_to(folder.parent).with_suffix("") for path in folder.rglob("*.py"))
    for name in sorted(".".join(path.parts).removesuffix(".__init__") for path in paths):
        public = "._" not in name and not name.startswith(_INTERNAL)
        if public and name.startswith("roundel.compat.") == compat:
            yield importlib.import_module(name)


def describe():
    lines = describe_modules(_modules(compat=False), "roundel")
    lines |= dict.fromkeys(_MADE, "class()")
    lines["roundel.__version__"] = type(roundel.__version__).__name__
    for name, cls in _RESULTS.items():
        lines.update(list(_class(name, cls, "roundel"))[1:])
    schemas = [s for s in torch._C._jit_get_all_schemas() if re.match("roundel::[^_]", s.name)]
    for name, arguments in sorted(str(schema).split("(", 1) for schema in schemas):
        lines["torch.ops." + name.replace("::", ".")] = f"operator ({arguments}"
    return lines


def _parse(parameters):
    """Each parameter that has a place, each that is only a keyword, and `*` and `**`."""
    a = ast.parse(f"def f({parameters}: pass").body[0].args
    placed = [*a.posonlyargs, *a.args]
    defaults = [None] * (len(placed) - len(a.defaults)) + a.defaults
    names = [None] * len(a.posonlyargs) + [p.arg for p in a.args]
    places = [(name, d and ast.unparse(d)) for name, d in zip(names, defaults, strict=True)]
    pairs = zip(a.kwonlyargs, a.kw_defaults, strict=True)
    return places, {p.arg: d and ast.unparse(d) for p, d in pairs}, bool(a.vararg), bool(a.kwarg)


def widens(name, old, new):
    """Whether every call that the old form took means the same under the new."""
    if (old, new) == ("read-only attribute", "attribute"):
        return True
    (kind, _, old), (new_kind, _, new) = old.partition("("), new.partition("(")
    if kind != new_kind:
        return False
    if kind == "operator ":
        arguments, _, results = old.rpartition(") -> ")
        optional = r"(, [^,=]+=[^,]+)+"
        return bool(
            re.fullmatch(f"{re.escape(arguments)}{optional}\\) -> {re.escape(results)}", new)
        )
    places, keywords, star, stars = _parse(old)
    new_places, new_keywords, new_star, new_stars = _parse(new)
    if len(new_places) < len(places) or star > new_star or stars > new_stars:
        return False
    if star and len(new_places) > len(places):
        return False
    for (key, default), (new_key, new_default) in zip(places, new_places, strict=False):
        if key not in (None, new_key) or default not in (None, new_default):
            return False
    further = dict(new_places[len(places) :]) | new_keywords
    kept = all(key in further and d in (None, further[key]) for key, d in keywords.items())
    return kept and all(d is not None for key, d in further.items() if key not in keywords)


RECORD = Record(HERE / "surface" / "python.txt", describe, widens)
COMPAT_RECORD = Record(
    HERE / "surface" / "python-compat.txt",
    lambda: describe_modules(_modules(compat=True), "roundel"),
    widens,
)
