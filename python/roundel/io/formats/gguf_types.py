"""ggml's tensor types, and the schemes that they hold."""

from functools import cache
from typing import NamedTuple

from roundel._scheme import Scheme
from roundel._text import abridged


class _Type(NamedTuple):
    """What a ggml type is read as, and the `general.file_type` of a file that is mostly of it."""

    form: str  # A scheme for a type with blocks, and else a dtype.
    file_type: str | None = None


@cache
def block_types() -> dict[str, _Type]:
    """The presets that the library's table of block layouts names."""
    names = [name for name in Scheme.names() if Scheme(name)._fields.gguf_type == name]
    file_types = {"mxfp4": "MOSTLY_MXFP4_MOE"} | {f"q{n}_k": f"MOSTLY_Q{n}_K_S" for n in (3, 4, 5)}
    return {
        name.upper(): _Type(name, file_types.get(name, f"MOSTLY_{name.upper()}")) for name in names
    }


# A type that is neither here nor a block type is decoded by the gguf package, and copied as it is.
PLAIN_TYPES = {
    "F32": _Type("float32", "ALL_F32"),
    "F16": _Type("float16", "MOSTLY_F16"),
    "BF16": _Type("bfloat16", "MOSTLY_BF16"),
    "F64": _Type("float64"),
    **{f"I{bits}": _Type(f"int{bits}") for bits in (8, 16, 32, 64)},
}
_FLOAT_SCHEMES = {Scheme("fp16"): "F16", Scheme("bf16"): "BF16"}
# For each type with blocks of 256, the smallest with blocks of 32 that is about as precise or more.
_SHORTER_BLOCKS = {
    **dict.fromkeys(("Q2_K", "Q3_K", "IQ4_XS"), "iq4_nl"),
    **{"Q4_K": "q5_0", "Q5_K": "q5_1", "Q6_K": "q8_0"},
}


def _find(scheme: Scheme) -> str | None:
    return (scheme._fields.gguf_type or "").upper() or _FLOAT_SCHEMES.get(scheme)


def type_of(scheme: Scheme) -> str:
    """Name the ggml type whose values decode as those of `scheme` do."""
    if (kind := _find(scheme)) is None:
        *others, last = *(row.form for row in block_types().values()), *map(str, _FLOAT_SCHEMES)
        choices = f"{', '.join(others)} or {last}"
        raise ValueError(f"a GGUF file cannot hold {abridged(scheme)}; use {choices}")
    return kind


def holds(scheme: Scheme, row: int) -> bool:
    """Whether a file can hold rows of this length under `scheme`."""
    import gguf

    if (kind := _find(scheme)) is None:
        return False
    return row % gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0] == 0


def schemes_for(row: int) -> list[Scheme]:
    """The block types that rows of this length allow, from the fewest bits up."""
    schemes = (Scheme(each.form) for each in block_types().values())
    return sorted((s for s in schemes if holds(s, row)), key=lambda s: s.bits_per_value)


def inputs_of(scheme: Scheme) -> Scheme | None:
    """What llama.cpp rounds a layer's inputs to on the CPU, for weights of this type."""
    import gguf

    block = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_of(scheme)]][0]
    return Scheme(f"int8:group={block}") if block > 1 else None


def nearest(scheme: Scheme, row: int) -> Scheme:
    """`scheme` if a file can hold such rows under it, and else the nearest that is no coarser."""
    if holds(scheme, row):
        return scheme
    shorter = Scheme(_SHORTER_BLOCKS.get(_find(scheme) or "", "fp16"))
    return shorter if holds(shorter, row) else Scheme("fp16")
