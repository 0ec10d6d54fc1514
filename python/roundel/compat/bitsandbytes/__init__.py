"""The interface of bitsandbytes over Roundel. docs/bitsandbytes.md lists each difference."""

from roundel.compat.bitsandbytes import functional, nn, optim

__all__ = ["functional", "nn", "optim"]

# The release whose interface this is. Libraries such as transformers read it before they import.
__version__ = "0.50.2"
