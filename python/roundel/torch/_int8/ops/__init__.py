"""The operators of an int8 graph. Each file holds all that the torch side knows of a family.

To add an operator, write these two side by side in its family's file:

- a function under `@rule`, which turns a call of torch's into ops, or says why it stays in float;
- a `Simulation`, which computes the op on floats and on codes. A `Move` needs only the first.

A function of one value needs neither: name it in `tables`.
"""

from roundel.torch._int8.ops import arithmetic, elementwise, layout, pooling, weighted  # noqa: F401
from roundel.torch._int8.ops.simulation import SIMULATIONS, Move

MOVES = frozenset(kind for kind, each in SIMULATIONS.items() if issubclass(each, Move))
