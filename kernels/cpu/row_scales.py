"""For dynamic quantisation: y = 127 / the largest magnitude in each row of x, or 1 if that is 0.

The lanes are rows. Term k of a row is at row * p.row_stride + k * p.term_stride, unpacked.
"""

from typing import Any

from .simd import Tensor, gather, lane_ids, maximum, splat, store, where


def row_scales(x: Tensor, inverse: Tensor, y: Tensor, p: Any, first: int, last: int) -> None:
    for block in range(first, last):
        rows = lane_ids(y) + block * y.pack
        starts = where(rows < y.c, rows, 0) * p.row_stride
        top = splat(y, 0.0)
        for k in range(p.terms):
            top = maximum(abs(gather(x, starts + k * p.term_stride)), top)
        scale = where(top == 0.0, 1.0, 127.0 / top)
        store(y, block, scale)
        store(inverse, block, 1.0 / scale)
