"""Copy x into the middle of y, and fill the rest with p.pad_value."""

from typing import Any

from .simd import Tensor
from .simd.border import pad_block


def pad(x: Tensor, y: Tensor, p: Any, first: int, last: int) -> None:
    for block in range(first, last):
        pad_block(x, block, y, block, p)
