"""The formulas of docs/reference/schemes.md, written a second time.

Nothing here asks the library what a scheme means: a `Recipe` describes one and writes its text.
Only `compare` imports roundel.
"""
