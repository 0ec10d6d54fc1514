"""The plan for a model in files: from the model that its config.json builds, or else from names."""

import glob
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import numpy as np

from roundel._fold import Fold
from roundel._plan import roles
from roundel._plan.plan import Choice, Member, Plan, make_plan
from roundel._plan.rules import Rule
from roundel._scheme import Scheme
from roundel._text import counted
from roundel.cli.selection import DEQUANTIZE_FIRST, check_patterns, floats_of
from roundel.io import directory, own_config
from roundel.io.entries import Entry, Model, total_bytes
from roundel.io.formats.notes import Notes, with_notes
from roundel.io.transformers_logs import quietly


@dataclass(frozen=True)
class Planned:
    """A model as it is to be written, with a choice for each of its entries."""

    model: Model
    plan: Plan
    bytes_before: int
    remarks: Sequence[str] = ()
    encode: Callable[[Model], Model] | None = None  # Into another tool's layout, once quantized.


def for_roundel(
    source: Model, text: str, include: list[str], exclude: list[str], activations: str | None
) -> Planned:
    """For Roundel's own layout."""
    model = as_floats(source)
    module, remarks = _build(model)
    if module is None:
        members = _members_by_name(model)
    else:
        model, members = members_of(module, model, renames=activations is not None)
    plan = plan_of(model, members, text, include, exclude)
    if activations is not None:
        model, activations = _with_activations(model, plan, activations), str(Scheme(activations))
    if (config := directory.config_of(model)).keys() & {"architectures", "model_type"}:
        weights = [[pattern, text] for pattern in include] or text
        asked = own_config.settings(weights, activations, exclude)
        model = replace(model, config=own_config.quantized(config, asked))
    return Planned(model, plan, total_bytes(source.entries), remarks)


def _with_activations(model: Model, plan: Plan, asked: str) -> Model:
    notes = Notes.of(model) or Notes()
    for choice in plan.quantized:
        if (scheme := choice.activations(asked)) is not None:
            notes.activations[Notes.layer_of(choice.name)] = scheme.expansion
    return with_notes(model, notes)


def by_names(
    model: Model,
    text: str,
    include: list[str],
    exclude: list[str],
    allowed: Callable[[Entry], bool],
) -> Planned:
    """For a format that holds only the `allowed` tensors packed, each as it lies."""
    names = {entry.name for entry in floats_of(model) if allowed(entry)}
    members = [
        replace(member, fold=None)
        if member.names[0] in names
        else replace(member, role=_kept(member, roles.FORMAT), can_be_forced=False)
        for member in _members_by_name(model)
    ]
    return Planned(
        model, plan_of(model, members, text, include, exclude), total_bytes(model.entries)
    )


def _kept(member: Member, role: roles.Role) -> roles.Role:
    return role if member.role.is_weight else member.role


def folded(entry: Entry, choice: Choice) -> Entry:
    """The matrix that a weight is quantized as."""
    if (fold := choice.member.fold) is None or fold.is_plain:
        return entry
    return replace(entry, shape=fold.matrix, read=lambda: fold.to_matrix(entry.read()), fold=fold)


def shaped(planned: Planned) -> Model:
    """The model as it will be written, but not to be read."""

    def described(entry: Entry) -> Entry:
        choice = planned.plan[entry.name]
        if choice.scheme is None:
            return entry
        return replace(folded(entry, choice), scheme=choice.scheme, encoding=None)

    shards = [replace(s, entries=list(map(described, s.entries))) for s in planned.model.shards]
    model = replace(planned.model, shards=shards)
    return model if planned.encode is None else planned.encode(model)


def with_schemes(planned: Planned, schemes: Mapping[str, Scheme]) -> Planned:
    """With other schemes for some tensors that have one."""
    choices = [replace(c, scheme=schemes.get(c.name, c.scheme)) for c in planned.plan.values()]
    model, plan = planned.model, Plan(choices)
    if model.config is not None and own_config.is_ours(model.config):
        weights = [[glob.escape(choice.name), str(choice.scheme)] for choice in plan.quantized]
        settings = {**model.config[own_config.KEY], "weights": weights}
        model = replace(model, config={**model.config, own_config.KEY: settings})
    return replace(planned, model=model, plan=plan)


def without_computed(planned: Planned) -> Planned:
    """Without the masks and tables that old checkpoints hold, and that would use up a budget."""
    unused = (name for name, c in planned.plan.items() if c.member.role is roles.UNUSED)
    dropped = {
        name for name in unused if any(re.search(each, name) for each in roles.COMPUTED_NAMES)
    }
    shards = [
        replace(shard, entries=[entry for entry in shard.entries if entry.name not in dropped])
        for shard in planned.model.shards
    ]
    plan = Plan([choice for name, choice in planned.plan.items() if name not in dropped])
    remarks = [f"Dropped {counted(len(dropped), 'tensor')} that transformers computes by itself."]
    return replace(
        planned,
        model=replace(planned.model, shards=[shard for shard in shards if shard.entries]),
        plan=plan,
        remarks=[*planned.remarks, *remarks * bool(dropped)],
    )


def decoded(model: Model, dtype: np.dtype[Any] | None = None) -> Model:
    """With each quantized tensor as floats, and a configuration that says nothing else."""
    shards = [replace(s, entries=[e.decoded(dtype) for e in s.entries]) for s in model.shards]
    config = directory.config_of(model)
    plain = own_config.plain(config) if own_config.is_ours(config) else model.config
    if dtype is not None and plain is not None:
        plain = {**plain, **dict.fromkeys(plain.keys() & {"dtype", "torch_dtype"}, dtype.name)}
    return replace(model, shards=shards, config=plain, activations={})


