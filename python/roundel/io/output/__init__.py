"""Writing a model so that it appears whole or not at all."""
