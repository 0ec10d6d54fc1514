"""Quantizing a model for the least error on data. docs/reference/calibration.md has the method."""
