"""What a release must keep, and the records that hold it to that. See docs/stability.md."""
