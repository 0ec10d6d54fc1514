"""A regular package, so that no installed package named `tests` hides these folders."""
