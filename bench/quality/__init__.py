"""KL divergence against bytes, for Roundel's GGUF files and llama.cpp's own."""
