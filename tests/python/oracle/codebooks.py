"""The named codebooks."""

import numpy as np

from .formats import Codebook, Recipe

CODEBOOK_MODES = ("nearest", "nearest_away", "toward_zero", "up", "down", "stochastic")


def _cell_centres(cells):
    """Of equal cells of [0.1, 1]. Each edge is one fused multiply-add from the nearer end."""
    start, k = np.float32(0.1), np.arange(cells + 1)
    step = float((1 - start) / np.float32(cells))
    edges = np.float32(np.where(k < (cells + 1) // 2, start + step * k, 1 - step * (cells - k)))
    return (edges[:-1] + edges[1:]) / 2


def _dynamic(signed):
    decades = [_cell_centres(2 ** (i + 1 - signed)) * np.float32(10 ** (i - 6)) for i in range(7)]
    sizes = np.concatenate(decades)
    return np.sort(np.concatenate([sizes, -sizes if signed else [], [0, 1]]))


_NF4 = """BF800000 BF3239B1 BF066B30 BECA32A0 BE91A24D BE3D353F BDBA7871 00000000
          3DA2FAFF 3E24CAE3 3E7C04DD 3EAD033A 3EE1A4B8 3F1007AB 3F3913B3 3F800000"""
_FP4 = np.array([0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4])


def _in_blocks(entries, size):
    return Recipe(Codebook.of(entries), scale="absmax", group=f"flat{size}")


CODEBOOKS = {
    "dynamic8": _in_blocks(_dynamic(signed=True), 256),
    "udynamic8": _in_blocks(_dynamic(signed=False), 256),
    "nf4": _in_blocks(np.frombuffer(bytes.fromhex(_NF4), ">f4"), 64),
    "bnb_fp4": _in_blocks([*_FP4, *-_FP4], 64),
}
