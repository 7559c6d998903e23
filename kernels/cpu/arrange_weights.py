"""Dynamic weights, of any pack, into the (out, taps * inputs) that the convolutions read.

Within a group of x, p.steps are the distances between outputs and between inputs.
"""

from typing import Any

from .simd import Tensor, gather, lane_ids, minimum, store


def arrange_weights(x: Tensor, y: Tensor, p: Any, first: int, last: int) -> None:
    for block in range(first, last):
        channels = minimum(lane_ids(y) + block * y.pack, y.c - 1)
        rows = channels // p.outputs * p.outputs * y.size + channels % p.outputs * p.steps[0]
        for term in range(y.size):
            value = gather(x, rows + term % p.inputs * p.steps[1] + term // p.inputs)
            store(y, block * y.cstep + term, value)
