"""The sums of neighbouring positions in one block, held in registers."""

from typing import Any

from .maths import activate_each
from .tensor import store_in
from .vector import Vec, traced

POSITIONS = 7  # with more, x86 runs out of registers for their addresses
Vecs = tuple[Vec, ...]


@traced
def repeated(bias: Vec) -> Vecs:
    return (bias,) * POSITIONS


@traced
def finish(totals: Vecs, y: Any, block: Vec, position: Vec, *activation: Vec) -> None:
    for i, result in enumerate(activate_each(totals, *activation)):
        store_in(y, block, position + i, result)
