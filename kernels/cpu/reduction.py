"""Reduces a box of p.box = (d, h, w) elements, and all the channels too if p.across.

Across channels, the lanes are combined and y is unpacked. Otherwise y has x's pack.
"""

import math
from typing import Any

from numba.extending import register_jitable

from .simd import (
    Tensor,
    Vec,
    at,
    exp,
    lane,
    lane_ids,
    lane_max,
    load,
    log,
    maximum,
    minimum,
    put,
    splat,
    sqrt,
    store,
    where,
)

SUM, ASUM, SUMSQ, MEAN, MAX, MIN, PROD, L1, L2, LOG_SUM, LOG_SUM_EXP = range(11)


@register_jitable
def combine(a: Vec, b: Vec, kind: int) -> Vec:
    if kind == MAX:
        return maximum(a, b)
    if kind == MIN:
        return minimum(a, b)
    return a * b if kind == PROD else a + b


@register_jitable
def place(i: int, h: int, w: int, plane: int, row: int) -> int:
    """Where element i of a box that is h by w lies in a channel."""
    return i // (h * w) * plane + i // w % h * row + i % w


def reduction(x: Tensor, y: Tensor, p: Any, first: int, last: int) -> None:
    depth, height, width = p.box[0], p.box[1], p.box[2]
    kind, plane, count = p.kind, x.h * x.w, depth * height * width
    kept = x.size // count
    neutral = -math.inf if kind == MAX else math.inf if kind == MIN else 1.0 * (kind == PROD)
    for item in range(first, last):
        corner = place(item % kept, x.h // height, x.w // width, plane, x.w)
        blocks = range(item // kept, x.blocks if p.across else item // kept + 1)
        top = splat(x, -math.inf)
        if kind == LOG_SUM_EXP:
            for block in blocks:
                for i in range(count):
                    index = block * x.cstep + corner + place(i, height, width, plane, x.w)
                    is_real = lane_ids(x) + block * x.pack < x.c
                    top = where(is_real, maximum(top, load(x, index)), top)
            top = lane_max(top) if p.across else top
            top = where(abs(top) < math.inf, top, 0.0)
        result = splat(x, neutral)
        for block in blocks:
            is_real = lane_ids(x) + block * x.pack < x.c
            for i in range(count):
                term = load(x, block * x.cstep + corner + place(i, height, width, plane, x.w))
                if kind == LOG_SUM_EXP:
                    term = exp(term - top)
                elif kind in (SUMSQ, L2):
                    term = term * term
                elif kind in (ASUM, L1):
                    term = abs(term)
                result = where(is_real, combine(result, term, kind), result)
        if p.across:
            lanes, result = result, splat(x, lane(result, 0))
            for i in range(1, x.pack):
                result = combine(result, splat(x, lane(lanes, i)), kind)
        if kind == L2:
            result = sqrt(result)
        elif kind >= LOG_SUM:
            result = log(result) + top if kind == LOG_SUM_EXP else log(result)
        result = result / p.count * p.coeff
        if p.across:
            put(y, at(y, item), result)
        else:
            store(y, item // kept * y.cstep + item % kept, result)
