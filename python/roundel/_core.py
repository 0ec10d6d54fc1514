"""Python prefers the compiled extension of this name, so this runs only where that is missing."""

raise ImportError(
    "Roundel's C extension is not built: install the package, as with `pip install .`"
)
