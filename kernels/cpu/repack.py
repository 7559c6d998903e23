"""Copy a tensor into another pack and format."""

from typing import Any

from .simd import Tensor, gather, lane_ids, store, where


def repack(x: Tensor, y: Tensor, p: Any, first: int, last: int) -> None:
    for block in range(first, last):
        channels = lane_ids(y) + block * y.pack
        for position in range(y.size):
            flat = where(channels < y.c, channels * y.size + position, -1)
            store(y, block * y.cstep + position, gather(x, flat))
