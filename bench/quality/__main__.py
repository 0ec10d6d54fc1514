"""KL divergence against bytes, for Roundel's GGUF files and llama.cpp's, all scored by llama.cpp.

llama.cpp's importance matrices come from --calibration. Roundel calibrates on text that the model
writes, and gets as many bytes as one of llama.cpp's files takes. It takes hours on two cores.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bench.quality import chart, runs
from bench.quality.llama_tools import Tools
from bench.quality.texts import manual
from roundel.io import hub

SAME_TYPE, SAME_SIZE = 0.6, 0.7  # The targets, over llama.cpp's KL.


class Setting(NamedTuple):
    """llama.cpp's types, those whose sizes are Roundel's budgets, and Roundel's other options."""

    types: tuple[str, ...]
    budgets: tuple[str, ...]
    options: tuple[str, ...] = ()
    windows: int = 8  # That are scored.


_HALF_THE_TEXT = "--calibration-tokens", "8192"
# In the two small models, most rows are not whole K-quant blocks, and IQ4_XS is hardly larger than
# IQ3_S.
MODELS = {
    "135M": Setting(
        ("Q4_0", "IQ3_S", "Q3_K_M", "IQ4_XS", "Q4_K_S", "Q4_K_M", "Q5_K_S"),
        ("IQ3_S", "Q4_K_S", "Q5_K_S"),
    ),
    "360M": Setting(
        ("Q4_0", "IQ3_S", "IQ4_XS", "Q4_K_S", "Q5_K_S"),
        ("IQ3_S", "Q4_K_S", "Q5_K_S"),
        _HALF_THE_TEXT,
    ),
    "1.7B": Setting(("Q4_0", "IQ3_S", "IQ4_XS"), ("IQ3_S", "IQ4_XS"), _HALF_THE_TEXT, 4),
}


def _point(tools: Tools, label: str, file: Path) -> chart.Point:
    divergences = tuple(tools.divergence(file, text)[0] for text in tools.texts)
    return chart.Point(label, file.stat().st_size, divergences)


def _ours(
    tools: Tools, setting: Setting, sizes: dict[str, int]
) -> Iterator[tuple[str, chart.Point]]:
    """Each with the type that it is compared with."""
    for kind in ("Q4_0", *setting.budgets):
        asked = ("-s", "q4_0") if kind == "Q4_0" else ("--size", sizes[kind])
        file = tools.folder / f"roundel-{kind}.gguf"
        runs.quantize(tools.model, [*asked, "--calibrate", *setting.options], file, tools.threads)
        yield kind, _point(tools, "q4_0" if kind == "Q4_0" else "", file)


def _row(size: str, kind: str, own: chart.Point, peers: dict[str, chart.Point]) -> str:
    rivals = (
        [peers[kind]] if own.label else [p for p in peers.values() if p.size <= peers[kind].size]
    )
    best = [min(p.divergences[at] for p in rivals) for at in range(len(own.divergences))]
    ratios = [ours / theirs for ours, theirs in zip(own.divergences, best, strict=True)]
    target = SAME_TYPE if own.label else SAME_SIZE
    cells = (
        size,
        "`-s q4_0`" if own.label else "`--size`",
        kind,
        f"{own.size / 1e6:.1f}",
        *(", ".join(f"{kl:.4f}" for kl in each) for each in (best, own.divergences)),
        ", ".join(f"{ratio:.2f}" for ratio in ratios),
        f"{target}{'' if max(ratios) <= target else ', missed'}",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    """Print a table, and draw the chart."""
    parser = argparse.ArgumentParser(prog="python -m bench.quality", description=__doc__)
    add = parser.add_argument
    add("--llama-cpp", type=Path, required=True, help="its source, for its converter")
    add("--programs", type=Path, required=True, help="the folder of llama-quantize and the others")
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add("--chart", type=Path, default=Path("build/quality.png"))
    runs.add_options(parser)
    options = parser.parse_args()
    print("| Model | Roundel | llama.cpp | MB | Its KL | Ours | Ratio | Target |")
    print("|---|---|---|--:|--:|--:|--:|---|")
    panels = []
    for size in options.models:
        name, setting = f"SmolLM2-{size}-Instruct", MODELS[size]
        (folder := options.folder / name).mkdir(parents=True, exist_ok=True)
        model = hub.locate(f"HuggingFaceTB/{name}", companions=True)
        texts = {"wikitext": options.test, "manual": manual(options.folder)}
        tools = Tools(
            options.llama_cpp,
            options.programs,
            options.threads,
            model,
            folder,
            texts,
            setting.windows,
        )
        peers = {
            k: _point(tools, k, tools.quantized(k, options.calibration)) for k in setting.types
        }
        ours = []
        for kind, point in _ours(tools, setting, {kind: p.size for kind, p in peers.items()}):
            print(_row(size, kind, point, peers), flush=True)
            ours.append(point)
        panels.append(chart.Panel(name, ours, list(peers.values())))
    chart.draw(options.chart, panels)


if __name__ == "__main__":
    main()
