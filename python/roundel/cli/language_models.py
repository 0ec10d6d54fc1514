"""Opening a transformers language model, and making packed copies of it."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import torch
import transformers

import roundel
from roundel._text import naming
from roundel.io import directory
from roundel.io.formats import container
from roundel.io.reading import open_path
from roundel.io.transformers_view import check_weights, view
from roundel.torch import load_model, plan_model, quantize_model
from roundel.torch._calibration import text as calibration_text
from roundel.torch._calibration.subject import STAND_IN, Subject

_library: Any = transformers  # Its loaders are not typed.


class Source:
    """A model's directory. All that can be refused without building the model is refused first."""

    def __init__(self, path: Path) -> None:
        self._path = path
        if directory.read_config(path) is None:
            raise ValueError(f"{path} is not a model directory with a config.json")
        model = open_path(path)
        entries = model.entries
        check_weights(path)
        self._config = config = self._read("configuration", _library.AutoConfig)
        if hasattr(config, "quantization_config") or any(e.scheme is not None for e in entries):
            raise ValueError(f"{path} is already quantized; eval starts from the float model")
        # transformers will build an encoder as a causal model, which then sees the answers.
        is_encoder = type(config) in _library.MODEL_FOR_MASKED_LM_MAPPING
        if type(config) not in _library.MODEL_FOR_CAUSAL_LM_MAPPING or (
            is_encoder and not getattr(config, "is_decoder", False)
        ):
            raise ValueError(f"{path} holds a {config.model_type}, not a causal language model")
        self.tokenizer = self._read("tokenizer", _library.AutoTokenizer)
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):
            raise ValueError(f"{path} holds no tokenizer files")
        for file in model.files:
            if file.suffix == directory.WEIGHTS_SUFFIX:
                container.verify(file)

    def _read(self, what: str, loader: Any, **options: object) -> Any:
        with view(self._path, tokenizer=True) as path:
            try:
                return loader.from_pretrained(
                    path, local_files_only=True, trust_remote_code=False, **options
                )
            except MemoryError:
                raise
            except Exception as error:  # Each model and tokenizer has its own ways to fail.
                reason = str(error).strip().partition("\n")[0]
                raise ValueError(f"{self._path}: cannot read the {what}: {reason}") from error

    def choose_context(self, asked: int | None, usual: int) -> int:
        """Return the length of a window."""
        limit: int | None = getattr(self._config.get_text_config(), "max_position_embeddings", None)
        if limit is None or limit < 2:
            return asked or usual
        if asked is not None and asked > limit:
            raise ValueError(f"--context is {asked}, but this model takes at most {limit}")
        return asked or min(usual, limit)

    def tokenize(self, text: str) -> list[int]:
        """Return the tokens of `text`."""
        with naming(self._path):
            return tokenize(self.tokenizer, text, self._config.get_text_config().vocab_size)

    def opening(self) -> list[int]:
        """Return the token with which the tokenizer begins every text, if there is one."""
        return calibration_text.opening_of(self.tokenizer)

    def batches(
        self, model: torch.nn.Module, given: str | None, count: int | None, seed: int
    ) -> list[dict[str, Any]]:
        """Return what `roundel quantize` would calibrate on: `given`, or the model's own text."""
        if given is None:
            model = Subject(model, plan_model(model, STAND_IN).quantized).model  # It writes faster.
        own = None if given is None else self.tokenize(given)
        tokens = calibration_text.choose(model, self.tokenizer, own, count, seed)
        return [each.kwargs for each in calibration_text.as_batches(model, tokens, self.opening())]

    def load_relative(self, path: str) -> torch.nn.Module:
        """Return a quantized copy of the model from elsewhere, computing in float32."""
        model = load_model(path)
        configs = [each.get_text_config() for each in (self._config, model.config)]
        for key in ("vocab_size", "hidden_size", "num_hidden_layers"):
            own, theirs = (getattr(config, key, None) for config in configs)
            if own != theirs:
                raise ValueError(
                    f"{path} is no copy of {self._path}: its {key} is {theirs}, not {own}"
                )
        return cast(torch.nn.Module, model.float())

    def load(self) -> torch.nn.Module:
        """Return the model in float32."""
        loaded, report = self._read(
            "model",
            _library.AutoModelForCausalLM,
            dtype=torch.float32,
            weights_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        # transformers fills both kinds with random values.
        if missing := report["missing_keys"]:
            raise ValueError(f"{self._path} lacks {min(missing)}, which the model needs")
        if mismatched := report["mismatched_keys"]:
            name, found, needed = min(mismatched)
            raise ValueError(
                f"{self._path}: {name} has shape {tuple(found)}, but config.json "
                f"needs {tuple(needed)}"
            )
        return cast(torch.nn.Module, loaded)


def tokenize(tokenizer: Any, text: str, size: int) -> list[int]:
    """The name of a special token is only text. `size` is that of the model's vocabulary."""
    tokens: list[int] = tokenizer.encode(
        text, add_special_tokens=False, split_special_tokens=True, verbose=False
    )
    if (last := max(tokens, default=0)) >= size:
        raise ValueError(f"the tokenizer gives token {last}, but the model has only {size}")
    return tokens


def pack(
    model: torch.nn.Module,
    schemes: Sequence[str],
    activations: roundel.Scheme | None,
    exclude: Sequence[str],
    seed: int,
    calibration: Any,
) -> Iterator[torch.nn.Module]:
    """Yield a copy under each scheme, which shares with `model` whatever stays in float."""
    for scheme in schemes:
        yield _packed_copy(model, scheme, activations, exclude, seed, calibration)


def _packed_copy(
    model: torch.nn.Module,
    scheme: str,
    activations: roundel.Scheme | None,
    exclude: Sequence[str],
    seed: int,
    calibration: Any,
) -> torch.nn.Module:
    shared = {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())}
    quantized = copy.deepcopy(model, shared)
    torch.manual_seed(seed)
    quantize_model(quantized, scheme, activations, skip=exclude, calibration=calibration)
    return quantized
