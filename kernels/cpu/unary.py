"""One operation on every element, with two parameters. x and y have the same layout."""

from typing import Any

from .operations import Operation, evaluate
from .simd import Tensor, load, splat, store


def unary(x: Tensor, y: Tensor, operation: Operation, p: Any, first: int, last: int) -> None:
    alpha, beta = splat(y, p.alpha), splat(y, p.beta)
    for block in range(first, last):
        for position in range(y.size):
            value = load(x, block * x.cstep + position)
            store(y, block * y.cstep + position, evaluate(operation, value, alpha, beta))
