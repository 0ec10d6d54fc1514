"""llama.cpp's ggml, through ctypes, from the folder of shared libraries that GGML_LIBRARIES names.

Each call computes a graph of one node on ggml's CPU backend, into memory that it keeps.
"""

import ctypes
import functools
import os
import weakref
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import roundel
from bench.agreement import Array, Check
from bench.model import BenchError, Call
from bench.peers.matmul import Maker, Matmul

NAME, REPACKED = NAMES = ("ggml", "ggml repacked")
VARIABLE = "GGML_LIBRARIES"

_TYPES = {
    **{"float32": 0, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "mxfp4": 39},
    **{f"q{bits}_k": 8 + bits for bits in range(2, 7)},
    **{"iq4_nl": 20, "iq4_xs": 23},
}
_ENCODED = ("q4_0", "q8_0", "mxfp4")
_FEATURES = ("sse3", "avx2", "avx_vnni", "avx512", "avx512_vnni", "amx_int8", "neon", "dotprod")
_CONTEXT_BYTES = 4096  # Three tensors' descriptions and their graph.
_GRAPH_SIZE = 4


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ggml_version": (c_char_p,),
    "ggml_init": (c_void_p, _InitParams),
    "ggml_free": (None, c_void_p),
    "ggml_row_size": (c_size_t, c_int, c_int64),
    "ggml_new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "ggml_cast": (c_void_p, c_void_p, c_void_p, c_int),
    "ggml_mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "ggml_new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_threadpool_params_init": (None, c_void_p, c_int),
    "ggml_threadpool_new": (c_void_p, c_void_p),
    "ggml_backend_cpu_init": (c_void_p,),
    "ggml_backend_cpu_reg": (c_void_p,),
    "ggml_backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "ggml_backend_cpu_set_threadpool": (None, c_void_p, c_void_p),
    "ggml_backend_cpu_buffer_type": (c_void_p,),
    "ggml_backend_cpu_buffer_from_ptr": (c_void_p, c_void_p, c_size_t),
    "ggml_backend_get_device": (c_void_p, c_void_p),
    "ggml_backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "ggml_backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "ggml_backend_buffer_free": (None, c_void_p),
    "ggml_backend_tensor_alloc": (c_int, c_void_p, c_void_p, c_void_p),
    "ggml_backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "ggml_backend_supports_op": (c_bool, c_void_p, c_void_p),
    "ggml_backend_graph_compute": (c_int, c_void_p, c_void_p),
    **{f"dequantize_row_{kind}": (None, c_void_p, c_void_p, c_int64) for kind in _ENCODED},
}
SILENCE = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)


def is_present() -> bool:
    return bool(os.environ.get(VARIABLE))


def describe() -> str:
    """Its version and the instructions that it was built for, which decide its speed."""
    if not is_present():
        return "absent"
    return f"{_library().ggml_version().decode()} ({' '.join(_features()) or 'no vectors'})"


def caveat() -> str | None:
    """What a reader must know if ggml's figures are missing, or are not its best."""
    advice = "run `make bench LLAMA_CPP=FOLDER`, with llama.cpp's source, to build it for this CPU"
    if not is_present():
        return f"ggml is absent, so no ratio or target counts it: {advice}."
    wanted = {"avx2", "avx512", "neon"} & set(roundel.backends())
    if lacking := sorted(wanted - set(_features())):
        return f"This ggml was built without {' and '.join(lacking)}, which slows it: {advice}."
    return None


def _features() -> list[str]:
    return [name for name in _FEATURES if getattr(_library(), f"ggml_cpu_has_{name}")()]


def load(path: Path, signatures: dict[str, tuple[Any, ...]]) -> Any:
    """A library of llama.cpp's, with the type of each function's result and then its arguments."""
    try:
        library = ctypes.CDLL(str(path))
        for name, (result, *arguments) in signatures.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise BenchError(f"{path} cannot be used: {error}") from error
    return library


@functools.cache
def _library() -> Any:
    """The CPU backend, through which the base library's functions are found too.

    Of a build with one for each kind of processor, it is the one that ggml itself scores highest.
    """
    folder = Path(os.environ[VARIABLE]).resolve()
    paths = [*folder.glob("libggml-cpu*.so"), *folder.parent.glob("bin/libggml-cpu*.so")]
    if not paths:
        raise BenchError(f"{VARIABLE} is {folder}, which must hold libggml-cpu*.so but does not")
    load(folder / "libggml-base.so", {})
    best = max(paths, key=lambda path: getattr(load(path, {}), "ggml_backend_score", int)())
    library = load(best, _SIGNATURES)
    library.ggml_log_set(SILENCE, None)  # It logs each tensor that it repacks.
    return library


@functools.cache
def _backend() -> int:
    """With as many threads as torch, in a pool that lasts, as llama.cpp has it."""
    ggml, threads = _library(), torch.get_num_threads()
    backend: int = ggml.ggml_backend_cpu_init()
    parameters = ctypes.create_string_buffer(4096)  # More than a ggml_threadpool_params.
    ggml.ggml_threadpool_params_init(parameters, threads)
    ggml.ggml_backend_cpu_set_threadpool(backend, ggml.ggml_threadpool_new(parameters))
    ggml.ggml_backend_cpu_set_n_threads(backend, threads)
    return backend


