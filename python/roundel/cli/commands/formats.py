"""`roundel formats`: the named schemes, or everything about one scheme."""

import math
from argparse import Namespace

from roundel import Scheme
from roundel.cli import arguments
from roundel.cli.terminal import code_text, print_table, say

_MOST_BITS_LISTED = 6


def register(commands: arguments.Commands) -> None:
    """Add the command."""
    parser = arguments.add_command(
        commands,
        "formats",
        _run,
        summary="list the named formats, or describe one scheme",
        details="Range and precision are those of the element format, before scaling.",
        examples=["", "e4m3", "float:exp=5,man=4,specials=fn", "'codebook:table=(-1,0,0.5,1)'"],
    )
    parser.add_argument(
        "scheme", metavar="SCHEME", nargs="?", help="the scheme to describe: name[:key=value,...]"
    )


def _run(options: Namespace) -> None:
    if options.scheme is not None:
        print_table(("", ""), _facts(Scheme(options.scheme)), "ll")
        return
    headings = ("name", "bits", "precision", "largest", "least", "specials", "group")
    print_table(headings, map(_summary, Scheme.names()), "lrrrrll")
    say()
    say("Bits include a value's share of its scale. Your own schemes work the same way:")
    say("  float:exp=5,man=4   fixed:wl=8,fl=4   int3:group=64   bfp:wl=8,group=16")
    say("  'codebook:table=(-1,-0.25,0,0.25,1),group=64'")


def _summary(name: str) -> tuple[str, ...]:
    scheme = Scheme(name)
    specials = {
        "inf": scheme.inf_code is not None,
        "nan": scheme.nan_code is not None,
        "-0": scheme.has_negative_zero,
    }
    codebook = scheme.kind == "codebook"
    return (
        name,
        f"{scheme.bits_per_value:g}",
        "" if codebook else str(scheme.precision),
        f"{scheme.max:.6g}",
        f"{scheme.min_positive:.6g}" if codebook else _power_or_decimal(scheme.min_positive),
        " ".join(special for special, present in specials.items() if present),
        scheme.group or "",
    )


def _facts(scheme: Scheme) -> list[tuple[str, str]]:
    random = f", with {scheme.random_bits} random bits" if scheme.random_bits else ""
    facts = [
        ("scheme", str(scheme)),
        ("expansion", scheme.expansion),
        ("element", f"{scheme.kind}, {scheme.bits} bits"),
    ]
    if scheme.kind != "codebook":
        facts.append(("precision", f"{scheme.precision} bits"))
    facts += [
        ("range", f"{_decimal(scheme.min)} to {_decimal(scheme.max)}"),
        ("least positive", _both_ways(scheme.min_positive) if scheme.max > 0 else "none"),
    ]
    if scheme.kind == "float":
        facts.append(("least normal", _both_ways(scheme.min_normal)))
    facts += [
        ("infinity", _special(scheme.inf_code, scheme)),
        ("NaN", _special(scheme.nan_code, scheme)),
        ("negative zero", "yes" if scheme.has_negative_zero else "no"),
        ("rounding", scheme.rounding + random),
        ("overflow", scheme.overflow),
        ("scale", scheme.scale or "none"),
    ]
    if scheme.scale_format is not None:
        facts += [
            ("group", str(scheme.group)),
            ("scale format", str(scheme.scale_format)),
        ]
        if scheme.offset_format is not None:
            facts.append(("offset format", str(scheme.offset_format)))
        facts.append(("bits per value", f"{scheme.bits_per_value:g}"))
    if (table := scheme.table) is not None:
        facts.append(("entries by code", " ".join(str(e).removesuffix(".0") for e in table)))
    elif scheme.bits <= _MOST_BITS_LISTED and math.isfinite(scheme.max):
        facts.append(("values", " ".join(map(_decimal, scheme.values().tolist()))))
    return facts


def _special(code: int | None, scheme: Scheme) -> str:
    return "none" if code is None else f"code {code_text(code, scheme.bits)}"


def _decimal(value: float) -> str:
    return repr(value).removesuffix(".0")


def _power_or_decimal(value: float) -> str:
    fraction, exponent = math.frexp(value)
    return f"2^{exponent - 1}" if fraction == 0.5 and value != 1 else _decimal(value)


def _both_ways(value: float) -> str:
    return " = ".join(dict.fromkeys([_power_or_decimal(value), _decimal(value)]))
