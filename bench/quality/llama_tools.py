"""llama.cpp's own programs: its converter, its quantizer and its measure of KL.

Each result stays in a folder, so a run that is stopped goes on where it was.
"""

import re
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

CONTEXT = 512
IMATRIX_WINDOWS = 16


@dataclass(frozen=True)
class Tools:
    """For one model, whose files go to `folder`."""

    source: Path
    programs: Path
    threads: int
    model: Path
    folder: Path
    texts: Mapping[str, Path]
    windows: int  # Of each text. It scores the second half of each.

    def _make(self, name: str, *command: object) -> Path:
        """Run `command`, with the path to write in place of None, unless that was done."""
        if not (path := self.folder / name).exists():
            partial = path.with_stem("partial-" + path.stem)
            words = [str(partial if word is None else word) for word in command]
            done = subprocess.run(words, capture_output=True, check=False)
            if done.returncode:
                raise RuntimeError(f"{words[0]} failed: {done.stderr.decode()[-2000:]}")
            if None not in command:
                partial.write_bytes(done.stdout + done.stderr)
            partial.rename(path)
        return path

    def _reading(self, program: str, file: Path, text: Path, windows: int) -> list[object]:
        sizes = "-c", CONTEXT, "-b", CONTEXT, "--chunks", windows, "-t", self.threads
        return [self.programs / program, "-m", file, "-f", text, *sizes]

    def floats(self) -> Path:
        """The model in float16."""
        converter = sys.executable, self.source / "convert_hf_to_gguf.py"
        return self._make("F16.gguf", *converter, self.model, "--outtype", "f16", "--outfile", None)

    def quantized(self, kind: str, calibration: Path) -> Path:
        """The model in one of its types, with an importance matrix."""
        reading = self._reading("llama-imatrix", self.floats(), calibration, IMATRIX_WINDOWS)
        imatrix = self._make("imatrix.gguf", *reading, "--no-ppl", "-o", None)
        # Roundel's `-s q4_0` has this head, so the two files then take the same bytes.
        head = ("--token-embedding-type", "q8_0") if kind == "Q4_0" else ()
        quantizer = self.programs / "llama-quantize", "--imatrix", imatrix, *head
        return self._make(f"{kind}.gguf", *quantizer, self.floats(), None, kind, self.threads)

    def divergence(self, file: Path, text: str) -> tuple[float, float]:
        """The mean KL of `file` from the float model, and its standard error."""
        of_floats, of_file = (
            self._reading("llama-perplexity", each, self.texts[text], self.windows)
            for each in (self.floats(), file)
        )
        base = self._make(f"{text}.logits", *of_floats, "--kl-divergence-base", None)
        asked = "--kl-divergence-base", base, "--kl-divergence"
        log = self._make(f"{file.stem}.{text}.log", *of_file, *asked).read_text()
        ((mean, error),) = re.findall(r"Mean\s+KLD:\s+(\S+) ±\s+(\S+)", log)
        return float(mean), float(error)
