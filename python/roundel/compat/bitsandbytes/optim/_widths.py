"""The forms of an optimizer whose name fixes the width of its state."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)


def fixed_width(bits: int, shown: int | None = None) -> Callable[[Class], Class]:
    """Give a subclass its parent's arguments, with `optim_bits` fixed.

    That argument is dropped, unless bitsandbytes keeps it with the default `shown`.
    """

    def decorate(cls: Class) -> Class:
        inherited = cls.__init__  # type: ignore[misc]
        signature = inspect.signature(inherited)
        signature = signature.replace(
            parameters=[
                parameter.replace(default=shown) if name == "optim_bits" else parameter
                for name, parameter in signature.parameters.items()
                if name != "optim_bits" or shown
            ]
        )

        def initialize(*arguments: Any, **keywords: Any) -> None:
            given = signature.bind(*arguments, **keywords).arguments
            if (asked := given.get("optim_bits", bits)) not in (bits, shown):
                raise ValueError(f"optim_bits is {asked!r}, but {cls.__name__} has {bits}")
            inherited(**given | {"optim_bits": bits})

        initialize.__signature__ = signature  # type: ignore[attr-defined]
        cls.__init__ = initialize  # type: ignore[misc]
        return cls

    return decorate
