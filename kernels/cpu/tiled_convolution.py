"""A large convolution of one group, with the sums of two blocks by six positions in registers.

x has its border already, and may have any pack. Term t of the sum at a position reads x's element
origins[position] + steps[t]. The weights, and the order of each sum, are those of convolution.py.
A piece of work is one pair of blocks over one of p.strips strips of tiles, whose inputs stay in cache.
"""

from itertools import product
from typing import Any

from .simd import Tensor, Vec, fma, get, load, minimum
from .simd.maths import activate_each
from .simd.tensor import entry, prefetch, store_in
from .simd.vector import traced

BLOCKS, POSITIONS = 2, 6  # 12 sums, 2 weights and 1 input fill AVX2's 16 registers
Vecs = tuple[Vec, ...]


@traced
def blocks_from(y: Any, block: Vec) -> Vecs:
    """Past the end the last is repeated, and so stored again. The same goes for positions."""
    return tuple(minimum(block + i, y.blocks - 1) for i in range(BLOCKS))


@traced
def positions_from(y: Any, position: Vec) -> Vecs:
    return tuple(minimum(position + i, y.size - 1) for i in range(POSITIONS))


@traced
def biases(bias_data: Any, blocks: Vecs) -> Vecs:
    return tuple(load(bias_data, block) for block in blocks) * POSITIONS


@traced
def looked_up(origins: Any, positions: Vecs) -> Vecs:
    return tuple(entry(origins, position) for position in positions)


@traced
def add_term(
    totals: Vecs, x: Any, starts: Vecs, step: Vec, weight_data: Any, blocks: Vecs, term: Vec
) -> Vecs:
    weights = [load(weight_data, block * weight_data.cstep + term) for block in blocks]
    values = [get(x, start + step) for start in starts]
    # For the next tile: with many channels, the processor loses track of the streams.
    prefetch(x, starts[-1] + step + POSITIONS * weight_data.traits.width)
    pairs = product(values, weights)
    return tuple(fma(*pair, total) for pair, total in zip(pairs, totals, strict=True))


@traced
def finish(totals: Vecs, y: Any, blocks: Vecs, positions: Vecs, *activation: Vec) -> None:
    results = activate_each(totals, *activation)
    for (position, block), result in zip(product(positions, blocks), results, strict=True):
        store_in(y, block, position, result)


def tiled_convolution(
    x: Tensor,
    weight_data: Tensor,
    bias_data: Tensor,
    origins: Tensor,
    steps: Tensor,
    y: Tensor,
    p: Any,
    first: int,
    last: int,
) -> None:
    pairs, tiles = -(-y.blocks // BLOCKS), -(-y.size // POSITIONS)
    activation, alpha, beta = p.activation, p.alpha, p.beta
    for piece in range(first, last):
        strip, pair = divmod(piece, pairs)
        blocks = blocks_from(y, pair * BLOCKS)
        for tile in range(tiles * strip // p.strips, tiles * (strip + 1) // p.strips):
            positions = positions_from(y, tile * POSITIONS)
            totals, starts = biases(bias_data, blocks), looked_up(origins, positions)
            for term in range(steps.c):
                totals = add_term(totals, x, starts, entry(steps, term), weight_data, blocks, term)
            finish(totals, y, blocks, positions, activation, alpha, beta)
