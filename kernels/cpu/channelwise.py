"""One operation on every element, with two operands that have one value for each channel."""

from typing import Any

from .operations import Operation, evaluate
from .simd import Tensor, load, store


def channelwise(
    x: Tensor, b: Tensor, c: Tensor, y: Tensor, operation: Operation, p: Any, first: int, last: int
) -> None:
    for block in range(first, last):
        second, third = load(b, block), load(c, block)
        for position in range(y.size):
            value = load(x, block * x.cstep + position)
            store(y, block * y.cstep + position, evaluate(operation, value, second, third))
