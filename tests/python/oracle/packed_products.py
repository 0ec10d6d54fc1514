"""The formulas of docs/reference/matmul.md, on the oracle's own quantized matrices."""

import numpy as np

from .elements import quiet
from .formats import NAMED, PRESETS, Integer
from .layout import group_numbers
from .precision import narrow, widen
from .products import _add_to_odd

BLOCK = 32
GGUF_BLOCKS = "q4_1", "q5_0", "q5_1", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"


def _groups(parts):
    group = parts.recipe.group if parts.recipe.computed else "tensor"
    return group_numbers(parts.shape, group)[0].reshape(parts.shape)


def _is_integer(parts):
    element = parts.recipe.element
    if parts.offsets is not None:
        return False
    return element == NAMED["e2m1"].element or (isinstance(element, Integer) and element.bits <= 8)


def _has_one_scale_for(parts, length):
    groups = _groups(parts)
    return (groups == groups[:, np.arange(groups.shape[1]) // length * length]).all()


def _steps(parts):
    """`q` and `s` of each value."""
    groups, step = _groups(parts), parts.recipe.element.least
    zeros = 0 if parts.zero_points is None else parts.zero_points.ravel()[groups]
    scales = np.ones(1, np.float32) if parts.scales is None else parts.scales.ravel()
    levels = parts.elements.reshape(parts.shape) / step - zeros
    return levels.astype(np.int64), scales[groups] * np.float32(step)


def _is_in_gguf_blocks(w):
    return w.shape[1] % BLOCK == 0 and any(w.recipe == PRESETS[name] for name in GGUF_BLOCKS)


def kind_of(x, w):
    if not (_is_integer(x) and (_is_integer(w) or _is_in_gguf_blocks(w))):
        return "float"
    if _is_integer(w) and all(_has_one_scale_for(parts, parts.shape[1]) for parts in (x, w)):
        return "integer"
    offset = x.zero_points is not None or x.recipe.element.max_code > 127
    in_blocks = _has_one_scale_for(x, BLOCK) and (
        _has_one_scale_for(w, BLOCK) or _is_in_gguf_blocks(w)
    )
    return "block" if in_blocks and not offset else "float"


def exact_sums(x, w):
    return _steps(x)[0] @ _steps(w)[0].T


def _terms(x, w, length):
    (q_x, s_x), (q_w, s_w) = _steps(x), _steps(w)
    for k in range(0, x.shape[1], length):
        exact = q_x[:, k : k + length] @ q_w[:, k : k + length].T
        yield widen(exact).astype(np.float32) * s_w[:, k] * s_x[:, k, None]


def _add_product(total, a, b):
    """A fused multiply-add."""
    return _add_to_odd(widen(total), widen(a) * widen(b)).astype(np.float32)


def _gguf_terms(x, w):
    (q_x, s_x), (q_w, s_w), length = _steps(x), _steps(w), int(w.recipe.group)
    for start in range(0, x.shape[1], BLOCK):
        term = np.zeros((x.shape[0], w.shape[0]), np.float32)
        for k in range(start, start + BLOCK, length):
            a, b = q_x[:, k : k + length], q_w[:, k : k + length]
            term = _add_product(term, a @ b.T, s_w[:, k])
            if w.offsets is not None:
                term = _add_product(term, -a.sum(1, keepdims=True), w.offsets[:, k // length])
        yield term * s_x[:, start, None]


@quiet
def sums(x, w):
    """The float32 sums of a product with quantized activations."""
    kind = kind_of(x, w)
    if kind == "integer":
        return next(_terms(x, w, x.shape[1]))
    total = np.zeros((x.shape[0], w.shape[0]), np.float32)
    if kind == "block":
        return sum(_gguf_terms(x, w) if _is_in_gguf_blocks(w) else _terms(x, w, BLOCK), total)
    a, b = (widen(parts.values(np.dtype(np.float32))) for parts in (x, w))
    for k in range(x.shape[1]):
        total = _add_product(total, a[:, k, None], b[:, k])
    return total


@quiet
def finish(total, dtype, bias=None, function=None):
    """The result that has these float32 sums."""
    y = total if bias is None else total + bias.astype(np.float32)
    if function is not None:
        y = np.where(y <= 0, 0, np.minimum(y, 6 if function == "relu6" else np.inf))
    return narrow(widen(y), dtype)
