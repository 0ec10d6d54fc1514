"""ONNX export: the library's operators as standard nodes, or a refusal."""
