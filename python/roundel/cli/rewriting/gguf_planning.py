"""The plan for a GGUF file.

A model of transformers is planned and quantized under its own names, as for Roundel's layout, and
becomes ggml's only in `Planned.encode`.
"""

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from roundel._plan import roles
from roundel._plan.plan import Choice, Member, Plan, make_plan
from roundel._scheme import Scheme
from roundel._text import abridged, counted, naming
from roundel.cli.rewriting import planning
from roundel.cli.selection import DEQUANTIZE_FIRST
from roundel.io import directory
from roundel.io.entries import FLOAT_DTYPES, Entry, Model, are_equal, total_bytes
from roundel.io.foreign import readers
from roundel.io.formats import gguf, gguf_types
from roundel.io.formats.notes import with_notes
from roundel.io.llama_cpp import families, importing, tensors
from roundel.io.llama_cpp.exporting import Exporter
from roundel.io.transformers_logs import quietly

_HALF = Scheme("fp16")


def for_gguf(
    source: Model,
    name: str,
    text: str | None,
    include: list[str],
    exclude: list[str],
    *,
    needs_model: bool = False,
) -> planning.Planned:
    """With no scheme `text`, every tensor stays as it is. `name` is the model's, for the file.

    A GGUF source of any architecture is planned under ggml's names, unless `needs_model`.
    """
    gguf.require_package()
    if gguf.is_file(source) and not needs_model:
        if text is None:
            raise ValueError(f"{source.path} is a GGUF file already")
        planned = planning.by_names(source, text, include, exclude, gguf.packable)
        return replace(planned, plan=_fitted(planned.plan, source))
    model, exporter = importing.as_transformers(source) if gguf.is_file(source) else (source, None)
    model = planning.as_floats(model)
    readers.check_not_foreign(model)
    with naming(source.path):
        module, exporter = _build(model, name, exporter)
    model, members = planning.members_of(module, model, renames=True)
    packed = [entry.name for entry in model.entries if entry.scheme is not None]
    with naming(source.path):
        model, members = _as_used(model, members, module, exporter)
    remarks = list(exporter.remarks)
    if unpacked := [e.name for e in model.entries if e.scheme is None and e.name in packed]:
        remarks.append(
            f"GGUF cannot hold {counted(len(unpacked), 'packed tensor')}, which became floats "
            f"({unpacked[0]}, ...). For a smaller file, quantize the float model straight to .gguf."
        )
    if text is None:
        plan = make_plan(members, [])
    elif any(entry.quantized for entry in source.entries) and not any(
        member.role.is_weight and not member.role.stays for member in members
    ):
        raise ValueError(f"{source.path} is quantized already; roundel convert keeps its blocks")
    else:
        plan = _fitted(planning.plan_of(model, members, text, include, exclude), source)
    before = total_bytes(source.entries)
    return planning.Planned(model, plan, before, remarks, exporter.encode)


def file_size(planned: planning.Planned) -> int:
    """The bytes of the file. Reads no tensor."""
    return gguf.size_of(planning.shaped(planned))


def _build(model: Model, name: str, exporter: Exporter | None) -> tuple[Any, Exporter]:
    if not (config := directory.config_of(model)):
        raise ValueError(
            "is not a GGUF file or a model directory with a config.json, so it lacks the metadata "
            "for a GGUF output"
        )
    families.of_config(config)
    if not (find_spec("torch") and find_spec("transformers")):
        raise ValueError("converting it to GGUF needs pip install 'roundel[transformers]'")
    with quietly():
        from roundel.transformers import _building

        module = _building.build(model, buffers=False)
        config = module.config.to_dict()
        return module, exporter or Exporter.of(model, name, config, _building.tokenizer(model))


