"""Resizing through 1 (nearest), 2 (linear) or 4 (cubic) taps. x and y have the same pack.

p.taps, p.step and p.start each hold the value for h, then for w.
"""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable

from .simd import Tensor, fma, load, splat, store


@register_jitable
def locate(i: int, taps: int, step: float, start: float) -> tuple[int, float]:
    """The first tap, and the coordinate's distance from it."""
    coordinate = np.float32(i) * step + start
    first = math.floor(coordinate) - (taps - 1) // 2
    return first, float(coordinate - first)


@register_jitable
def coefficient(distance: float, taps: int) -> float:
    t = abs(distance)
    if taps < 4:
        return 1.0 if taps == 1 else 1 - t
    return (1.25 * t - 2.25) * t * t + 1 if t <= 1 else -0.75 * (t - 1) * (t - 2) * (t - 2)


def interp(x: Tensor, y: Tensor, p: Any, first: int, last: int) -> None:
    for block in range(first, last):
        for position in range(y.size):
            top, down = locate(position // y.w, p.taps[0], p.step[0], p.start[0])
            left, along = locate(position % y.w, p.taps[1], p.step[1], p.start[1])
            total = splat(y, -0.0)  # unlike 0, it keeps the sign of a zero that is only moved
            for j in range(p.taps[0]):
                source = block * x.cstep + min(max(top + j, 0), x.h - 1) * x.w
                row = splat(y, -0.0)
                for i in range(p.taps[1]):
                    value = load(x, source + min(max(left + i, 0), x.w - 1))
                    row = fma(value, coefficient(along - i, p.taps[1]), row)
                total = fma(row, coefficient(down - j, p.taps[0]), total)
            store(y, block * y.cstep + position, total)
