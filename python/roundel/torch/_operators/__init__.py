"""The library's calls as torch operators."""
