"""What a release must keep, and the records of it. See docs/internals/stability-records.md."""
