"""Torch tensors on their way into and out of the extension."""
