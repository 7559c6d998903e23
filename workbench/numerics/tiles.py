"""Work on a large array a tile at a time, so that it stays in the cache, on several cores."""

import contextvars
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from workbench.numerics.arrays import Array, Shape

Tile = tuple[slice, ...]
Found = TypeVar("Found")

_TILE = 1 << 17  # elements; with fewer, threads would mostly wait for the interpreter
_MOST_THREADS = 8


def in_tiles(function: Callable[[Tile], Found], shape: Shape) -> list[Found]:
    """Under the caller's `np.errstate`."""
    tiles = _tiles(shape)
    if len(tiles) < _MOST_THREADS:
        return list(map(function, tiles))
    context = contextvars.copy_context()
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
        return list(threads.map(lambda tile: context.copy().run(function, tile), tiles))


def copied(values: Array, dtype: Any) -> Array:
    """In C's order. Most of the time goes on fresh pages, which threads get side by side."""
    copy = np.empty(values.shape, dtype)
    in_tiles(lambda tile: copy.__setitem__(tile, values[tile]), values.shape)
    return copy


def _tiles(shape: Shape) -> list[Tile]:
    if math.prod(shape) <= _TILE:
        return [(slice(None),) * len(shape)]
    if (inner := math.prod(shape[1:])) > _TILE:
        return [(slice(i, i + 1), *rest) for rest in _tiles(shape[1:]) for i in range(shape[0])]
    step = _TILE // inner
    return [(slice(i, i + step), *_tiles(shape[1:])[0]) for i in range(0, shape[0], step)]
