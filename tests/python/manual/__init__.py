"""Running the manual's code blocks."""
