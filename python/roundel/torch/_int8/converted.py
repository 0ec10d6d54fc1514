"""The module that runs on the library's executor."""

import copy
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from roundel import Int8Model
from roundel._int8.agreement import MIN_SQNR, Agreement
from roundel._int8.graph import Graph
from roundel.torch._int8.deciding import blame, suspects
from roundel.torch._int8.deployed import deploy, deployed_program, run_deployed
from roundel.torch._int8.dynamic_layers import DeployedLayer
from roundel.torch._int8.partition import Partition
from roundel.torch._int8.plan import Plan
from roundel.torch._int8.prepared import Int8Module, PreparedModel, check_prepared
from roundel.torch._int8.program import Int8Call, Program, Values, detached, hold, keys_in
from roundel.torch._int8.sample import Sample
from roundel.torch._int8.sensitivity import sensitivity
from roundel.torch._int8.trials import Trials

_LENGTH_BYTES = 8
_ENDS = ("input", "output")


def _ports(model: Int8Model) -> dict[str, tuple[int, ...]]:
    """The shape of each input and output, by name."""
    return {model._names[at]: model._nodes[at].shape for at in (*model._inputs, *model._outputs)}


class ConvertedModel(Int8Module):
    """A model that runs in int8, for inference. `convert` makes one.

    It takes and returns what the float model did. `layers` holds what it needs beside its graphs.
    """

    __module__ = "roundel.torch"
    layers: nn.Module
    agreement: Agreement | None = None
    """How closely it follows the float model, as `convert` measured. None if it had no data."""
    _base: Partition | None = None  # A model that an older Roundel pickled has none.

    def __init__(
        self, plan: Plan, program: Program, graphs: Sequence[Int8Model], layers: nn.Module
    ) -> None:
        super().__init__()
        self._graphs = list(graphs)
        self._follow(plan, program, layers)

    def _follow(self, plan: Plan, program: Program, layers: nn.Module) -> None:
        parts = plan.parts
        self._base, self._program, self._floats = plan.base, program, parts.floats
        self._shapes = {n.name: n.shape for each in parts.segments for n in each.tensors.values()}
        self.layers = layers
        # An empty plan is left out of the state_dict, which then keeps its earlier layout.
        self._modules["plan"] = None if plan.is_empty else plan

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run on arguments like `prepare`'s example, of any batch size."""
        return self._run(self._program.signature.bind(args, kwargs), None)

    def codes(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """The int8 or uint8 codes of each tensor, by name. The arguments are `forward`'s."""
        found: dict[str, Tensor] = {}
        self._run(self._program.signature.bind(args, kwargs), found)
        # The library may hold a tensor under another shape, between views of its own.
        return {
            name: found[name].reshape(len(found[name]), *shape[1:])
            for name, shape in self._shapes.items()
        }

    @property
    def model(self) -> Int8Model:
        """The same network as a `roundel.Int8Model`, which runs without torch.

        Raises:
            ValueError: Some call stays in float. The message names it.
        """
        whys = [f"{name!r} stays in float ({reason})" for name, _, reason in self._floats]
        packed = (step for step in self._program.steps if isinstance(step, DeployedLayer))
        whys += [f"{step.layer.op.name!r} works on float tensors" for step in packed]
        if whys:
            advice = ""
            if self._base is not None and not self._base.floats:
                advice = ", and prepare(..., all_integer=True) gives a less accurate one without"
            raise ValueError(
                f"the model needs torch, as {whys[0]}; torch.save keeps such a model{advice}"
            )
        call = self._program.steps[0]
        if not isinstance(call, Int8Call) or set(call.outputs) != set(
            keys_in(self._program.result)
        ):
            raise ValueError("the model needs torch, as it returns a value that no int8 call makes")
        return self._graphs[0]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `model` as the file that `roundel.Int8Model.load` reads."""
        self.model.save(path)

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write `model` as ONNX, in the QDQ form."""
        self.model.export_onnx(path)

    def export_c(self, directory: str | os.PathLike[str], name: str = "model") -> None:
        """Write `model` as C source and a weights file."""
        self.model.export_c(directory, name)

    def get_extra_state(self) -> Tensor:
        """Each graph's file after its length, in one tensor: safetensors stores nothing else."""
        data = bytearray()
        for each in self._graphs:
            stored = each._graph.to_bytes()
            data += len(stored).to_bytes(_LENGTH_BYTES, "little") + stored
        return torch.from_numpy(np.frombuffer(data, np.uint8))

    def set_extra_state(self, state: Tensor) -> None:
        self._graphs = _graphs_in(state, [*map(_ports, self._graphs)])

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        if self._base is not None and f"{prefix}_extra_state" in state_dict:
            own = {k.removeprefix(prefix): x for k, x in state_dict.items() if k.startswith(prefix)}
            self._adapt_to(own, self._base)
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self.agreement = None

    def _adapt_to(self, state: Mapping[str, Tensor], base: Partition) -> None:
        """Take the layout of another conversion, whose calibration may have chosen otherwise."""
        plan = Plan(base)
        try:
            if found := {key[5:]: x for key, x in state.items() if key.startswith("plan.")}:
                plan.load_state_dict(found)
        except RuntimeError as error:
            raise ValueError("the state is another model's: its plan has other sizes") from error
        if plan.changes == (self._modules["plan"] or Plan(base)).changes:
            return
        program = deployed_program(plan.parts)
        ports = [
            {
                op.name: node.shape
                for node in each.nodes
                if (op := each.ops[node.origin]).kind in _ENDS
            }
            for each in plan.parts.segments
        ]
        graphs = _graphs_in(state["_extra_state"], ports)
        old = self._program.read_state(self.layers)
        held = {}
        for key, path in program.state.items():
            if key not in old and f"layers.{path}" not in state:
                raise ValueError(f"the state lacks 'layers.{path}', which its plan needs")
            held[path] = old[key] if key in old else state[f"layers.{path}"].clone()
        self._graphs = graphs
        self._follow(plan, program, hold(held))

    def extra_repr(self) -> str:
        layers = sum(isinstance(step, DeployedLayer) for step in self._program.steps)
        counts = f"int8_graphs={len(self._graphs)}, float_calls={len(self._floats)}"
        counts += f", int8_layers={layers}" * bool(layers)
        return counts if self.agreement is None else f"{counts}\n{self.agreement}"

    def _run(self, inputs: Values, codes: dict[str, Tensor] | None) -> Any:
        values = detached(inputs | self._program.read_state(self.layers))
        return run_deployed(self._program, self._graphs, values, codes)


def _graphs_in(state: Tensor, ports: list[dict[str, tuple[int, ...]]]) -> list[Int8Model]:
    data, graphs, end = state.cpu().numpy().tobytes(), [], 0
    while end < len(data):
        start = end + _LENGTH_BYTES
        end = start + int.from_bytes(data[end:start], "little")
        graphs.append(Int8Model._from_graph(Graph.from_bytes(data[start:end])))
    if (new := [*map(_ports, graphs)]) != ports:
        raise ValueError(f"the state is another model's: its int8 graphs join {new}, not {ports}")
    return graphs


def convert(
    prepared: PreparedModel,
    batches: Iterable[Any] | None = None,
    *,
    min_sqnr: float = MIN_SQNR,
) -> ConvertedModel:
    """The int8 model that `prepared` simulates in eval mode. The two share nothing.

    Args:
        prepared: What `prepare` gave, calibrated or trained.
        batches: The data on which to compare the result with the float model, as `calibrate` takes
            it. By default, the sample that `calibrate` kept, or else training's last batches.
        min_sqnr: The least score, in decibels, of a model that is not refused.

    Raises:
        RuntimeError: `prepared` has been neither calibrated nor trained.
        ValueError: int8 ruins the model. The message names the layer that is most to blame.
            Or it was never calibrated, and there is no data to measure it on.
    """
    check_prepared(prepared)
    if not isinstance(min_sqnr, int | float) or math.isnan(min_sqnr):
        raise TypeError(f"min_sqnr must be a number of decibels, not {min_sqnr!r:.60}")
    thresholds, plan = prepared._settled_thresholds(), Plan(prepared.plan.base)
    plan.load_state_dict(prepared.plan.state_dict())
    agreement = _check(prepared, plan, thresholds, batches, min_sqnr)
    state = detached(plan.base.program.read_state(prepared.layers))
    program, graphs, state = deploy(plan.parts, state, thresholds)
    layers = hold({path: copy.deepcopy(state[key]) for key, path in program.state.items()})
    converted = ConvertedModel(plan, program, graphs, layers).eval()
    converted.agreement = agreement
    return converted


def _check(
    prepared: PreparedModel,
    plan: Plan,
    thresholds: Sequence[float],
    batches: Iterable[Any] | None,
    min_sqnr: float,
) -> Agreement | None:
    base = plan.base
    ways = ["name that layer in prepare's skip", "or lower min_sqnr to accept the model"]
    if prepared._all_integer:
        ways.insert(0, "prepare it without all_integer")
    elif plan.score >= min_sqnr:  # It has changed since calibration, or was never calibrated.
        ways.insert(0, "calibrate it as it is now")
    advice = ", ".join(ways).capitalize()
    data: Sample | list[Values]
    if batches is None:
        data = prepared._sample or prepared._latest.sample(base)
    elif not (data := [*base.program.signature.batches(batches)]):
        raise ValueError("batches holds no sample to compare the models on")
    if not data and prepared.loose.any() and plan.score == math.inf and min_sqnr > -math.inf:
        if not (data := prepared._example.sample(base)):
            raise ValueError(
                "the model was never calibrated and holds no data, so nothing shows that int8 "
                "serves it: give convert batches to measure it on, or min_sqnr=-math.inf"
            )
        advice += ". Only prepare's example was at hand: if it is not real, give convert batches"
    if not data:
        if plan.score < min_sqnr:
            layer = f", and layer {[*suspects(base).values()][int(plan.blamed)]!r} is most to blame"
            if plan.blamed < 0:
                layer, advice = "", "Lower min_sqnr to accept the model"
            raise ValueError(
                f"int8 ruins this model{layer}: its score was {plan.score:.1f} dB when it was "
                f"calibrated. {advice}. To measure it as it is now, give convert batches"
            )
        return None
    trials = Trials(base, prepared.layers, thresholds, data)
    agreement = trials.agreement(plan.parts)
    if agreement.is_ruined(min_sqnr):
        layer = [*suspects(base).values()][blame(plan, sensitivity(trials))]
        raise agreement.refusal(f"layer {layer!r}", advice)
    return agreement
