"""Which of a model's tensors get which scheme. Nothing here needs torch or reads a file."""
