"""The commands and their flags, from the parser itself."""

import argparse

from roundel import cli

from .records import HERE, Record

_COUNTS = {None: "one value", 0: "no value", "?": "one value", "*": "values", "+": "values"}


def describe(parser, command):
    lines = {command: "command"}
    positions = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                lines |= describe(child, f"{command} {name}")
            continue
        parts = [_COUNTS.get(action.nargs, f"{action.nargs} values")]
        parts += ["repeatable"] * isinstance(action, argparse._AppendAction)
        parts += [f"of type {action.type.__name__}"] if action.type in (int, float) else []
        parts += ["from a list"] * (action.choices is not None)
        # Versions of Python disagree on whether a positional that may be empty is required.
        if action.required and action.nargs != "*":
            parts.append("required")
        elif action.default is not argparse.SUPPRESS:
            parts.append(f"default {action.default!r}")
        for flag in action.option_strings or [f"<{positions.index(action) + 1}>"]:
            short = flag in action.option_strings[:-1]
            text = f"same as {action.option_strings[-1]}" if short else ", ".join(parts)
            lines[f"{command} {flag}"] = text
        lines |= {f"{command} {flag}={choice}": "choice" for choice in action.choices or ()}
    return lines


def widens(name, old, new):
    start = old.removesuffix("required")
    return start != old and new.startswith(f"{start}default")


def intrudes(name, old, new):
    return name.rpartition(" ")[0] in old and new[name].endswith("required")


RECORD = Record(
    HERE / "surface" / "commands.txt", lambda: describe(cli._parser(), "roundel"), widens, intrudes
)
