"""The fused optimizers. docs/reference/update-rules.md has their formulas."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from roundel.torch.optim._engine import Settings
from roundel.torch.optim._groups import Group, number
from roundel.torch.optim._moments import Names
from roundel.torch.optim._optimizer import FusedOptimizer, Options, StateOptions

_Number: TypeAlias = float | Tensor
_MODULE = "roundel.torch.optim"  # Pickles name the public path.


def _betas(group: Group, count: int = 2) -> list[float]:
    betas = group["betas"]
    if not isinstance(betas, Sequence | Tensor) or len(betas) != count:
        raise ValueError(f"betas is {betas!r:.60}, but must be {count} numbers")
    return [number(beta, f"betas[{index}]") for index, beta in enumerate(betas)]


def _numbers(group: Group, **keys: str) -> dict[str, Any]:
    """Fields of `Settings`, each from the group's entry of another name."""
    return {field: number(group[key], key) for field, key in keys.items()}


def _heavy_ball(group: Group) -> dict[str, Any]:
    fields = _numbers(group, beta1="momentum", dampening="dampening")
    if group["nesterov"] and (not fields["beta1"] or fields["dampening"]):
        raise ValueError(
            f"nesterov needs a momentum above 0 and no dampening, not {fields['beta1']} and "
            f"{fields['dampening']}"
        )
    return fields | {"nesterov": group["nesterov"]}


def _bnb_heavy_ball(saved: Group) -> Group:
    # bitsandbytes saves a dampening, but steps without it.
    return {"momentum": _betas(saved)[0], "dampening": 0.0, "nesterov": False}


def _pick(saved: Group, *keys: str) -> Group:
    return {key: saved[key] for key in keys if key in saved}


