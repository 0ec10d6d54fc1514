"""The plan for another tool's layout, which packs only what transformers can load and run.

The file keeps the checkpoint's own tensors, while the reader goes by the layers of its model.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from roundel._fold import Fold
from roundel._plan import roles
from roundel._plan.plan import Member, Plan, make_plan
from roundel._plan.roles import Role
from roundel._plan.rules import Rule
from roundel._scheme import Scheme
from roundel._text import abridged, naming
from roundel.cli.rewriting import planning
from roundel.cli.selection import check_patterns, floats_of
from roundel.io import directory
from roundel.io.entries import Entry, Model, total_bytes
from roundel.io.foreign import bitsandbytes, compressed_tensors, layers, writers
from roundel.io.formats.notes import with_notes
from roundel.io.transformers_logs import quietly

if TYPE_CHECKING:
    from roundel.transformers._reader import Reader, Use

# What a refusal may advise, once it has been tried.
_ALTERNATIVES = (
    *((compressed_tensors.NAME, text) for text in ("int4", "int8", "int8:group=32", "e4m3")),
    *((bitsandbytes.NAME, text) for text in ("nf4", "int8")),
)
_OWN_LAYOUT = "leave out --layout, for Roundel's own"
_CANNOT_GENERATE = (
    "compressed-tensors serves only calls of the whole model, so transformers' generate() fails "
    "on this one. To generate there, use --layout bitsandbytes."
)


@dataclass(frozen=True)
class _Refusal:
    """Why transformers could not load this model from this layout, under this scheme."""

    reason: str


@dataclass(frozen=True)
class _Request:
    reader: Reader
    config: Mapping[str, Any]
    layout: writers.Layout
    text: str
    include: Sequence[str]
    exclude: Sequence[str]


def for_layout(
    source: Model, text: str, include: list[str], exclude: list[str], layout: writers.Layout
) -> planning.Planned:
    """Plan for `layout`, or refuse with the cause and with what works instead."""
    model = planning.decoded(source)
    if matrices := [entry for entry in floats_of(model) if len(entry.shape) == 2]:
        layout.complete(text, matrices)  # A wrong scheme need not wait for transformers' import.
    if source.config is None and directory.read_config(source.path) is None:
        raise ValueError(
            f"the {layout.NAME} layout needs a model directory with a valid config.json, which "
            f"{source.path} is not"
        )
    model = with_notes(planning.as_checkpoint(model), None)
    reader = _reader_of(model, layout)
    names = [name for use in reader.uses for name in _member(use, roles.OTHER).known_as]
    check_patterns(include, exclude, names, names)
    config = directory.config_of(model)
    request = _Request(reader, config, layout, text, include, exclude)
    if isinstance(outcome := _plan(request), _Refusal):
        raise ValueError(f"{model.path}: {outcome.reason}; {_advice(request)}")
    plan, scheme = outcome
    encode = partial(writers.encode, layout=layout, scheme=scheme, skipped=_skipped(request, plan))
    remarks = (
        [_CANNOT_GENERATE] if layout is compressed_tensors and reader.generates_by_parts else []
    )
    return planning.Planned(model, plan, total_bytes(source.entries), remarks, encode)


def _reader_of(model: Model, layout: writers.Layout) -> Reader:
    need = f"the {layout.NAME} layout needs the model that config.json describes"
    if not (find_spec("torch") and find_spec("transformers")):
        raise ValueError(f"{need}; install torch and transformers, or {_OWN_LAYOUT}")
    with naming(model.path), quietly():
        from roundel.transformers import _building, _reader

        try:
            return _reader.Reader(model)
        except (ImportError, _building.UnknownModelError) as error:
            reason = " ".join(str(error).split())
            raise ValueError(f"{need}, but {reason:.200}; {_OWN_LAYOUT}") from error


def _advice(request: _Request) -> str:
    """The nearest command that is not refused."""

    def works(**changes: Any) -> bool:
        return not isinstance(_plan(replace(request, **changes)), _Refusal)

    if (request.include or request.exclude) and works(include=(), exclude=()):
        return "it works without --include and --exclude"
    own, bits = request.layout.NAME, Scheme(request.text).bits
    for name, text in sorted(_ALTERNATIVES, key=lambda a: (a[0] != own, Scheme(a[1]).bits != bits)):
        if works(layout=writers.LAYOUTS[name], text=text):
            return f"use -s {text} --layout {name}, or {_OWN_LAYOUT}"
    return _OWN_LAYOUT


def _plan(request: _Request) -> tuple[Plan, Scheme] | _Refusal:
    reader, layout = request.reader, request.layout
    if kind := reader.swapped_class(layout.NAME):
        return _Refusal(
            f"in the {layout.NAME} layout, transformers swaps {kind} for layers whose tensors the "
            "checkpoint does not have"
        )
    found = {use.entry.name: _role(request, use) for use in reader.uses}
    # The scheme's groups are fitted to the weights, and the scheme then rules some of them out.
    asked = _choose(request, found, None)
    if not (chosen := [use for use in reader.uses if asked[use.entry.name].scheme is not None]):
        return _nothing_left(request, asked)
    scheme = layout.complete(request.text, [_matrix(use) for use in chosen])
    for name, reason in _obstacles(request, chosen, scheme):
        if found[name].is_weight:
            found[name] = _staying(reason)
    plan = _choose(request, found, scheme)
    if not plan.quantized:
        return _nothing_left(request, plan)
    if layout is compressed_tensors and (refusal := _conversion_refusal(reader, plan, scheme)):
        return refusal
    return plan, scheme


def _staying(reason: str) -> Role:
    return Role(reason, stays=True, is_weight=False)


def _role(request: _Request, use: Use) -> Role:
    """A weight's own role if the layout has a place for it under some scheme, or else why not."""
    reader, is_bitsandbytes = request.reader, request.layout is bitsandbytes
    if use.member is None:
        return roles.UNUSED
    role, entry = use.member.role, use.entry
    if role not in (roles.LINEAR, roles.EXPERTS):
        return _staying(role.description)
    if not (entry.quantizable and entry.size):
        return roles.OTHER
    if len(use.member.names) > 1:
        return _staying("shared by several layers")
    is_matrix = len(entry.shape) == 2 and entry.name.endswith(".weight")
    if role is roles.EXPERTS:
        is_packable = is_matrix and use.is_decoded and not is_bitsandbytes
        return role if is_packable else _staying("experts, which the reader keeps in one tensor")
    if not (is_matrix and all(layer in reader.linear for layer in use.layers)):
        return _staying("not the weight of a Linear layer")
    if use.converter is not None and (is_bitsandbytes or not (use.is_decoded and use.keeps_rows)):
        return _staying("rebuilt by transformers as it loads")
    layer = use.layers[0]
    if not is_bitsandbytes:
        return _staying("Conv1D, which the reader passes over") if reader.is_conv1d(layer) else role
    if reader.is_subclass(layer):
        return _staying(f"{type(reader.linear[layer]).__name__}, which the reader passes over")
    if reader.is_skipped(layer):
        return _staying("matches the model's list of float32 layers")
    if reader.is_conv1d(layer) != layers.is_conv1d(_layer(entry), request.config):
        return _staying("its name does not tell which way round it lies")
    return role