def _as_used(
    model: Model, members: Sequence[Member], module: Any, exporter: Exporter
) -> tuple[Model, list[Member]]:
    """Only the tensors that go into the file, each once, in a form that it can hold."""
    names, stored = exporter.family.names, {entry.name: entry for entry in model.entries}
    by_name = {member.names[0]: member for member in members}
    embedding, head = (str(names.from_ggml(n)) for n in (families.EMBEDDING, families.HEAD))
    left_out = set(stored) - {name for name, _ in module.named_parameters(remove_duplicate=False)}
    # As in transformers, a head that the file holds apart is tied only if it is the same.
    if module.config.tie_word_embeddings and head in stored:
        if embedding not in stored:
            stored[embedding] = replace(stored.pop(head), name=embedding)
            by_name[embedding] = replace(by_name[head], names=(embedding,))
        elif are_equal(stored[embedding], stored[head]):
            del stored[head]
    needed = {name: tuple(tensor.shape) for name, tensor in module.named_parameters()}
    entries, kept = [], []
    for name, shape in (needed | ({head: needed[embedding]} if head in stored else {})).items():
        if (entry := stored.get(name)) is None:
            raise ValueError(f"it has no tensor {name!r}, which the model needs")
        if entry.model_shape != shape or entry.dtype.name not in FLOAT_DTYPES:
            raise ValueError(
                f"tensor {name!r} is {entry.dtype.name} of shape {entry.model_shape}, but the "
                f"model of its config.json needs floats of shape {shape}"
            )
        member, theirs = by_name[name], str(names.to_ggml(name))
        if tensors.needs_float32(theirs, shape):
            entry, role = entry.decoded(), member.role
            role = roles.FORMAT if role.is_weight else role
            member = replace(member, role=role, nbytes=4 * entry.size, can_be_forced=False)
        elif entry.scheme is not None and not gguf_types.holds(entry.scheme, entry.shape[-1]):
            entry = _unpacked(entry, entry.scheme)
            member = replace(member, role=roles.FORMAT, nbytes=entry.nbytes)
        entries.append(entry)
        kept.append(replace(member, other_names=(*member.other_names, theirs)))
    # Masks and tables of frequencies, which old checkpoints hold, are no loss.
    lost = sorted(name for name in left_out if name.endswith("weight"))
    shard = replace(model.shards[0], entries=entries, left_out=[*model.shards[0].left_out, *lost])
    return with_notes(replace(model, shards=[shard]), None), kept


def _unpacked(entry: Entry, scheme: Scheme) -> Entry:
    """GPT-2's head and rows that end inside a block become F16, as they would from floats."""
    if scheme._fields.gguf_type is None and scheme != roles.GPT2_HEAD.floor:
        raise ValueError(
            f"tensor {entry.name!r} is in {abridged(scheme)}, which a GGUF file cannot hold; run "
            "roundel quantize on the float model"
        )
    return entry.decoded(FLOAT_DTYPES["float16"])


def _fitted(plan: Plan, source: Model) -> Plan:
    if (fitted := Plan([_fit(choice) for choice in plan.values()])).quantized:
        return fitted
    if any(entry.quantized for entry in source.entries):
        raise ValueError(f"{source.path} is quantized already; {DEQUANTIZE_FIRST}")
    example = fitted[plan.quantized[0].name]
    raise ValueError(
        f"{source.path} holds no weight to quantize ({example.name!r}: {example.reason})"
    )


def _fit(choice: Choice) -> Choice:
    """A scheme that the file cannot hold for this tensor gives way to the nearest finer one."""
    member, scheme = choice.member, choice.scheme
    if scheme is None:
        return choice
    row = (member.shape if member.fold is None else member.fold.matrix)[-1]
    if (nearest := gguf_types.nearest(scheme, row)) == scheme:
        return choice
    reason = choice.reason
    if scheme._fields.gguf_type is not None:
        reason += f", whose rows of {row:,} are not whole {scheme._fields.gguf_type} blocks"
    is_no_smaller = nearest == _HALF and member.bytes_under(nearest) >= member.nbytes
    return replace(choice, scheme=None if is_no_smaller else nearest, reason=reason)
