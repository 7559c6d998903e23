"""A constant border, put round a block so that a convolution need not test for it."""

from typing import Any

from numba.extending import register_jitable

from .tensor import Tensor, load, splat, store_in


@register_jitable
def pad_block(x: Tensor, block: int, y: Tensor, into: int, p: Any) -> None:
    """x and y have the same pack. p.pad_d, p.pad_h and p.pad_w come before x."""
    border, done = splat(y, p.pad_value), 0
    for d in range(x.d):
        for h in range(x.h):
            source = block * x.cstep + (d * x.h + h) * x.w
            target = ((d + p.pad_d) * y.h + h + p.pad_h) * y.w + p.pad_w
            for position in range(done, target):
                store_in(y, into, position, border)
            for w in range(x.w):
                store_in(y, into, target + w, load(x, source + w))
            done = target + x.w
    for position in range(done, y.size):
        store_in(y, into, position, border)
