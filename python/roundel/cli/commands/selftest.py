"""`roundel selftest`: every backend of this machine against the reference."""

from argparse import Namespace

from roundel import _core
from roundel.cli import arguments
from roundel.cli.terminal import print_table


def register(commands: arguments.Commands) -> None:
    """Add the command."""
    arguments.add_command(
        commands,
        "selftest",
        _run,
        summary="check that every backend on this machine matches the scalar reference",
        details="Rounding, packing, optimizer steps and integer matmuls are compared bit for bit "
        "with the scalar backend. The exit status is 1 if any differ. A suffix such as '+dot' "
        "marks a backend that uses optional instructions.",
        examples=[""],
    )


def _run(_options: Namespace) -> None:
    outcomes: list[tuple[str, str, str]] = []
    while outcome := _core.selftest(len(outcomes)):
        outcomes.append(outcome)
    print_table(("backend", "outcome", ""), [("scalar", "reference", ""), *outcomes], "lll")
    if failed := [backend for backend, verdict, _ in outcomes if verdict == "FAILED"]:
        raise ValueError(f"the self-test failed on {', '.join(failed)}")
