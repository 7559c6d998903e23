"""Local response normalisation, across channels or within each. x and y have the same pack."""

from typing import Any

from .simd import Tensor, Vec, fma, gather, lane_ids, load, splat, store, where
from .simd.maths import libm
from .simd.vector import traced


@traced
def power(base: Vec, exponent: Vec) -> Vec:
    return libm("powf", base, exponent)


def lrn(x: Tensor, y: Tensor, p: Any, first: int, last: int) -> None:
    half = p.size // 2
    for block in range(first, last):
        for position in range(y.size):
            total = splat(y, 0.0)
            if p.across:
                for shift in range(-half, p.size - half):
                    channels = lane_ids(y) + block * y.pack + shift
                    value = gather(x, where(channels < x.c, channels * x.size + position, -1))
                    total = fma(value, value, total)
            else:
                top, left = position // x.w - half, position % x.w - half
                for h in range(max(top, 0), min(top + p.size, x.h)):
                    for w in range(max(left, 0), min(left + p.size, x.w)):
                        value = load(x, block * x.cstep + h * x.w + w)
                        total = fma(value, value, total)
            factor = power(fma(total, p.scale, p.bias), -p.beta)
            store(y, block * y.cstep + position, load(x, block * x.cstep + position) * factor)
