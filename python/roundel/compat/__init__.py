"""Other libraries' interfaces over Roundel, so that code written for them runs unchanged."""

import os
import sys
import warnings

from roundel.compat._startup import sitecustomize as _startup

__all__ = ["install"]


def install() -> None:
    """From here on, `import qtorch` and `import bitsandbytes` give the packages in this one.

    That holds even if the originals are installed, and in Python processes started later, which
    learn of it through PYTHONPATH. If an original has been imported already, a RuntimeWarning says
    so. A second call changes nothing.
    """
    _startup.redirect_imports()
    others = os.environ.get("PYTHONPATH")
    if not others:
        os.environ["PYTHONPATH"] = _startup.FOLDER
    elif not (others + os.pathsep).startswith(_startup.FOLDER + os.pathsep):
        os.environ["PYTHONPATH"] = _startup.FOLDER + os.pathsep + others

    for original, layer in _startup.LAYERS.items():
        loaded = sys.modules.get(original)
        if loaded is None or loaded is sys.modules.get(layer):
            continue
        for name in list(sys.modules):
            if name.partition(".")[0] == original:
                del sys.modules[name]
        warnings.warn(
            f"{original} was imported before roundel.compat.install(): later imports give {layer}, "
            "but what has been imported already is still the original's",
            RuntimeWarning,
            stacklevel=2,
        )
