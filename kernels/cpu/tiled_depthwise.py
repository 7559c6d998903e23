"""A large depthwise convolution, with the sums of seven positions in registers.

Each block gets its border just before it is used, in a part of `padded` that stays in cache. Tap t of
the sum at a position reads from element origins[position] + steps[t] of that. The weights, and the order of
each sum, are those of depthwise.py.
"""

from typing import Any

from .simd import Tensor, Vec, fma, load
from .simd.border import pad_block
from .simd.neighbours import POSITIONS, Vecs, finish, repeated
from .simd.tensor import entry, load_at
from .simd.vector import traced


@traced
def looked_up(origins: Any, position: Vec) -> Vecs:
    return tuple(entry(origins, position + i) for i in range(POSITIONS))


@traced
def add_tap(totals: Vecs, padded: Any, starts: Vecs, step: Vec, weight: Vec) -> Vecs:
    values = (load_at(padded, start + step) for start in starts)
    return tuple(fma(value, weight, total) for value, total in zip(values, totals, strict=True))


def tiled_depthwise(
    x: Tensor,
    weight_data: Tensor,
    bias_data: Tensor,
    padded: Tensor,
    origins: Tensor,
    steps: Tensor,
    y: Tensor,
    p: Any,
    first: int,
    last: int,
) -> None:
    activation, alpha, beta = p.activation, p.alpha, p.beta
    for block in range(first, last):
        pad_block(x, block, padded, first, p)  # no other thread has this first block
        bias = load(bias_data, block)
        for start in range(0, y.size, POSITIONS):
            position = min(start, y.size - POSITIONS)  # the last tile overlaps the one before
            totals, starts = repeated(bias), looked_up(origins, position)
            for tap in range(steps.c):
                weight = load(weight_data, block * weight_data.cstep + tap)
                step = first * padded.cstep * padded.pack + entry(steps, tap)
                totals = add_tap(totals, padded, starts, step, weight)
            finish(totals, y, block, position, activation, alpha, beta)
