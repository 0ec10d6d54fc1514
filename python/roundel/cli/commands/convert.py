"""`roundel convert`: an ONNX model as an int8 one, or a language model as a GGUF file."""

from argparse import Namespace
from pathlib import Path

import numpy as np

from roundel import _core
from roundel._arrays import Array
from roundel._int8.agreement import MIN_SQNR
from roundel._int8.network import Network
from roundel._text import byte_size, counted
from roundel.cli import arguments
from roundel.cli.failures import UsageError
from roundel.cli.rewriting import gguf_planning, jobs
from roundel.cli.terminal import say
from roundel.io.output import replacing
from roundel.io.reading import is_int8_model, open_path

_MOST_NAMED = 8


def register(commands: arguments.Commands) -> None:
    """Add the command."""
    parser = arguments.add_command(
        commands,
        "convert",
        _run,
        summary="convert an ONNX model to int8, or a language model to GGUF",
        details="A float ONNX model needs --calibrate. A QDQ model has its own scales and zero "
        "points, and needs --calibrate only for the tensors that it leaves in float. Tensors that "
        "would lose too much accuracy in int8 stay in float. The result is checked against the "
        "float model on the calibration data. If OUT ends in .gguf, MODEL's weights, quantized or "
        "not, are written as they are for llama.cpp, with its tokenizer and chat template.",
        examples=[
            "float.onnx --calibrate images.npz -o model.rdl",
            "qdq.onnx -o qdq.rdl",
            "my-model -o my-model.gguf",
        ],
    )
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="an .onnx file; for GGUF, a model directory or a name on the Hugging Face hub",
    )
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="OUT",
        help="the file to write: .rdl, for 'roundel run', or .gguf",
    )
    parser.add_argument(
        "--calibrate",
        metavar="DATA",
        type=Path,
        help="calibration inputs, batch first: an .npy file, or an .npz file of inputs by name",
    )
    parser.add_argument(
        "--method",
        choices=_core.observer_methods(),
        help="how calibration chooses each activation's range (default: minmax)",
    )
    parser.add_argument(
        "--keep-grids",
        action="store_true",
        help="keep a QDQ model's scales and zero points even where a tensor that is never "
        "negative wastes half of a signed range",
    )
    parser.add_argument(
        "--all-integer",
        action="store_true",
        help="keep no tensor in float, even at a loss of accuracy",
    )
    parser.add_argument(
        "--min-sqnr",
        metavar="DB",
        type=float,
        default=MIN_SQNR,
        help=f"fail if the outputs' SQNR against the float model is lower (default: {MIN_SQNR:g})",
    )
    arguments.add_force(parser)


def _run(options: Namespace) -> None:
    if not jobs.writes_gguf(options):
        _to_int8(Path(options.model), Path(options.output), options)
        return
    for_onnx = options.calibrate, options.method, options.keep_grids, options.all_integer
    if any(for_onnx) or options.min_sqnr != MIN_SQNR:
        raise UsageError("a GGUF output takes no option but --force; see 'roundel quantize --help'")
    jobs.run(_to_gguf, options)


def _to_gguf(options: Namespace) -> jobs.Job:
    planned = gguf_planning.for_gguf(jobs.open_source(options), jobs.name_of(options), None, [], [])
    entries = planned.model.entries
    packed = sum(entry.quantized for entry in entries)
    count = f"Converted {counted(len(entries), 'tensor')}, {packed or 'none'} of them quantized."
    summary, before = [*planned.remarks, count], planned.bytes_before
    return jobs.Job("Converting", planned.model, [], summary, before, None, planned.encode)


def _to_int8(source: Path, out: Path, options: Namespace) -> None:
    if options.method and options.calibrate is None:
        raise UsageError("--method needs --calibrate (see 'roundel convert --help')")
    if out.suffix.lower() == ".onnx":
        raise UsageError(f"OUT is in Roundel's own format, so it cannot be named {out}")
    try:
        from roundel._int8.onnx import import_onnx
    except ModuleNotFoundError as error:
        raise ValueError(str(error)) from error
    sources = filter(None, (source, options.calibrate))
    with replacing.new_file(out, is_int8_model, force=options.force, inputs=sources) as file:
        data = None if options.calibrate is None else _samples(options.calibrate)
        model = import_onnx(
            source,
            data,
            method=options.method or "minmax",
            keep_grids=options.keep_grids,
            all_integer=options.all_integer,
            min_sqnr=options.min_sqnr,
        )
        size = file.write(model._graph.to_bytes())
    _report(model, f"Wrote {out}: {byte_size(size)}")


def _report(model: Network, start: str) -> None:
    nodes, integer, floats = model._nodes, 0, []
    for name, node in zip(model._names, nodes, strict=True):
        if node.op in ("convolution", "linear") and nodes[node.inputs[0]].grid:
            integer += 1
        elif node.grid is None and node.op not in ("input", "dequantize", "output"):
            floats.append(name)
    say(f"{start}, with {counted(integer, 'layer')} of int8 weights.")
    if floats:
        more = f" and {len(floats) - _MOST_NAMED} more" * (len(floats) > _MOST_NAMED)
        say(f"Kept in floats: {', '.join(floats[:_MOST_NAMED])}{more}.")
    if model.agreement:
        say(f"Agreement with the float model on the samples: {model.agreement}")


def _samples(path: Path) -> dict[str, Array]:
    """All the arrays of a file. The model's inputs decide which of them are meant."""
    entries = open_path(path).entries
    return {entry.name: np.asarray(entry.read()) for entry in entries if not entry.quantized}
