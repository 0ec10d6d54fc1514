"""Matmuls and convolutions that accumulate in a narrow format."""
