"""Planning, packing and unpacking a whole model."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn

from roundel._plan import rules
from roundel._plan.plan import Plan, plan_weights
from roundel._quantized import Quantized
from roundel._scheme import Scheme
from roundel.torch._calibration import batches, feedback, reuse, text
from roundel.torch._calibration.subject import Subject
from roundel.torch._inference import placing, state, transformers_plugin
from roundel.torch._simulate.forward import release_weights, scheme_of_weight
from roundel.torch._survey import Slot, check_module, survey

Model = TypeVar("Model", bound=nn.Module)


def plan_model(
    model: nn.Module,
    weights: str | Scheme | Mapping[str, str | Scheme | None],
    *,
    skip: str | Iterable[str] = (),
) -> Plan:
    """What `quantize_model` would do with each tensor, and why. Print it, or index it by name.

    The model is not changed, and may be on the meta device.
    """
    return _plan(model, weights, skip)[0]


def _plan(
    model: nn.Module, weights: rules.Schemes, skip: str | Iterable[str]
) -> tuple[Plan, dict[str, list[Slot]]]:
    check_module(model)
    parsed, members, places = rules.parse(weights, skip), [], {}
    for member, tie in survey(model):
        trained = (scheme_of_weight(slot.module, slot.key) for slot in tie)
        members.append(replace(member, trained_under=next(filter(None, trained), None)))
        places[member.names[0]] = tie
    return plan_weights(members, parsed), places


def quantize_model(
    model: Model,
    weights: str | Scheme | Mapping[str, str | Scheme | None],
    activations: str | Scheme | None = None,
    *,
    skip: str | Iterable[str] = (),
    calibration: Iterable[Any] | bool | None = None,
) -> Model:
    """Make each weight that `plan_model` chooses a QuantizedTensor, in place, and return the model.

    Under a scheme of less than 8 bits, heads and embeddings get 8 or more. Routers, adapters and
    what the model keeps in float32 stay as they are. A pattern that spells a layer's own name
    overrides both. Tied weights stay tied, under the first pattern that matches any of their names.

    Args:
        model: Any module. One on the meta device gets empty weights, for a state_dict to fill.
        weights: A scheme, or a dictionary from fnmatch patterns on the names of layers or weights
            to a scheme or None. The first match wins; None, or no match, leaves a layer as it is.
        activations: A scheme for the inputs of linear layers and experts, as "int8:group=row".
        skip: Patterns of layers to leave, whatever `weights` says.
        calibration: Batches of the model's inputs, for weights that give the least error on such
            data: each a tensor, a dict of keyword arguments, or a tuple that begins with the
            arguments that the model requires. With True, a language model writes its own text,
            seeded by torch's generator. A warning names the weights that got too little data.

    Raises:
        TypeError, ValueError: An argument is bad, a pattern matches no layer, or a scheme cannot
            hold a weight or would ruin it. The model has not been changed.
    """
    skip = list(skip) if isinstance(skip, Iterator) else skip
    plan, places = _plan(model, weights, skip)
    placing.refuse_offloaded(model, "give from_pretrained a roundel.transformers.RoundelConfig")
    is_calibrated = calibration is not None and calibration is not False
    matrices = _calibrated(model, plan, calibration, activations) if is_calibrated else {}
    packed = {
        name: placing.pack(
            places[name][0].tensor, plan[name], activations, matrices.pop(name, None)
        )
        for name in (choice.name for choice in plan.quantized)
    }
    for name, choice in plan.items():
        for slot in places[name]:
            if name in packed:
                setattr(slot.module, slot.key, packed[name])
            if choice.asked is not None:
                state.track(slot.module, slot.key, choice.asked)
    release_weights(model)
    placing.adopt(model)
    if plugin := transformers_plugin.load_for(model):
        plugin.mark(model, weights, activations, skip)
    return model


@torch.inference_mode(False)
def _calibrated(
    model: Any, plan: Plan, calibration: object, activations: str | Scheme | None
) -> dict[str, Quantized]:
    for choice in plan.quantized:
        choice.activations(activations)
    devices = {parameter.device for parameter in model.parameters()}
    if torch.device("meta") in devices:
        raise ValueError("the model has weights on the meta device, so it cannot be calibrated")
    if calibration is not True:
        data = batches.read(model, calibration, next(model.parameters()).device)
    elif (plugin := transformers_plugin.load_for(model)) is None or not plugin.writes(model):
        raise ValueError(
            "calibration=True is for a causal language model of transformers; give "
            f"{type(model).__name__} batches of its inputs"
        )
    subject = Subject(model, plan.quantized)
    if calibration is True:
        tokenizer = transformers_plugin.load().tokenizer(model)
        tokens = text.choose(subject.model, tokenizer, None, None, int(torch.randint(2**62, ())))
        data = text.as_batches(subject.model, tokens, text.opening_of(tokenizer))
        probe = text.probe(subject.model)
    else:
        probe = min(data, key=lambda batch: batch.size or math.inf)
    parts = {c.name: [feedback.Part(c.name, c.scheme)] for c in plan.quantized if c.scheme}
    result = feedback.calibrate(subject, parts, data, reuse.calls(subject, probe))
    for line in result.report():
        warnings.warn(line, stacklevel=4)
    return result.parts


def dequantize_model(model: Model) -> Model:
    """Turn each packed weight into an ordinary trainable parameter, in place; return the model.

    Layers get their classes back, tied weights stay tied, and no input is quantized any more.
    """
    check_module(model)
    placing.release(model)
    if plugin := transformers_plugin.load_for(model):
        plugin.unmark(model)
    return model
