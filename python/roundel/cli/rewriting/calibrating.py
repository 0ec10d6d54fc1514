"""Calibrating a planned model on a text, and choosing its schemes if there is a budget."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from torch import Tensor

from roundel._quantized import Quantized
from roundel._scheme import Scheme
from roundel._text import counted, naming
from roundel.cli import calibration_options
from roundel.cli.language_models import tokenize
from roundel.cli.rewriting import planning, sizing
from roundel.cli.rewriting.running import Runnable
from roundel.io.llama_cpp.imatrix import save_importance
from roundel.io.transformers_logs import quietly
from roundel.torch._calibration import feedback, scoring, sensitivity, text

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
        budget = None
        if calibration_options.has_budget(options):
            names = {weight: [part.name for part in own] for weight, own in runnable.parts.items()}
            budget = sizing.Budget(planned, names, options)
        with naming(planned.model.path), quietly():
            self._subject = runnable.subject(device)
            self._tokens = self._read_or_write(options.calibration_tokens)
        if budget is not None:
            losses = sensitivity.losses(
                self._subject, self._tokens, budget.candidates, options.seed
            )
            schemes = budget.choose(losses)
            planned = planning.with_schemes(planned, schemes)
            runnable.use(schemes)
        self.planned = planned

    def _encode(self, words: str) -> Tensor:
        config = self._subject.model.config.get_text_config()
        return torch.tensor(tokenize(self._runnable.tokenizer, words, config.vocab_size))

    def _read_or_write(self, count: int | None) -> Tensor:
        count = count or text.usual_count(self._subject.model)
        if self._given is not None:
            return text.spread(self._encode(self._given), count)
        return text.write(self._subject.model, self._runnable.tokenizer, count, self._options.seed)

    def run(self, instead: Mapping[str, Scheme]) -> Outcome:
        """`instead` has the schemes that a layout needs in place of some of the plan's."""
        subject, opening = self._subject, text.opening_of(self._runnable.tokenizer)
        self._runnable.use(instead)
        with quietly():
            batches = text.as_batches(subject.model, self._tokens, opening)
            result = feedback.calibrate(subject, self._runnable.parts, batches)
            unseen = self._encode("\n".join(topics[name] for name in _SCORED_TOPICS))
            (scored, *_) = text.as_batches(subject.model, unseen[:_SCORED_TOKENS], opening)
            windows = scored.kwargs["input_ids"]
            divergence = scoring.divergence(subject, result.weights, windows)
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
            importance = {
                name if name.endswith("weight") else f"{name}.weight": means
                for name, means in result.importance.items()
            }
            dataset = "" if self._given is None else self._options.calibrate.name
            save_importance(path, importance, tokens=len(self._tokens), dataset=dataset)
        return Outcome(result.parts, report)


def _device(name: str | None) -> str:
    try:
        torch.zeros(1, device=name or "cpu").item()
    except (AssertionError, RuntimeError, ImportError) as error:  # A build without CUDA asserts.
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"--device {name} cannot be used: {reason:.200}") from error
    return name or "cpu"
