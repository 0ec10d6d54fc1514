"""The update rules of bitsandbytes, as settings of the engine."""

import math
from collections.abc import Mapping
from typing import Any

from roundel.torch.optim._engine import Settings, is_stochastic
from roundel.torch.optim._groups import learning_rate

# Its LAMB and LARS are Adam and SGD with a cap on the update's norm, not the published rules.
RULES = {
    "adam": "adam",
    "lamb": "adam",
    "ademamix": "ademamix",
    "momentum": "sgd",
    "lars": "sgd",
    "lion": "lion",
    "rmsprop": "rmsprop",
    "adagrad": "adagrad",
}


def refuse(**options: object) -> None:
    """Refuse by name the first of these options that is set."""
    for name, value in options.items():
        if value:
            raise NotImplementedError(f"{name}={value!r} is not implemented")


def check_momentum(momentum: float, dampening: float, nesterov: bool) -> None:
    if momentum == 0:
        raise NotImplementedError("momentum=0 is not implemented: there would be no state to keep")
    if nesterov and dampening:
        raise ValueError(f"nesterov needs a dampening of 0, not {dampening}")


def check(rule: str, config: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    learning_rate(config, defaults)
    is_stochastic(config["weight_rounding"])
    for key in "eps", "weight_decay", "max_unorm", "min_8bit_size":
        if not 0 <= config[key] < math.inf:
            raise ValueError(f"{key} is {config[key]!r}, but must be finite and not negative")
    betas, count = config["betas"], 3 if rule == "ademamix" else 2
    if len(betas) != count or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas is {betas!r}, but must be {count} numbers in [0, 1)")
    if config["optim_bits"] not in (8, 32):
        raise NotImplementedError(f"optim_bits is {config['optim_bits']!r}, but must be 8 or 32")
    refuse(skip_zeros=config["skip_zeros"], momentum=rule == "rmsprop" and betas[1])


def settings(rule: str, config: Mapping[str, Any], step: int) -> Settings:
    first, second, *third = map(float, config["betas"])
    epsilon, ratio = float(config["eps"]), float(config["max_unorm"])
    common = Settings(
        rule,
        float(config["lr"]),
        weight_decay=float(config["weight_decay"]),
        max_update_ratio=ratio,
        stochastic_weights=is_stochastic(config["weight_rounding"]),
    )
    if rule == "sgd":
        return common._replace(beta1=first, dampening=second, nesterov=config["nesterov"])
    if rule in ("rmsprop", "adagrad"):
        return common._replace(beta2=first, epsilon=epsilon)
    common = common._replace(beta1=first, beta2=second, decoupled_decay=config["adam_w_mode"])
    if rule == "lion":
        return common
    if rule == "adam":
        # bitsandbytes caps the direction before the second moment's bias is corrected.
        correction = math.sqrt(1 - second**step)
        return common._replace(epsilon=epsilon, max_update_ratio=ratio * correction)
    return common._replace(
        epsilon=epsilon,
        beta3=third[0],
        alpha=float(config["alpha"]),
        alpha_warmup=float(config["t_alpha"] or 0),
        beta3_warmup=float(config["t_beta3"] or 0),
    )