class Adam(FusedOptimizer):
    """`torch.optim.Adam` in one pass over packed state.

    Every optimizer here takes these keyword-only arguments. A group can override all but `seed`.

    Args:
        state: How moments are stored: "fp8_e6", "fp8_e5", "fp8", "dynamic8", "bfloat16",
            "float32", a scheme, or a pair of these for the momentum and the second moment. The
            default is "fp8_e6" for a rule with a second moment, and "fp8_e5" for the others.
        state_rounding: Their rounding mode, "stochastic" by default. None keeps each scheme's own.
        weight_rounding: "stochastic" (the default) or "nearest", for 16-bit parameters.
        min_state_size: A parameter with fewer values, by default 4096, keeps float32 state.
        seed: Keys stochastic rounding. None draws it from torch's generator. Replicas in a
            distributed job agree on one.
    """

    __module__ = _MODULE
    _names = Names("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: _Number = 1e-3,
        betas: tuple[_Number, _Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        own = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        flags = {"amsgrad": amsgrad, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, own | flags, **options)

    def _settings(self, group: Group) -> Settings:
        beta1, beta2 = _betas(group)
        return Settings(
            "adam",
            beta1=beta1,
            beta2=beta2,
            epsilon=number(group["eps"], "eps"),
            decoupled_decay=group["decoupled_weight_decay"],
        )

    def _from_bitsandbytes(self, saved: Group) -> Group:
        return _pick(saved, "betas", "eps") | {"decoupled_weight_decay": True}


class AdamW(Adam):
    """`torch.optim.AdamW` in one pass over packed state. `Adam` describes the options."""

    __module__ = _MODULE

    def __init__(
        self,
        params: ParamsT,
        lr: _Number = 1e-3,
        betas: tuple[_Number, _Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options
        )

    def _loaded_group(self, current: Group, saved: Mapping[str, Any]) -> Group:
        # As torch's does when it loads a checkpoint of Adam.
        return super()._loaded_group(current, saved) | {"decoupled_weight_decay": True}


class SGD(FusedOptimizer):
    """`torch.optim.SGD` in one pass over packed state. `Adam` describes the options."""

    __module__ = _MODULE
    _names = Names("momentum_buffer")
    _momentum_is_optional = True

    def __init__(
        self,
        params: ParamsT,
        lr: _Number = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: _Number = 0,
        nesterov: bool = False,
        **options: Unpack[Options],
    ) -> None:
        own = {"lr": lr, "momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(params, own | {"weight_decay": weight_decay}, **options)

    def _settings(self, group: Group) -> Settings:
        return Settings("sgd", **_heavy_ball(group))

    def _from_bitsandbytes(self, saved: Group) -> Group:
        return _bnb_heavy_ball(saved)


class Lion(FusedOptimizer):
    """Lion (Chen et al., 2023), with decoupled decay. `Adam` describes the options."""

    __module__ = _MODULE
    _names = Names("exp_avg")

    def __init__(
        self,
        params: ParamsT,
        lr: _Number = 1e-4,
        betas: tuple[_Number, _Number] = (0.9, 0.99),
        weight_decay: float = 0,
        **options: Unpack[Options],
    ) -> None:
        own = {"lr": lr, "betas": betas, "weight_decay": weight_decay}
        super().__init__(params, own, **options)

    def _settings(self, group: Group) -> Settings:
        beta1, beta2 = _betas(group)
        return Settings("lion", beta1=beta1, beta2=beta2, decoupled_decay=True)

    def _from_bitsandbytes(self, saved: Group) -> Group:
        return _pick(saved, "betas")


class RMSprop(FusedOptimizer):
    """`torch.optim.RMSprop` in one pass over packed state. `Adam` describes the options."""

    __module__ = _MODULE
    _names = Names("momentum_buffer", "square_avg")
    _momentum_is_optional = True

    def __init__(
        self,
        params: ParamsT,
        lr: _Number = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Unpack[StateOptions],
    ) -> None:
        own = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        super().__init__(
            params,
            own | {"momentum": momentum, "centered": centered},
            capturable=capturable,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            **options,
        )

    def _settings(self, group: Group) -> Settings:
        fields = _numbers(group, beta1="momentum", beta2="alpha", epsilon="eps")
        if fields["beta2"] > 1:
            raise ValueError(f"alpha is {fields['beta2']}, but must be at most 1")
        return Settings("rmsprop", **fields)

    def _from_bitsandbytes(self, saved: Group) -> Group:
        # bitsandbytes saves a momentum, but steps without it.
        return _pick(saved, "eps") | {"alpha": _betas(saved)[0], "momentum": 0.0}


class Adagrad(FusedOptimizer):
    """`torch.optim.Adagrad` in one pass over packed state. `Adam` describes the options."""

    __module__ = _MODULE
    _names = Names(second_moment="sum")

    def __init__(
        self,
        params: ParamsT,
        lr: _Number = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[StateOptions],
    ) -> None:
        own = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        super().__init__(
            params,
            own | {"initial_accumulator_value": initial_accumulator_value},
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            fused=fused,
            **options,
        )

    def _settings(self, group: Group) -> Settings:
        return Settings("adagrad", **_numbers(group, learning_rate_decay="lr_decay", epsilon="eps"))

    def _from_bitsandbytes(self, saved: Group) -> Group:
        return _pick(saved, "eps") | {"lr_decay": 0.0}


class AdEMAMix(FusedOptimizer):
    """AdEMAMix (Pagliardini et al., 2024), with decoupled decay. `Adam` describes the options.

    `alpha` weighs the slow momentum. It and `betas[2]` warm up over `t_alpha` and `t_beta3` steps.
    """

    __module__ = _MODULE
    _names = Names("exp_avg", "exp_avg_sq", "exp_avg_slow")

    def __init__(
        self,
        params: ParamsT,
        lr: _Number = 1e-3,
        betas: tuple[_Number, _Number, _Number] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        **options: Unpack[Options],
    ) -> None:
        own = {"lr": lr, "betas": betas, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, own | {"t_alpha": t_alpha, "t_beta3": t_beta3}, **options)

    def _settings(self, group: Group) -> Settings:
        beta1, beta2, beta3 = _betas(group, 3)
        return Settings(
            "ademamix",
            beta1=beta1,
            beta2=beta2,
            beta3=beta3,
            alpha_warmup=number(group["t_alpha"] or 0, "t_alpha"),
            beta3_warmup=number(group["t_beta3"] or 0, "t_beta3"),
            decoupled_decay=True,
            **_numbers(group, alpha="alpha", epsilon="eps"),
        )

    def _from_bitsandbytes(self, saved: Group) -> Group:
        return _pick(saved, "betas", "eps", "alpha", "t_alpha", "t_beta3")


class LAMB(FusedOptimizer):
    """LAMB (You et al., 2020): AdamW's direction, at the length of each parameter times `lr`.

    `Adam` describes the options.
    """

    __module__ = _MODULE
    _names = Names("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: _Number = 1e-3,
        betas: tuple[_Number, _Number] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        **options: Unpack[Options],
    ) -> None:
        own = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, own, **options)

    def _settings(self, group: Group) -> Settings:
        beta1, beta2 = _betas(group)
        return Settings("lamb", beta1=beta1, beta2=beta2, epsilon=number(group["eps"], "eps"))

    def _from_bitsandbytes(self, saved: Group) -> Group:
        return _pick(saved, "betas", "eps")


class LARS(FusedOptimizer):
    """LARS (You et al., 2017): SGD on gradients scaled to the length of each parameter.

    `Adam` describes the options.
    """

    __module__ = _MODULE
    _names = Names("momentum_buffer")
    _momentum_is_optional = True

    def __init__(
        self,
        params: ParamsT,
        lr: _Number = 1.0,
        momentum: float = 0.9,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        trust_coefficient: float = 1e-3,
        eps: float = 1e-8,
        **options: Unpack[Options],
    ) -> None:
        own = {"lr": lr, "momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        more = {"weight_decay": weight_decay, "trust_coefficient": trust_coefficient, "eps": eps}
        super().__init__(params, own | more, **options)

    def _settings(self, group: Group) -> Settings:
        trust = _numbers(group, trust_coefficient="trust_coefficient", epsilon="eps")
        return Settings("lars", **_heavy_ball(group), **trust)

    def _from_bitsandbytes(self, saved: Group) -> Group:
        return _bnb_heavy_ball(saved)
