"""y = activate(p.scale * sum(a * b) + p.c_scale * c). The lanes run along y's outermost axis.

Each operand has `strides`: how far its unpacked index moves along y's c, d, h and w, and from term
to term. `share` channels of y read the same elements of b. Within a run of p.run terms, an
operand's terms are `step` elements apart in its buffer.
"""

from typing import Any

from .simd import Tensor, activate, at, fma, gather, get, lane_ids, load, splat, store, where

ALIKE, PACKED = 0, 1  # the lanes all hold one element, or one pack; otherwise they are gathered


def product(a: Tensor, b: Tensor, c: Tensor, y: Tensor, p: Any, first: int, last: int) -> None:
    sa, sb, sc = p.a_strides, p.b_strides, p.c_strides
    for block in range(first, last):
        channel = block * y.pack
        channels = where(lane_ids(y) + channel < y.c, lane_ids(y) + channel, channel)
        a_lanes, b_lanes = channels * sa[0], channels // p.share * sb[0]
        for position in range(y.size):
            d, h, w = position // (y.h * y.w), position // y.w % y.h, position % y.w
            i, j = d * sa[1] + h * sa[2] + w * sa[3], d * sb[1] + h * sb[2] + w * sb[3]
            total = splat(y, 0)
            for _ in range(p.terms // p.run):
                a_at, b_at = at(a, channel * sa[0] + i), at(b, channel // p.share * sb[0] + j)
                a_pack, b_pack = a_at // y.pack, b_at // y.pack
                for k in range(p.run):
                    if p.a_lanes == ALIKE:
                        left = splat(y, get(a, a_at + k * p.a_step))
                    elif p.a_lanes == PACKED:
                        left = load(a, a_pack + k * sa[4])
                    else:
                        left = gather(a, a_lanes + (i + k * sa[4]))
                    if p.b_lanes == ALIKE:
                        right = splat(y, get(b, b_at + k * p.b_step))
                    elif p.b_lanes == PACKED:
                        right = load(b, b_pack + k * sb[4])
                    else:
                        right = gather(b, b_lanes + (j + k * sb[4]))
                    total = fma(left, right, total)
                i, j = i + p.run * sa[4], j + p.run * sb[4]
            bias = gather(c, channels * sc[0] + (d * sc[1] + h * sc[2] + w * sc[3]))
            total = fma(total, splat(y, p.scale), bias * splat(y, p.c_scale))
            store(y, block * y.cstep + position, activate(total, p.activation, p.alpha, p.beta))
