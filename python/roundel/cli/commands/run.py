"""`roundel run`: an int8 model's outputs for a file of inputs."""

import statistics
import zipfile
from argparse import Namespace
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np

from roundel import Int8Model
from roundel._arrays import DTYPE_CODES, FLOAT_NAMES, Array
from roundel._int8.network import shape_text
from roundel._int8.samples import in_mapping
from roundel._text import counted
from roundel.cli import arguments
from roundel.cli.failures import UsageError
from roundel.cli.terminal import print_table, say
from roundel.io.entries import naming
from roundel.io.formats import extents
from roundel.io.output import replacing
from roundel.io.reading import open_path

_TIMED_RUNS = 5


def register(commands: arguments.Commands) -> None:
    """Add the command."""
    parser = arguments.add_command(
        commands,
        "run",
        _run,
        summary="run an int8 model on a file of inputs",
        details="Each input is a float array whose first axis is the batch.",
        examples=["model.rdl images.npy -o logits.npy", "model.rdl inputs.npz --profile"],
    )
    parser.add_argument(
        "model",
        metavar="MODEL",
        type=Path,
        help="an .rdl file from 'roundel convert' or Int8Model.save",
    )
    parser.add_argument(
        "input", metavar="INPUT", type=Path, help="an .npy file, or an .npz file of inputs by name"
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="OUT",
        type=Path,
        help="an .npy file for a single output, or an .npz file for outputs by name",
    )
    parser.add_argument("--profile", action="store_true", help="print the time of each layer")
    arguments.add_force(parser)


def _run(options: Namespace) -> None:
    out: Path | None = options.output
    if out is None and not options.profile:
        raise UsageError("give -o OUT, --profile or both (see 'roundel run --help')")
    if out is not None and out.suffix.lower() not in (".npy", ".npz"):
        raise UsageError(f"OUT must end in .npy or .npz, but is {out}")
    if options.model.suffix.lower() == ".onnx":
        raise UsageError(f"{options.model} must go through 'roundel convert' first")
    model = Int8Model.load(options.model)
    inputs = _read_inputs(options.input, model)
    if out is not None:
        _save_outputs(model, inputs, out, options)
    if options.profile:
        with naming(options.input):
            _print_profile(model, inputs)


def _read_inputs(path: Path, model: Int8Model) -> list[Array]:
    entries = {entry.name: entry for entry in open_path(path).entries}
    shapes = {model._names[index]: model._nodes[index].shape for index in model._inputs}
    with naming(path):
        series = list(zip(*in_mapping(entries, shapes), strict=True))
    for entry in chain.from_iterable(series):
        if entry.quantized or entry.dtype not in DTYPE_CODES:
            kind = "quantized" if entry.quantized else entry.dtype.name
            raise ValueError(f"{path}: {entry.name!r} is {kind}, but must be {FLOAT_NAMES}")
    arrays = [[np.asarray(entry.read()) for entry in batches] for batches in series]
    with naming(path):
        return [batches[0] if len(batches) == 1 else np.concatenate(batches) for batches in arrays]


def _save_outputs(model: Int8Model, inputs: Sequence[Array], out: Path, options: Namespace) -> None:
    names = model.output_names
    single = out.suffix.lower() == ".npy"
    if single and len(names) > 1:
        raise UsageError(f"the model has {len(names)} outputs, so OUT must end in .npz")
    sources = options.model, options.input
    with replacing.new_file(out, replacing.is_results, force=options.force, inputs=sources) as file:
        with naming(options.input):
            result = model(*inputs)
        if single:
            _write_npy(file, result)
        else:
            _write_npz(file, dict(zip(names, result if len(names) > 1 else [result], strict=True)))
    say(f"Wrote {counted(len(names), 'output')} for {counted(len(inputs[0]), 'sample')} to {out}")


def _write_npy(file: BinaryIO, array: Array) -> None:
    header = replacing.NPY_START + f", 'fortran_order': False, 'shape': {array.shape}, }}".encode()
    file.write(header.ljust(replacing.NPY_DATA_OFFSET - 1) + b"\n")
    extents.write(file, np.ascontiguousarray(array, "<f4"))


def _write_npz(file: BinaryIO, arrays: Mapping[str, Array]) -> None:
    """np.savez takes names as keywords, so it cannot store one such as "file"."""
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = replacing.SIGNATURE.encode()
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def _print_profile(model: Int8Model, inputs: Sequence[Array]) -> None:
    runs = [model.profile(*inputs) for _ in range(_TIMED_RUNS)]
    seconds = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    total = sum(seconds.values())
    nodes = dict(zip(model._names, model._nodes, strict=True))
    rows = [
        (
            name,
            nodes[name].op,
            shape_text(nodes[name]),
            f"{1e3 * time:.3f}",
            f"{time / (total or 1):.1%}",
        )
        for name, time in seconds.items()
    ]
    print_table(("layer", "operator", "shape", "ms", "share"), rows, "lllrr")
    say()
    say(
        f"{1e3 * total:.3f} ms for {counted(len(inputs[0]), 'sample')}; "
        f"each time is the median of {_TIMED_RUNS} runs"
    )
