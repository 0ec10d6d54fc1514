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
        summary="check that every backend of this machine gives the reference's bits",
        details="It compares rounding, packing, optimizer steps and integer products with the "
        "scalar backend's, and exits with 1 if any differ. '+dot' is a backend with its "
        "dot-product instructions.",
        examples=[""],
    )


def _run(_options: Namespace) -> None:
    outcomes: list[tuple[str, str, str]] = []
    while outcome := _core.selftest(len(outcomes)):
        outcomes.append(outcome)
    print_table(("backend", "outcome", ""), [("scalar", "reference", ""), *outcomes], "lll")
    if failed := [backend for backend, verdict, _ in outcomes if verdict == "FAILED"]:
        raise ValueError(f"the self-test failed on {', '.join(failed)}")
