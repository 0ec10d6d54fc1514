"""Checkpoints in the layouts of other tools, as views of the plain arrays in their files."""