class _Graph:
    """A context, which owns its buffers and keeps the torch tensors that it was lent."""

    def __init__(self) -> None:
        self.context = _library().ggml_init(_InitParams(_CONTEXT_BYTES, None, True))
        self._lent: list[Tensor] = []
        weakref.finalize(self, _library().ggml_free, self.context)

    def matrix(self, kind: str, shape: tuple[int, ...]) -> int:
        return int(_library().ggml_new_tensor_2d(self.context, _TYPES[kind], *reversed(shape)))

    def allocate(self, buffer_type: int) -> None:
        """Gives memory to the tensors made so far."""
        self._own(_library().ggml_backend_alloc_ctx_tensors_from_buft(self.context, buffer_type))

    def lend(self, tensor: int, memory: Tensor) -> int:
        buffer = _library().ggml_backend_cpu_buffer_from_ptr(memory.data_ptr(), memory.nbytes)
        _library().ggml_backend_tensor_alloc(self._own(buffer), tensor, memory.data_ptr())
        self._lent.append(memory)
        return tensor

    def call(self, node: int, out: Tensor) -> Call:
        ggml, backend = _library(), _backend()
        graph = ggml.ggml_new_graph_custom(self.context, _GRAPH_SIZE, False)
        ggml.ggml_build_forward_expand(graph, self.lend(node, out))
        compute = ggml.ggml_backend_graph_compute

        def run() -> Tensor:
            compute(backend, graph)
            return self._lent[-1]

        return run

    def _own(self, buffer: int) -> int:
        weakref.finalize(self, _library().ggml_backend_buffer_free, buffer)
        return buffer


def encoder(kind: str, x: Tensor) -> Call:
    """Gives the bytes of the blocks."""
    ggml, graph = _library(), _Graph()
    source = graph.lend(graph.matrix("float32", x.shape), x)
    out = torch.zeros(len(x), ggml.ggml_row_size(_TYPES[kind], x.shape[1]), dtype=torch.uint8)
    return graph.call(ggml.ggml_cast(graph.context, source, _TYPES[kind]), out)


def same_blocks(kind: str) -> Check:
    """Its blocks, as it decodes them, hold Roundel's values in all but 1 place in 10,000.

    It breaks ties its own way, and its x86 Q8_0 takes another reciprocal. That moves a quotient of
    up to 127 by a few parts in 2^24, and so fewer than 1 in 30,000 over a midpoint.
    """

    def check(x: Array, ours: roundel.Quantized, theirs: Tensor) -> str | None:
        values = np.empty_like(x)
        getattr(_library(), f"dequantize_row_{kind}")(theirs.data_ptr(), values.ctypes.data, x.size)
        wrong = np.count_nonzero(values != ours.dequantize().numpy())
        return f"{wrong} of {x.size} values differ" if wrong > x.size / 10_000 else None

    return check


def matmuls(kind: str, w: roundel.Quantized) -> dict[str, Maker]:
    """mul_mat, which quantizes activations to Q8_0: on plain blocks, and repacked if it can be."""
    if not is_present():
        return {}
    ggml, blocks = _library(), w.to_layout("gguf").data

    @functools.cache
    def memory(rows: int) -> tuple[Tensor, Tensor]:
        """Shared by all copies of the weights, so that it stays in cache."""
        return torch.zeros(rows, w.shape[1]), torch.zeros(rows, w.shape[0])

    def nodes(graph: _Graph, buffer_type: int, x: Tensor) -> tuple[int, int]:
        weights = graph.matrix(kind, w.shape)
        graph.allocate(buffer_type)
        source = graph.lend(graph.matrix("float32", x.shape), x)
        return weights, ggml.ggml_mul_mat(graph.context, weights, source)

    def supports(buffer_type: int) -> bool:
        graph = _Graph()
        _, node = nodes(graph, buffer_type, memory(1)[0])
        return bool(ggml.ggml_backend_supports_op(_backend(), node))

    def matmul(buffer_type: int, values: Array) -> Call:
        graph, (x, out) = _Graph(), memory(len(values))
        weights, node = nodes(graph, buffer_type, x.copy_(torch.from_numpy(values)))
        ggml.ggml_backend_tensor_set(weights, blocks.ctypes.data, 0, blocks.nbytes)
        return graph.call(node, out)

    def maker(buffer_type: int) -> Callable[[], Matmul]:
        return lambda: functools.partial(matmul, buffer_type)

    makers = {NAME: maker(ggml.ggml_backend_cpu_buffer_type())}
    if repacking := next(filter(supports, _extra_buffer_types()), None):
        makers[REPACKED] = maker(repacking)
    return makers


def _extra_buffer_types() -> list[int]:
    """Those that repack weights, in the order in which llama.cpp tries them."""
    ggml = _library()
    address = ggml.ggml_backend_reg_get_proc_address(
        ggml.ggml_backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts"
    )
    listed = ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address)
    return list(iter(iter(listed(ggml.ggml_backend_get_device(_backend()))).__next__, None))
