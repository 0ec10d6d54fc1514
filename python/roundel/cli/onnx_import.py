"""`roundel convert`: an ONNX model as an int8 one."""

from argparse import Namespace
from pathlib import Path

import numpy as np

from roundel import _core
from roundel._arrays import DTYPE_CODES, FLOAT_NAMES, Array
from roundel._text import byte_size, counted
from roundel.cli import arguments
from roundel.cli.failures import UsageError
from roundel.cli.terminal import say
from roundel.io import atomic
from roundel.io.reading import open_path


def register(commands: arguments.Commands) -> None:
    """Add the command."""
    parser = arguments.add_command(
        commands,
        "convert",
        _convert,
        summary="turn an ONNX model into one that runs in int8",
        details="A float model needs --calibrate. A QDQ model brings its own scales, and needs "
        "it only for tensors that it leaves in float.",
        examples=["float.onnx --calibrate images.npz -o model.rdl", "qdq.onnx -o qdq.rdl"],
    )
    parser.add_argument("model", metavar="MODEL", type=Path, help="an .onnx file")
    parser.add_argument(
        "-o", "--output", required=True, metavar="OUT", type=Path, help="a file for 'roundel run'"
    )
    parser.add_argument(
        "--calibrate",
        metavar="DATA",
        type=Path,
        help="sample inputs along axis 0: an .npy file, or an .npz file of inputs by name",
    )
    parser.add_argument(
        "--method",
        choices=_core.observer_methods(),
        help="how the samples set a tensor's range (default: minmax)",
    )
    parser.add_argument(
        "--keep-grids",
        action="store_true",
        help="keep a QDQ model's signed grids on tensors that cannot be negative",
    )
    arguments.add_force(parser)


def _convert(options: Namespace) -> None:
    out: Path = options.output
    if options.method and options.calibrate is None:
        raise UsageError("--method needs --calibrate (see 'roundel convert --help')")
    if out.suffix.lower() == ".onnx":
        raise UsageError(f"OUT is in Roundel's own format, so it cannot be named {out}")
    for source in filter(None, (options.model, options.calibrate)):
        if out.exists() and out.samefile(source):
            raise UsageError(f"OUT would replace {source}, which the command reads")
    try:
        from roundel._onnx_graph import import_onnx
    except ModuleNotFoundError as error:
        raise ValueError(str(error)) from error
    with atomic.new_file(out, replace=options.force) as file:
        data = None if options.calibrate is None else _samples(options.calibrate)
        method = options.method or "minmax"
        graph = import_onnx(options.model, data, method=method, keep_grids=options.keep_grids)
        size = file.write(graph.to_bytes())
    layers = sum(graph.outline(at).op in ("convolution", "linear") for at in range(len(graph)))
    say(f"Wrote {out}: {byte_size(size)}, with {counted(layers, 'layer')} of int8 weights.")


def _samples(path: Path) -> dict[str, Array]:
    """The float arrays of a file; labels beside them are passed over."""
    entries = [e for e in open_path(path).entries if not e.quantized and e.dtype in DTYPE_CODES]
    if not entries:
        raise ValueError(f"{path} holds no array of {FLOAT_NAMES}")
    return {entry.name: np.asarray(entry.read()) for entry in entries}
