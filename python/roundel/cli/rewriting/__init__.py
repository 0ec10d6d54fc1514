"""What `quantize` and `dequantize` share: planning a model's new form, and writing it."""
