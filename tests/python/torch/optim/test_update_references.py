"""With float32 state, a step agrees with torch.optim and with the papers' formulas in float64.

Each step starts from the reference's weights and states. A sum may cancel, so errors are counted in
ulps of the *size* of a result: what it would be if all its terms had one sign.
"""

import numpy as np
import pytest
import torch

from oracle.formats import NAMED
from oracle.updates import advance
from support.update_cases import VARIANTS, Twin, engine_step, spread

ULPS = 8  # The bound that docs/reference/update-rules.md states.
SIZE, STEPS = 4099, 8
TORCH_KEYS = {
    "momentum": ("exp_avg", "momentum_buffer"),
    "second_moment": ("exp_avg_sq", "square_avg", "sum"),
}


def gradient_for(rng, o, w):
    """Coupled decay must not cancel it: dividing by what is left would magnify any difference."""
    g = spread(rng, w.size)
    coupled = o.weight_decay and not o.decoupled_decay
    return np.copysign(g, -w if o.maximize else w) if coupled else g


def library_step(o, t, w, g, states):
    twin = Twin(o, w, (NAMED["fp32"],) * 2, step=t)
    for name, values in states.items():
        twin.set_state(name, NAMED["fp32"], values)
    assert engine_step(o, [twin.parameter(torch.from_numpy(g))]) == 0
    new = {name: state.codes.numpy().view(np.float32) for name, state in twin.states.items()}
    return twin.tensor.numpy(), new


def ulps(actual, expected, size):
    return np.max(np.abs(actual.astype(np.float64) - expected) / np.spacing(size))


def check(o, t, w, g, states, expected_weight, expected_states):
    weight, new = library_step(o, t, w, g, states)
    upward = o.but(maximize=False, learning_rate=-o.learning_rate)
    size, sizes = advance(upward, t, abs(w), abs(g), {name: abs(states[name]) for name in states})
    assert ulps(weight, expected_weight, size) <= ULPS
    for name in states:
        assert ulps(new[name], expected_states[name], sizes[name]) <= ULPS, name


def torch_optimizer(o, parameter, **implementation):
    shared = {"lr": o.learning_rate, "weight_decay": o.weight_decay, "maximize": o.maximize}
    kind, own = {
        "sgd": ("SGD", {"momentum": o.beta1, "dampening": o.dampening, "nesterov": o.nesterov}),
        "adam": ("Adam", {"betas": (o.beta1, o.beta2), "eps": o.epsilon}),
        "rmsprop": ("RMSprop", {"alpha": o.beta2, "momentum": o.beta1, "eps": o.epsilon}),
        "adagrad": ("Adagrad", {"lr_decay": o.learning_rate_decay, "eps": o.epsilon}),
    }[o.rule]
    kind = "AdamW" if o.decoupled_decay else kind
    return getattr(torch.optim, kind)([parameter], **shared, **own, **implementation)


def torch_states(o, state):
    zeros = torch.zeros(SIZE)
    return {
        name: next((state[key] for key in TORCH_KEYS[name] if key in state), zeros).numpy().copy()
        for name in o.states
    }


def _in_torch():
    for name, o in VARIANTS.items():
        if o.rule not in ("sgd", "adam", "rmsprop", "adagrad") or o.max_update_ratio:
            continue
        if o.rule == "adam" or not o.decoupled_decay:
            yield name, "foreach", False
            yield name, "foreach" if o.rule == "rmsprop" else "fused", True


@pytest.mark.parametrize(("variant", "option", "value"), list(_in_torch()))
def test_torch_agrees(rng, variant, option, value):
    o, parameter = VARIANTS[variant], torch.from_numpy(spread(rng, SIZE))
    reference = torch_optimizer(o, parameter, **{option: value})
    for t in range(1, STEPS + 1):
        w, states = parameter.numpy().copy(), torch_states(o, reference.state[parameter])
        g = gradient_for(rng, o, w)
        parameter.grad = torch.from_numpy(g.copy())
        reference.step()
        check(o, t, w, g, states, parameter.numpy(), torch_states(o, reference.state[parameter]))


def lion(o, t, w, g, momentum):
    """Chen et al., "Symbolic Discovery of Optimization Algorithms" (2023)."""
    update = np.sign(momentum + (1 - o.beta1) * (g - momentum))
    momentum = momentum + (1 - o.beta2) * (g - momentum)
    return w - o.learning_rate * (update + o.weight_decay * w), momentum


def _adam_moments(o, t, g, m, v):
    m, v = m + (1 - o.beta1) * (g - m), v + (1 - o.beta2) * (g**2 - v)
    return m, v, m / (1 - o.beta1**t), np.sqrt(v / (1 - o.beta2**t)) + o.epsilon


def ademamix(o, t, w, g, momentum, second_moment, slow_momentum):
    """Pagliardini et al., "The AdEMAMix Optimizer" (2024): the half-life warms up linearly."""
    alpha = np.interp(t, [0, o.alpha_warmup], [0, o.alpha])
    half_life = np.interp(t, [0, o.beta3_warmup], -1 / np.log2([o.beta1, o.beta3]))
    slow = slow_momentum + (1 - 0.5 ** (1 / half_life)) * (g - slow_momentum)
    m, v, mean, deviation = _adam_moments(o, t, g, momentum, second_moment)
    update = (mean + alpha * slow) / deviation + o.weight_decay * w
    return w - o.learning_rate * update, m, v, slow


def lamb(o, t, w, g, momentum, second_moment):
    """You et al., "Large Batch Optimization for Deep Learning" (2020)."""
    m, v, mean, deviation = _adam_moments(o, t, g, momentum, second_moment)
    update = mean / deviation + o.weight_decay * w
    return w - o.learning_rate * np.linalg.norm(w) * update / np.linalg.norm(update), m, v


def lars(o, t, w, g, momentum):
    """You et al., "Large Batch Training of Convolutional Networks" (2017), at a constant rate."""
    size = np.linalg.norm(w)
    local_rate = (
        o.trust_coefficient * size / (np.linalg.norm(g) + o.weight_decay * size + o.epsilon)
    )
    momentum = o.beta1 * momentum + local_rate * (g + o.weight_decay * w)
    return w - o.learning_rate * momentum, momentum


@pytest.mark.parametrize("weight_decay", [0.0, 0.07])
@pytest.mark.parametrize(
    ("reference", "variant"),
    [
        (lion, "lion, plain"),
        (ademamix, "ademamix, plain"),
        (ademamix, "ademamix, warming"),
        (lamb, "lamb, plain"),
        (lars, "lars, plain"),
    ],
)
def test_the_papers_agree(rng, reference, variant, weight_decay):
    decoupled = reference in (lion, ademamix)
    o = VARIANTS[variant].but(weight_decay=weight_decay, decoupled_decay=decoupled)
    w, states = spread(rng, SIZE), dict.fromkeys(o.states, np.zeros(SIZE, np.float32))
    for t in range(1, STEPS + 1):
        g = spread(rng, SIZE)
        weight, *new = reference(o, t, *np.float64([w, g, *states.values()]))
        check(o, t, w, g, states, weight, dict(zip(states, new, strict=True)))
        w, states = np.float32(weight), dict(zip(states, np.float32(new), strict=True))
