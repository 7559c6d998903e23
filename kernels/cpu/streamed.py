"""One operation on large tensors that are laid out alike, in wide vectors whatever their pack.

Its operands are a and b if p.binary, and else a, p.alpha and p.beta. Each tensor is rows of p.length
elements: its blocks, or one row if no gaps part them. A piece of work is p.piece elements of a row.
"""

from typing import Any

from .operations import Operation, evaluate
from .simd import Tensor, get, put, splat
from .simd.tensor import load_at, store_at

WIDTH = 16  # of the launch's vectors


def streamed(
    a: Tensor, b: Tensor, y: Tensor, operation: Operation, p: Any, first: int, last: int
) -> None:
    binary, alpha, beta = p.binary, splat(y, p.alpha), splat(y, p.beta)
    for piece in range(first, last):
        row, part = divmod(piece, -(-p.length // p.piece))
        in_a, in_b, in_y = row * a.cstep * a.pack, row * b.cstep * b.pack, row * y.cstep * y.pack
        start, end = part * p.piece, min((part + 1) * p.piece, p.length)
        tail = end - end % WIDTH
        for i in range(start, tail, WIDTH):
            second = load_at(b, in_b + i) if binary else alpha
            store_at(y, in_y + i, evaluate(operation, load_at(a, in_a + i), second, beta))
        for i in range(tail, end):
            second = splat(y, get(b, in_b + i)) if binary else alpha
            put(y, in_y + i, evaluate(operation, splat(y, get(a, in_a + i)), second, beta))
