"""Turn pairs of features by an angle that depends on the row. The lanes are heads.

x and y have the same pack. The caches have a column for each pair, or one for each feature.
"""

from typing import Any

from .simd import Tensor, fma, get, load, offset, store


def rotary(
    x: Tensor, cosines: Tensor, sines: Tensor, y: Tensor, p: Any, first: int, last: int
) -> None:
    apart = 1 if p.interleaved else y.w // 2
    for block in range(first, last):
        for position in range(y.size):
            row, feature = position // y.w, position % y.w
            is_second = feature // apart % 2 == 1
            column = feature // 2 if p.interleaved else feature % cosines.size
            cosine = get(cosines, offset(cosines, row, column))
            sine = get(sines, offset(sines, row, column))
            source = block * x.cstep + position
            other = load(x, source - apart) if is_second else -load(x, source + apart)
            store(y, block * y.cstep + position, fma(load(x, source), cosine, other * sine))
