"""Softmax over p.length packs. x and y have the same pack.

Along the packed axis (p.across) the packs are the blocks of one position, and the lanes are
combined too. Along any other axis they are p.inner apart, and each lane is a row of its own.
In attention (p.attention), a row of -inf is fully masked, and its shares are 0 rather than NaN.
"""

import math
from typing import Any

from .simd import Tensor, exp, lane_ids, lane_max, lane_sum, load, maximum, splat, store, where


def softmax(x: Tensor, y: Tensor, p: Any, first: int, last: int) -> None:
    rows = x.size // p.length  # in a block
    for row in range(first, last):
        block, position = 0, row
        x_step, y_step = x.cstep, y.cstep
        if not p.across:
            block, position = (
                row // rows,
                row % rows // p.inner * p.inner * p.length + row % p.inner,
            )
            x_step, y_step = p.inner, p.inner
        source, target = block * x.cstep + position, block * y.cstep + position
        top = splat(y, -math.inf)
        for i in range(p.length):
            real = lane_ids(y) + (i if p.across else block) * y.pack < y.c
            top = where(real, maximum(top, load(x, source + i * x_step)), top)
        if p.across:
            top = lane_max(top)
        if p.attention:
            top = where(top == -math.inf, 0.0, top)
        total = splat(y, 0.0)
        for i in range(p.length):
            real = lane_ids(y) + (i if p.across else block) * y.pack < y.c
            total += where(real, exp(load(x, source + i * x_step) - top), 0.0)
        if p.across:
            total = lane_sum(total)
        if p.attention:
            total = where(total == 0, 1.0, total)
        for i in range(p.length):
            store(y, target + i * y_step, exp(load(x, source + i * x_step) - top) / total)
