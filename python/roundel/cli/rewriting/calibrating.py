"""Calibrating a planned model on a text, and choosing its schemes if there is a budget."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch

from roundel._quantized import Quantized
from roundel._scheme import Scheme
from roundel._text import counted, naming
from roundel.cli import calibration_options
from roundel.cli.language_models import tokenize
from roundel.cli.rewriting import jobs, planning, sizing
from roundel.cli.rewriting.running import Runnable
from roundel.io.foreign import compressed_tensors
from roundel.io.formats import gguf_types
from roundel.io.llama_cpp import imatrix
from roundel.io.transformers_logs import quietly
from roundel.torch._calibration import feedback, reuse, scoring, sensitivity, text

_SCORED_TOKENS = 1024
_SCORED_TOPICS = "execmodel", "objects", "compound"


@dataclass(frozen=True)
class Outcome:
    """The calibrated matrices, by the plan's names, and the lines that report on them."""

    matrices: Mapping[str, Quantized]
    report: list[str]


class Calibration:
    """`planned` is final once this is made. `given` is the user's text, if there is one."""

    def __init__(self, planned: planning.Planned, options: Namespace, given: str | None) -> None:
        self._options, self._given, device = options, given, _device(options.device)
        with naming(planned.model.path), quietly():
            self._runnable = runnable = Runnable(planned)
        if not runnable.parts:
            raise ValueError("no tensor that is to be quantized is a weight that the model uses")
        if options.save_importance is not None:
            imatrix.check_names(map(_as_weight_name, runnable.parts))
        with naming(planned.model.path), quietly():
            self._subject = subject = runnable.subject(device)
            self._calls = reuse.calls(subject, text.probe(subject.model))
        budget = None
        if calibration_options.has_budget(options):
            names = {weight: [part.name for part in own] for weight, own in runnable.parts.items()}
            used = {name for layer in self._calls for name in subject.layers[layer].values()}
            planned = planning.without_computed(planned)
            budget = sizing.Budget(planned, names, used, options)
        with naming(planned.model.path), quietly():
            own = None if given is None else self._encode(given)
            count, seed = options.calibration_tokens, options.seed
            self._tokens = text.choose(subject.model, runnable.tokenizer, own, count, seed)
        if budget is not None:
            losses = sensitivity.losses(
                subject, self._tokens, budget.candidates, self._inputs_of, seed
            )
            schemes = budget.choose(losses)
            planned = planning.with_schemes(planned, schemes)
            runnable.use(schemes)
        self.planned = planned

    def _inputs_of(self, scheme: Scheme) -> Scheme | None:
        """What the runtime rounds the inputs of such a weight to."""
        if jobs.writes_gguf(self._options):
            return gguf_types.inputs_of(scheme)
        if self._options.layout == compressed_tensors.NAME:
            return compressed_tensors.inputs_of(scheme)
        return self._options.activations and Scheme(self._options.activations)

    def _encode(self, words: str) -> list[int]:
        config = self._subject.model.config.get_text_config()
        if not (tokens := tokenize(self._runnable.tokenizer, words, config.vocab_size)):
            raise ValueError("its tokenizer makes no token of the text")
        return tokens

    def run(self, instead: Mapping[str, Scheme]) -> Outcome:
        """`instead` has the schemes that a layout needs in place of some of the plan's."""
        subject, opening = self._subject, text.opening_of(self._runnable.tokenizer)
        self._runnable.use(instead)
        with quietly():
            batches = text.as_batches(subject.model, self._tokens, opening)
            result = feedback.calibrate(subject, self._runnable.parts, batches, self._calls)
            unseen = self._encode("\n".join(topics[name] for name in _SCORED_TOPICS))
            (scored, *_) = text.as_batches(
                subject.model, torch.tensor(unseen[:_SCORED_TOKENS]), opening
            )
            windows = scored.kwargs["input_ids"]
            divergence = scoring.divergence(subject, result.weights, self._inputs_of, windows)
        source = "that the model wrote" if self._given is None else f"of {self._options.calibrate}"
        report = [
            f"Calibrated on {counted(len(self._tokens), 'token')} {source}.",
            *result.report(),
            f"KL divergence from the float model: {divergence:.4f}, on {windows.numel():,} tokens "
            "of Python's manual.",
        ]
        if stray := [c.name for c in self.planned.plan.quantized if c.name not in result.parts]:
            report.append(
                f"{counted(len(stray), 'tensor')} got only a search for scales and counted as "
                f"floats in that figure, since no layer has one as its own weight ({stray[0]}, ...)"
            )
        if (path := self._options.save_importance) is not None:
            importance = {_as_weight_name(name): own for name, own in result.importance.items()}
            dataset = "" if self._given is None else self._options.calibrate.name
            imatrix.save_importance(path, importance, tokens=len(self._tokens), dataset=dataset)
        return Outcome(result.parts, report)


def _as_weight_name(name: str) -> str:
    return name if name.endswith("weight") else f"{name}.weight"


def _device(name: str | None) -> str:
    try:
        torch.zeros(1, device=name or "cpu").item()
    except (AssertionError, RuntimeError, ImportError) as error:  # A build without CUDA asserts.
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"--device {name} cannot be used: {reason:.200}") from error
    return name or "cpu"
