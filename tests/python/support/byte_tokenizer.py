"""A tokenizer of single bytes, for language models that need no download."""

import tokenizers
import transformers

END = "<|endoftext|>"
# The sizes of a model to go with it.
TINY = {"vocab_size": 257, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}


def save_tokenizer(folder, **options):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {symbol: index for index, symbol in enumerate([*alphabet, END])}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], **options).save_pretrained(folder)
