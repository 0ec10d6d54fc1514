"""Turning a user's model into a list of calls, and checking that the list is the model."""