def as_checkpoint(model: Model) -> Model:
    """Take apart the float tensors that transformers joins, if the file holds them joined."""
    if Notes.of(model) is None or (module := _build(model)[0]) is None:
        return model
    from roundel.transformers import _conversion

    if not _conversion.transforms_of(module, legacy=False):
        return model
    return with_notes(_regrouped(model, _conversion.to_checkpoint(module, model.entries)), None)


def as_floats(model: Model) -> Model:
    """Another tool's weights are decoded, to be quantized anew. Our own stay as they are."""
    return model if model.config is None else decoded(model)


def _build(model: Model) -> tuple[Any, list[str]]:
    """The model on the meta device, or else a line that says why there is none."""
    if not directory.config_of(model).get("architectures"):
        return None, []
    if not (find_spec("torch") and find_spec("transformers")):
        reason = "transformers and torch are not installed"
    else:
        try:
            with quietly():
                from roundel.transformers import _building

                return _building.build(model, buffers=False), []
        except (ImportError, ValueError) as error:
            reason = " ".join(str(error).split())
    return None, [f"Weights were told by their names, since {reason:.200}"]


def _members_by_name(model: Model) -> list[Member]:
    entries = model.entries
    members, context = [], roles.in_context(entry.name for entry in entries)
    # Where no name follows torch's habit, as in an .npz file, every matrix is a layer's weight.
    is_bare = len(entries) > 1 and not any(entry.name.endswith("weight") for entry in entries)
    for entry in entries:
        name = f"{entry.name}.weight" if is_bare and len(entry.shape) == 2 else entry.name
        role, fold = roles.of_name(name, entry.shape), None
        if role.is_weight:
            axes = tuple(range(1, len(entry.shape)))
            fold = Fold(entry.shape, axes[-1:] if role is roles.EXPERTS else axes)
        elif len(entries) == 1:
            role = roles.ONLY
        members.append(_member(entry, context.get(role, role), fold, ()))
    return members


def _member(entry: Entry, role: roles.Role, fold: Fold | None, names: Sequence[str]) -> Member:
    is_float = entry.quantizable and entry.size > 0
    if not is_float:
        role = roles.PACKED if entry.quantized else roles.OTHER
    shape = entry.model_shape
    return Member((entry.name,), shape, entry.nbytes, role, fold, tuple(names), None, is_float)


def members_of(module: Any, model: Model, renames: bool) -> tuple[Model, list[Member]]:
    """A checkpoint keeps its names, unless told, or transformers rebuilds some of its tensors."""
    from roundel.torch._survey import survey
    from roundel.transformers import _conversion

    transforms = [] if Notes.of(model) else _conversion.transforms_of(module)
    made = _conversion.to_model(module, model.entries, transforms)
    is_rebuilt = (renames and not Notes.of(model)) or any(each.is_rebuilt for each in made)
    own = {name: member for member, _ in survey(module) for name in member.names}
    in_file = {each.entry.name: each.sources for each in made}
    members = []
    for entry, sources, _ in made:
        stored = entry if is_rebuilt else replace(entry, name=sources[0])
        if (member := own.get(entry.name)) is None:
            members.append(_member(stored, roles.UNUSED, None, sources))
            continue
        if member.role.is_weight and entry.model_shape != member.shape:
            raise ValueError(
                f"{model.path}: tensor {sources[0]!r} has shape {entry.model_shape}, but the "
                f"model of its config.json needs {member.shape}"
            )
        tied = [name for alias in member.names for name in in_file.get(alias, ())]
        members.append(_member(stored, member.role, member.fold, [*tied, *member.known_as]))
    return with_notes(_regrouped(model, made), Notes()) if is_rebuilt else model, members


def _regrouped(model: Model, made: Sequence[Any]) -> Model:
    """Each new tensor goes to the shard of its first source."""
    files = {entry.name: shard.file_name for shard in model.shards for entry in shard.entries}
    entries: dict[str, list[Entry]] = {shard.file_name: [] for shard in model.shards}
    for each in made:
        entries[files[each.sources[0]]].append(each.entry)
    shards = [
        replace(s, entries=entries[s.file_name]) for s in model.shards if entries[s.file_name]
    ]
    return replace(model, shards=shards)


def plan_of(
    model: Model, members: Sequence[Member], text: str, include: list[str], exclude: list[str]
) -> Plan:
    """The plan for a command's options. One that quantizes nothing is refused."""
    floats_of(model)
    floats = [name for member in members if member.can_be_forced for name in member.known_as]
    check_patterns(include, exclude, floats, [n for member in members for n in member.known_as])
    taken = [Rule.of(pattern, text, forces=True) for pattern in include] or [Rule.of("*", text)]
    plan = make_plan(members, [*(Rule(pattern, None) for pattern in exclude), *taken])
    if plan.quantized:
        return plan
    if exclude and make_plan(members, taken).quantized:
        raise ValueError("--exclude leaves no tensor")
    if any(member.role is roles.PACKED for member in members):
        raise ValueError(f"{model.path} is quantized already; {DEQUANTIZE_FIRST}")
    example = next(choice for choice in plan.values() if choice.member.can_be_forced)
    raise ValueError(
        f"{model.path} holds no weight to quantize ({example.name!r}: {example.reason}); "
        "--include PATTERN takes any float tensor"
    )
