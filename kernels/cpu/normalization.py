"""Normalisation with a two-pass variance. x and y have the same pack, and may be one buffer.

A group is p.length positions of p.channels channels. With one channel, each lane is a group of its
own; with more, lanes are combined. A piece of work is p.span blocks, which no group straddles.
"""

from typing import Any

from .simd import Tensor, fma, get, lane, lane_ids, lane_sum, load, splat, sqrt, store, where


def normalization(
    x: Tensor, gamma_data: Tensor, beta_data: Tensor, y: Tensor, p: Any, first: int, last: int
) -> None:
    rows = y.size // p.length
    width = p.channels if p.channels > 1 else y.pack  # the channels that are measured at once
    count = splat(y, p.length * p.channels)
    for piece in range(first, last):
        row, first_block = piece % rows * p.length, piece // rows * p.span
        start = first_block * y.pack
        mean, gain = splat(y, 0.0), splat(y, 0.0)
        for block in range(first_block, min(first_block + p.span, y.blocks)):
            # Measure each group that starts in this block, before any of it is overwritten.
            while start < min((block + 1) * y.pack, y.c):
                end = min(start + width, y.c)
                centre, moment = splat(y, 0.0), splat(y, 0.0)
                for power in range(1 if p.centred else 2, 3):
                    moment = splat(y, 0.0)
                    for other in range(block, (end - 1) // y.pack + 1):
                        channels = lane_ids(y) + other * y.pack
                        is_member = (channels >= start) & (channels < end)
                        for i in range(row, row + p.length):
                            value = load(x, other * x.cstep + i) - centre
                            moment += where(is_member, value if power == 1 else value * value, 0.0)
                    moment = (lane_sum(moment) if p.channels > 1 else moment) / count
                    if power == 1:
                        centre = moment
                onwards = lane_ids(y) + block * y.pack >= start
                mean = where(onwards, centre, mean)
                gain = where(onwards, 1.0 / sqrt(moment + p.eps), gain)
                start = end
            for i in range(p.length):
                if p.per_channel:
                    gamma, beta = load(gamma_data, block), load(beta_data, block)
                else:
                    gamma, beta = splat(y, get(gamma_data, i)), splat(y, get(beta_data, i))
                value = (load(x, block * x.cstep + row + i) - mean) * gain
                store(y, block * y.cstep + row + i, fma(value, gamma, beta))
            # The last lane's group may go on in the next block.
            mean, gain = splat(y, lane(mean, y.pack - 1)), splat(y, lane(gain, y.pack - 1))
