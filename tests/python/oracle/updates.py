"""One optimizer step, by docs/reference/update-rules.md."""

import math
from dataclasses import dataclass, replace

import numpy as np

from .elements import quiet
from .formats import NAMED
from .layout import group_numbers
from .philox import draw
from .precision import BFLOAT16, narrow, widen
from .schemes import quantize

single = np.float32


@dataclass(frozen=True)
class Optimizer:
    """The fields of `rdl_optimizer`."""

    rule: str
    learning_rate: float = 0.0
    beta1: float = 0.0
    beta2: float = 0.0
    beta3: float = 0.0
    epsilon: float = 0.0
    weight_decay: float = 0.0
    dampening: float = 0.0
    learning_rate_decay: float = 0.0
    alpha: float = 0.0
    alpha_warmup: float = 0.0
    beta3_warmup: float = 0.0
    trust_coefficient: float = 0.0
    max_update_ratio: float = 0.0
    seed: int = 0
    decoupled_decay: bool = False
    nesterov: bool = False
    maximize: bool = False
    stochastic_weights: bool = False

    def but(self, **changes):
        return replace(self, **changes)

    @property
    def states(self):
        """The names of the states that the rule keeps."""
        always_has_momentum = self.rule in ("adam", "lamb", "ademamix", "lion")
        kept = {
            "momentum": always_has_momentum or self.beta1 != 0,
            "second_moment": self.rule not in ("sgd", "lars", "lion"),
            "slow_momentum": self.rule == "ademamix",
        }
        return [name for name in kept if kept[name]]


def power(base, exponent):
    result = 1.0
    for digit in reversed(f"{exponent:b}"):
        result *= base if digit == "1" else 1.0
        base *= base
    return result


def norm(x):
    squares = np.where(np.isfinite(x), widen(x), 0) ** 2
    sums = np.pad(squares, (0, 16384 - x.size % 16384)).reshape(-1, 8, 128, 16).swapaxes(2, 3)
    while sums.ndim:
        sums = np.cumsum(sums, axis=-1)[..., -1]  # In order, which `sum` is not.
    return math.sqrt(sums)


def _average(beta, old, new):
    return single(beta) * old + single(1 - beta) * new


def _second_moment(o, v, g):
    return single(o.beta2) * v + single(1 - o.beta2) * g * g


def _correction(o, t):
    return 1 / (1 - power(o.beta1, t))


def _moments(o, t, g, momentum, second_moment):
    m, v = _average(o.beta1, momentum, g), _second_moment(o, second_moment, g)
    d = np.sqrt(v) * single(1 / math.sqrt(1 - power(o.beta2, t))) + single(o.epsilon)
    return m, v, d


# Each rule returns its direction, then its new states in the order of `Optimizer.states`.


def _adam(o, t, w, g, momentum, second_moment):
    m, v, d = _moments(o, t, g, momentum, second_moment)
    return m / d, m, v


def _lamb(o, t, w, g, momentum, second_moment):
    m, v, d = _moments(o, t, g, momentum, second_moment)
    return single(_correction(o, t)) * m / d + single(o.weight_decay) * w, m, v


def _ademamix(o, t, w, g, momentum, second_moment, slow_momentum):
    a = t * o.alpha / o.alpha_warmup if t < o.alpha_warmup else o.alpha
    b = o.beta3
    if t < o.beta3_warmup:
        r, first, last = t / o.beta3_warmup, math.log(o.beta1), math.log(o.beta3)
        b = min(b, math.exp(first * last / ((1 - r) * last + r * first)))
    m, v, d = _moments(o, t, g, momentum, second_moment)
    n = _average(b, slow_momentum, g)
    return (single(_correction(o, t)) * m + single(a) * n) / d, m, v, n


def _lion(o, t, w, g, momentum):
    return np.sign(_average(o.beta1, momentum, g)) + single(0), _average(o.beta2, momentum, g)


def _sgd(o, t, w, g, momentum=None):
    if momentum is None:
        return (g,)
    old, new = (0, 1) if t == 1 else (o.beta1, 1 - o.dampening)
    m = single(old) * momentum + single(new) * g
    return g + single(o.beta1) * m if o.nesterov else m, m


