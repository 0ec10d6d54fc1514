"""Int8 networks: the graph, ONNX in and out, and export as C. Nothing here needs torch."""
