"""Copy a large tensor into another pack, by shuffling sixteen positions at a time in registers.

The launch has the wider of the two packs, which divides the channels. A piece of work is one block
of that pack.
"""

from typing import Any

from llvmlite import ir

from .simd import Tensor, Vec
from .simd.vector import I32, traced

POSITIONS = 16  # a cache line of unpacked float32


def shuffled(a: Vec, b: Vec, lanes: list[int]) -> Vec:
    """Lanes of a, and then of b, by number."""
    mask = ir.VectorType(I32, len(lanes))(lanes)
    return Vec(a.builder, a.builder.shuffle_vector(a.value, b.value, mask), a.kind, len(lanes))


def joined(a: Vec, b: Vec, pack: int) -> Vec:
    """Two blocks of this pack as one of twice the pack."""
    starts = (side + i for i in range(0, a.width, pack) for side in (0, a.width))
    return shuffled(a, b, [start + lane for start in starts for lane in range(pack)])


def halves(x: Vec, pack: int) -> list[Vec]:
    """One block as two of this pack."""
    return [shuffled(x, x, [i for i in range(x.width) if i // pack % 2 == side]) for side in (0, 1)]


def move(x: Any, y: Any, piece: Vec, position: Vec, source: int, target: int) -> None:
    def places(tensor: Any, pack: int) -> list[Vec]:
        count = x.traits.width // pack
        return [((piece * count + i) * tensor.cstep + position) * pack for i in range(count)]

    blocks, pack = [x.read(place, POSITIONS * source) for place in places(x, source)], source
    while pack < target:
        blocks = [joined(a, b, pack) for a, b in zip(blocks[::2], blocks[1::2], strict=True)]
        pack *= 2
    while pack > target:
        pack //= 2
        blocks = [half for block in blocks for half in halves(block, pack)]
    for place, block in zip(places(y, target), blocks, strict=True):
        y.write(place, block)


@traced
def move_tile(x: Any, y: Any, piece: Vec, position: Vec) -> None:
    """Shuffles are fixed when the kernel compiles, so there is a branch for each pair of packs."""
    wide = x.traits.width
    for narrow in (pack for pack in (1, 4, 8) if pack < wide):
        with x.builder.if_then((x.pack == narrow).value):
            move(x, y, piece, position, narrow, wide)
        with x.builder.if_then((y.pack == narrow).value):
            move(x, y, piece, position, wide, narrow)


def shuffled_repack(x: Tensor, y: Tensor, p: Any, first: int, last: int) -> None:
    for piece in range(first, last):
        for start in range(0, y.size, POSITIONS):
            move_tile(x, y, piece, min(start, y.size - POSITIONS))  # the last tile overlaps
