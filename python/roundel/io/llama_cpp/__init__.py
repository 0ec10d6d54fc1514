"""Language models as llama.cpp has them in GGUF files, to and from transformers' form."""
