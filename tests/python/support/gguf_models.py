"""Small random language models of the families that GGUF takes, with tokenizers of each kind."""

import functools
import json

import torch
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from tokenizers.models import BPE

TEMPLATE = "{% for m in messages %}{{ m.content }}<|turn|>{% endfor %}"
PROSE = (
    "The miller's wheel turned 1234567 times in 1998, and I'LL say it's 3.14 of what they've had.\n"
    "def area(r):\r\n\treturn 22 / 7 * r**2   # Roughly  12 or   345 \n\n\n        pass\n"
    "你好世界。日本語のテキスト 한국어 привет café ½ ٣٤ 🙂👩\u200d👧 \u00a0\u2003\u3000 end  "
)
TEXT = f"{PROSE}<think>so <|turn|> and</s>\n{PROSE.swapcase()[:170]} Ω𝔘"

_WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_SPACE = "\u2581"


def _split(digits):
    first = pre.Split(Regex(f"{_WORD}|{digits}|{_REST}"), "isolated")
    return pre.Sequence([first, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


_BYTE_LEVEL = {
    "gpt-2": pre.ByteLevel(add_prefix_space=False),
    "smollm": pre.Sequence([pre.Digits(True), pre.ByteLevel(add_prefix_space=False)]),
    "llama-bpe": _split(r"\p{N}{1,3}"),
    "qwen2": _split(r"\p{N}"),
}


@functools.cache
def _trained(kind):
    """Merges are learned across words and digits, so that only the right splitting avoids them."""
    tokenizer = Tokenizer(BPE())
    if kind in _BYTE_LEVEL:
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
        options = {"initial_alphabet": pre.ByteLevel.alphabet()}
    else:
        steps = [normalizers.Prepend(_SPACE), normalizers.Replace(" ", _SPACE)]
        tokenizer.normalizer = normalizers.Sequence(steps)
        options = {"special_tokens": ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]}
    pieces = [PROSE[at : at + size] for size in (3, 5) for at in range(len(PROSE))]
    trainer = trainers.BpeTrainer(vocab_size=490, show_progress=False, **options)
    tokenizer.train_from_iterator(pieces, trainer)
    spec = json.loads(tokenizer.to_str()) | {"added_tokens": []}
    if kind not in _BYTE_LEVEL:
        spec["model"] |= {"byte_fallback": True, "unk_token": "<unk>"}
    spec["model"]["ignore_merges"] = kind == "llama-bpe"
    return json.dumps(spec)


def make_tokenizer(kind):
    tokenizer = Tokenizer.from_str(_trained(kind))
    if kind in _BYTE_LEVEL:
        tokenizer.pre_tokenizer = _BYTE_LEVEL[kind]
    tokenizer.add_special_tokens(["<s>", "</s>", "<|turn|>"])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    if kind in ("llama-bpe", "sentencepiece"):
        first = [("<s>", tokenizer.token_to_id("<s>"))]
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=first)
    return tokenizer


def _rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


_SHORT = {"original_max_position_embeddings": 64, "factor": 4.0}
_LLAMA3 = _rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **_SHORT)
# Each has a family, a kind of tokenizer and settings.
MODELS = {
    "llama3": ("llama", "llama-bpe", _LLAMA3 | {"attention_bias": True, "mlp_bias": True}),
    "smollm": ("llama", "smollm", _rope("linear", factor=2.0) | {"tie_word_embeddings": True}),
    "mistral": ("mistral", "sentencepiece", {"head_dim": 32, "sliding_window": 128}),
    "qwen2": ("qwen2", "qwen2", _rope("yarn", **_SHORT)),
    "qwen3": ("qwen3", "qwen2", _rope("yarn", attention_factor=1.5, **_SHORT) | {"head_dim": 32}),
    "gpt2": ("gpt2", "gpt-2", {"n_inner": 96}),
}


def save(folder, name, **changes):
    """Returns the model. Its weights are large enough for every setting to show in its outputs."""
    family, kind, settings = MODELS[name]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=make_tokenizer(kind),
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        unk_token="<unk>" if kind == "sentencepiece" else "</s>",
        chat_template=TEMPLATE,
    )
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
    sizes |= {"vocab_size": 512, "max_position_embeddings": 256}
    sizes |= {} if family == "gpt2" else {"intermediate_size": 96, "num_key_value_heads": 2}
    stops = tokenizer.convert_tokens_to_ids(["</s>", "<|turn|>"])
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": stops}
    config = transformers.AutoConfig.for_model(family, **sizes | ids | settings | changes)
    model, generator = transformers.AutoModelForCausalLM.from_config(config), torch.Generator()
    generator.manual_seed(0)
    for key, tensor in model.named_parameters():
        is_gain = tensor.ndim == 1 and key.endswith("weight")
        tensor.data.normal_(float(is_gain), 0.15, generator=generator)
    model.save_pretrained(folder)
    return model.eval()