def _obstacles(
    request: _Request, chosen: Sequence[Use], scheme: Scheme
) -> Iterator[tuple[str, str]]:
    """The tensors that the reader could not load or run under `scheme`, each with the reason."""
    reader, shown = request.reader, abridged(scheme)
    plain: dict[str, str] = {}  # The tensor of each layer that the reader would hold packed.
    has_weight = True
    for use in chosen:
        name, matrix = use.entry.name, _matrix(use)
        if reason := request.layout.misfit(matrix.shape, scheme):
            yield name, reason
            continue
        slots = request.layout.slots(matrix, scheme)
        has_weight = "weight" in slots
        if not reader.renames_alike(name, slots):
            yield name, "transformers would not find its scales"
        elif use.member is not None and use.member.role is roles.EXPERTS:
            if not compressed_tensors.suits_experts(scheme):
                yield name, f"transformers cannot load an expert from {shown}"
        elif use.converter is None or all(s.shape[:1] == matrix.shape[:1] for s in slots.values()):
            plain |= dict.fromkeys(use.layers, name)
        else:
            yield name, f"transformers cannot split or join it in {shown}"
    if request.layout is bitsandbytes:
        trace = reader.trace(plain, scheme.bits)
        for layer in trace.read_from_outside:
            yield plain[layer], "the model reads its weight directly"
        for layer, ranks in trace.ranks.items():
            if scheme.bits == 8 and (others := ranks - {2, 3}):
                yield plain[layer], f"its input has rank {max(others)}, but LLM.int8 takes 2 or 3"
    elif not has_weight:  # compressed-tensors brings it back only at the model's first call.
        for layer in reader.initialized_by_weight(plain):
            yield plain[layer], f"the model's initialization fails on a layer in {shown}"


