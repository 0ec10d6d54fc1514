"""Fake quantization: rounding the tensors of a float model as it runs and trains."""
