"""`roundel dequantize`: a quantized model as plain floats."""

from argparse import Namespace
from functools import partial

from roundel._text import counted
from roundel.cli import arguments
from roundel.cli.rewriting import jobs, planning
from roundel.io.entries import FLOAT_DTYPES, total_bytes
from roundel.io.formats.notes import without_activations


def register(commands: arguments.Commands) -> None:
    """Add the command."""
    parser = arguments.add_command(
        commands,
        "dequantize",
        partial(jobs.run, _job),
        summary="convert a quantized model back to floats",
        details="The result is an ordinary checkpoint that loads without Roundel.",
        examples=[
            "small.safetensors -o restored.safetensors",
            "my-int4 -o restored",
            "my-q4_0.gguf -o from-gguf",
        ],
    )
    arguments.add_model(parser)
    arguments.add_output(parser)
    parser.add_argument(
        "--dtype",
        choices=FLOAT_DTYPES,
        help="dtype of the dequantized tensors (default: each one's original dtype)",
    )


def _job(options: Namespace) -> jobs.Job:
    model = without_activations(jobs.open_source(options))
    dtype = FLOAT_DTYPES.get(options.dtype)
    packed = [entry for entry in model.entries if entry.quantized]
    if not packed and model.companions is None:  # A GGUF file of floats is still converted.
        raise ValueError(f"{options.model} holds no tensor that Roundel quantized")
    summary = [f"Dequantized {len(packed):,} of {counted(len(model.entries), 'tensor')}."]
    floats = planning.as_checkpoint(planning.decoded(model, dtype))
    return jobs.Job("Dequantizing", floats, [], summary, total_bytes(model.entries), options.dtype)
