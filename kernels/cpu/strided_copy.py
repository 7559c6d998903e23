"""Fill y with elements of x, in any order. Their packs and formats may differ.

y's channel is split into two digits and its position into four. Digit i has p.length[i] values, and
reads x at p.start[i] + digit on an axis of p.extent[i] elements, p.stride[i] apart when unpacked.
p.border says what lies beyond the extent. `fill` holds the constant, one for each channel of y.
"""

from typing import Any

from numba.extending import register_jitable

from .simd import Tensor, at, gather, lane_ids, load, store, where

CONSTANT, REPLICATE, REFLECT, WRAP, KEEP = range(5)
CHANNEL_DIGITS, DIGITS = 2, 6


@register_jitable
def source(index: int, first: int, last: int, p: Any) -> int:
    """What these digits of `index` add to the index in x, or -1 beyond the border."""
    flat = 0
    for axis in range(last - 1, first - 1, -1):
        if p.length[axis] > 1:
            index, digit = divmod(index, p.length[axis])
        else:
            digit = 0
        i, end = digit + p.start[axis], p.extent[axis] - 1
        if i < 0 or i > end:
            if p.border == REPLICATE:
                i = 0 if i < 0 else end
            elif p.border == REFLECT:
                i = end - abs(abs(i) - end)
            elif p.border == WRAP:
                i %= end + 1
            else:
                return -1
        flat += i * p.stride[axis]
    return flat


def strided_copy(x: Tensor, fill: Tensor, y: Tensor, p: Any, first: int, last: int) -> None:
    for block in range(first, last):
        origins, origin = lane_ids(y) * 0 - 1, 0
        is_reached, is_pack = False, x.pack == y.pack
        for lane in range(min(y.pack, y.c - block * y.pack)):
            flat = source(block * y.pack + lane, 0, CHANNEL_DIGITS, p)
            origins = where(lane_ids(y) == lane, flat, origins)
            origin = flat if lane == 0 else origin
            is_reached = is_reached or flat >= 0
            is_pack = is_pack and flat >= 0 and flat == origin + lane * x.size
        for position in range(y.size):
            index = block * y.cstep + position
            shift = source(position, CHANNEL_DIGITS, DIGITS, p) if is_reached else -1
            if shift < 0 and p.border == KEEP:
                continue
            element = at(x, origin + shift) if is_pack and shift >= 0 else -1
            if element >= 0 and element & (y.pack - 1) == 0:
                value = load(x, element // y.pack)
            else:
                value = load(y, index) if p.border == KEEP else load(fill, block)
                if shift >= 0:
                    inside = origins >= 0
                    value = where(inside, gather(x, where(inside, origins + shift, -1)), value)
            store(y, index, value)