def _rmsprop(o, t, w, g, second_moment, momentum=None):
    v = _second_moment(o, second_moment, g)
    q = g / (np.sqrt(v) + single(o.epsilon))
    if momentum is None:
        return q, v
    m = single(o.beta1) * momentum + q
    return m, m, v


def _adagrad(o, t, w, g, second_moment):
    v = second_moment + g * g
    return g / (np.sqrt(v) + single(o.epsilon)), v


RULES = {
    "sgd": _sgd,
    "adam": _adam,
    "lion": _lion,
    "rmsprop": _rmsprop,
    "adagrad": _adagrad,
    "ademamix": _ademamix,
    "lamb": _lamb,
    "lars": _sgd,
}


def _gradient(o, w, gradient):
    g = -gradient if o.maximize else gradient
    if o.weight_decay and not o.decoupled_decay and o.rule != "lamb":
        g = g + single(o.weight_decay) * w
    if o.rule == "lars" and (size := norm(w)) and (slope := norm(gradient)):
        g = single(o.trust_coefficient * size / (slope + o.weight_decay * size + o.epsilon)) * g
    return g


def _rate(o, t):
    if o.rule == "adam":
        return o.learning_rate * _correction(o, t)
    return o.learning_rate / (1 + (t - 1) * o.learning_rate_decay)


def _trust(o, w, u):
    if not (o.rule == "lamb" or o.max_update_ratio) or not (length := norm(u)):
        return 1.0
    if o.rule == "lamb":
        return norm(w) / length or 1.0
    return min(o.max_update_ratio * norm(w) / length, 1.0)


@quiet
def advance(o, t, w, gradient, states):
    """The new weights and states of float32 vectors, before any is skipped or stored."""
    u, *new = RULES[o.rule](o, t, w, _gradient(o, w, gradient), **states)
    decay = 1 - o.learning_rate * o.weight_decay if o.decoupled_decay else 1
    moved = w * single(decay) - single(_rate(o, t) * _trust(o, w, u)) * u
    return moved, dict(zip(o.states, new, strict=True))


def draw_for_step(count, bits, offset, **stream):
    rows, places = np.divmod(np.arange(count, dtype=np.uint64) + np.uint64(offset), 2048)
    rows, which = np.unique(rows, return_inverse=True)
    by_row = np.array([draw(1, bits, offset=2048 + int(row), **stream)[0] for row in rows], int)
    return (draw(2048, bits, **stream)[places] + by_row[which]) % 2**bits


def store(recipe, values, second_moment=False, **stream):
    """A state. Rounding is monotonic, so raising a quotient is the same as raising its result."""
    parts = quantize(recipe.but(overflow="saturate"), values, **stream)
    if second_moment:
        least = recipe.element.least
        if parts.zero_points is not None:
            numbers, _ = group_numbers(values.shape, recipe.group)
            least = least + parts.zero_points.ravel()[numbers]
        parts.elements = np.where(values > 0, np.maximum(parts.elements, least), parts.elements)
    return parts


def _store_weight(o, values, dtype, **stream):
    if dtype == single or not o.stochastic_weights:
        return narrow(widen(values), dtype)
    recipe = NAMED["bf16" if dtype == BFLOAT16 else "fp16"].but(rounding="stochastic")
    return quantize(recipe, values, **stream).values(dtype)


@quiet
def step(o, weight, gradient, states, t, key=0, offset=0):
    """The new weight, the new states (`Parts` by name) and the number of values skipped."""
    w = weight.astype(single).ravel()
    old = {name: parts.values(single) for name, parts in states.items()}
    moved, new = advance(o, t, w, gradient.astype(single).ravel(), old)
    good = np.isfinite(moved)
    if o.rule == "lion":
        moved = np.where(good & ~np.isfinite(new["momentum"]), single(np.nan), moved)
    for values in new.values():
        good &= np.isfinite(values)

    stream = {"seed": o.seed, "stream": (t * 2**32 + key) % 2**64, "offset": offset}
    stream["draw"] = draw_for_step
    stored = {
        name: store(
            states[name].recipe,
            np.where(good, values, old[name]),
            name == "second_moment",
            **stream,
        )
        for name, values in new.items()
    }
    moved = _store_weight(o, moved, weight.dtype, **stream)
    return moved.reshape(weight.shape), stored, int((~good).sum())