def _conversion_refusal(reader: Reader, plan: Plan, scheme: Scheme) -> _Refusal | None:
    """transformers takes what a converter gathers to be packed. Only FP8's decoder checks."""
    if source := reader.idle_split(_packed_layers(reader, plan)):
        return _Refusal(
            f"transformers has a rule that splits {source!r} in such a model, and cannot set it up "
            "unless the parts are packed layers"
        )
    is_fp8 = compressed_tensors.is_fp8(scheme)
    groups: dict[object, list[Use]] = defaultdict(list)
    for use in reader.uses:
        if use.is_decoded and use.member is not None:
            # One stack of experts is decoded at a time, but a split is set up once for all layers.
            is_stack = use.member.role is roles.EXPERTS
            groups[use.targets if is_stack else id(use.converter)].append(use)
    for group in groups.values():
        floats = [choice for use in group if (choice := plan[use.entry.name]).scheme is None]
        if floats and not (is_fp8 and len(floats) == len(group)):
            return _Refusal(
                f"{floats[0].name!r} would stay in floats ({floats[0].reason}), but transformers "
                f"rebuilds it as it loads, and then takes it to be packed"
            )
    return None


def _choose(request: _Request, found: Mapping[str, Role], scheme: Scheme | None) -> Plan:
    """With no scheme yet, the plan tells only which tensors are asked for."""
    scheme = scheme or Scheme("int4")
    taken = [Rule(pattern, scheme, scheme, forces=True) for pattern in request.include]
    rules = [*(Rule(pattern, None) for pattern in request.exclude), *(taken or [Rule("*", scheme)])]
    members = [_member(use, found[use.entry.name]) for use in request.reader.uses]
    return make_plan(members, rules)


def _nothing_left(request: _Request, plan: Plan) -> _Refusal:
    uses = request.reader.uses
    weights = [plan[u.entry.name] for u in uses if u.member and u.member.role.is_weight]
    reasons = "; ".join(sorted({choice.reason for choice in weights})) or "the model uses none"
    return _Refusal(
        f"the {request.layout.NAME} layout takes the weights of linear layers, and none is left "
        f"to quantize ({reasons:.400})"
    )


def _member(use: Use, role: Role) -> Member:
    entry, own = use.entry, use.member
    fold = None
    if role.is_weight and own is not None:
        is_whole = use.converter is None and own.fold is not None
        fold = own.fold if is_whole else Fold(entry.shape, (1,))
    names = (_layer(entry), *use.targets, *use.layers, *(own.known_as if own else ()))
    return Member((entry.name,), entry.shape, entry.nbytes, role, fold, names, None, role.is_weight)


def _matrix(use: Use) -> Entry:
    """A weight as [outputs, inputs], for its shape and dtype alone."""
    fold = _member(use, roles.LINEAR).fold
    return use.entry if fold is None else replace(use.entry, shape=fold.matrix)


def _layer(entry: Entry) -> str:
    return entry.name.removesuffix(".weight")


def _packed_layers(reader: Reader, plan: Plan) -> set[str]:
    return {layer for use in reader.uses if plan[use.entry.name].scheme for layer in use.layers}


def _skipped(request: _Request, plan: Plan) -> list[str]:
    """What tells the reader, which would pack every linear layer, to leave the others alone."""
    reader = request.reader
    packed = _packed_layers(reader, plan)
    floats = reader.linear.keys() - packed
    in_file = {_layer(use.entry) for use in reader.uses if plan[use.entry.name].scheme}
    # Servers go by the file's names, and build a router as a linear layer.
    matrices = [
        _layer(use.entry)
        for use in reader.uses
        if len(use.entry.shape) == 2 and use.entry.name.endswith(".weight")
    ]
    # A base model has no prefix, and gains a tied head when it is loaded to generate text.
    bare = (name.removeprefix(f"{reader.prefix}.") for name in floats)
    elsewhere = {*matrices, *bare, "lm_head"} - in_file
    return writers.skip_list(request.layout, packed | in_file, floats, elsewhere)
