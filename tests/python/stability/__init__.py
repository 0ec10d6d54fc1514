"""What a release must keep, and the records of it. See docs/reference/stability.md."""
