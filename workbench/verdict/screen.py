"""Every element of a large output, against an allowance that is carried over from a sample of it.

The screen decides no verdict. It only says where to work the allowance out exactly.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from workbench.numerics.arrays import Array, error_of
from workbench.numerics.cut import Cut
from workbench.numerics.formats import FLOAT32, Format
from workbench.numerics.tiles import Tile, in_tiles

_MARGIN = 2.0
_STEADY = 0.5  # the deviation of a share's logarithm
# Not the least, which a row as exact as the first of a causal attention would set.
_low = partial(np.quantile, q=0.25)


@dataclass(frozen=True)
class Allowed:
    """One output of the sample."""

    cut: Cut
    budget: Array
    limit: Array


@dataclass(frozen=True, eq=False)
class Screened:
    """`limit` is what the sample has as a rule, less a margin, for a value and a row of that size."""

    budget: Array
    limit: Array
    score: Array  # the error ÷ limit
    too_large: int  # how many answers do not fit their format


def screened(expected: Array, actual: Array, format: Format | None, sample: Allowed) -> Screened:
    """An allowance is a store's half ulp, and a share of either the value or its row and column."""
    budget, limit, score = (np.empty(expected.shape, np.float32) for _ in range(3))
    largest = format.largest if format else np.inf
    with np.errstate(all="ignore"):
        factors = _scale(expected, sample.cut)
        sizes = (np.abs(sample.cut.of(expected)), reduce(np.multiply, map(sample.cut.of, factors)))
        store = _store(sizes[0], format)
        shares = [(sample.limit - store) / size for size in sizes]
        spreads = [_of_positive(lambda x: np.log(x).std(), each) for each in shares]
        follows = int(np.argmin(spreads))
        # Other rows may be allowed less than any in the sample, the more so if those vary.
        margin = min(np.exp(2 * spreads[follows]), _MARGIN)
        main, other = _of_positive(_low, shares[follows]) / margin, 0.0
        if spreads[follows] > _STEADY:
            other = _of_positive(np.min, shares[1 - follows]) / margin
        usual = _of_positive(np.median, (sample.budget - store) / sizes[follows])
        factors = [np.broadcast_to(each, expected.shape) for each in factors]

        def screen(tile: Tile) -> int:
            y, got, size, too_large = expected[tile], actual[tile], np.abs(expected[tile]), 0
            if not size.max() <= min(largest, FLOAT32.largest):  # a store may overflow or saturate
                too_large = int(np.count_nonzero((size > largest) & (size < np.inf)))
                top = np.where(size > largest, 0.5, 1) * largest
                y, got = np.clip(y, -top, top), np.clip(got, -top, top)
                size = np.nan_to_num(np.abs(y), posinf=0)
            scale = reduce(np.multiply, (each[tile] for each in factors))
            first, second = (scale, size) if follows else (size, scale)
            store = _store(size, format)
            allowed = (np.maximum(main * first, other * second) if other else main * first) + store
            limit[tile], budget[tile] = allowed, np.minimum(usual * first + store, allowed)
            score[tile] = np.fmax(error_of(y, got) / allowed, 0)
            return too_large

        return Screened(budget, limit, score, sum(in_tiles(screen, expected.shape)))


def _store(size: Array, format: Format | None) -> Array:
    if format is None:
        return np.zeros(())
    return format.ulp(size) / 2 if format.bits < FLOAT32.bits else size * (format.roundoff / 2)


def _of_positive(statistic: Callable[[Array], Any], shares: Array) -> float:
    """Elements that are exact, or open, say nothing of the others."""
    shares = shares[(shares > 0) & (shares < np.inf)]
    return float(statistic(shares)) if shares.size else 0.0


def _scale(expected: Array, cut: Cut) -> list[Array]:
    """Their product is the size of an element's neighbours. There is one for each cut axis."""
    axes = list(cut.rows) or [0]
    found = energies(expected, axes)
    if not np.isfinite(found[0].sum()):
        found = energies(np.nan_to_num(expected, posinf=0, neginf=0).clip(-1e100, 1e100), axes)
    total = found[0].sum()
    shares = [np.sqrt(each * each.size / (total or 1)) for each in found]
    return [np.sqrt(total / expected.size) * (shares[0] if cut.rows else 1), *shares[1:]]


def energies(values: Array, axes: Sequence[int]) -> list[Array]:
    """The sums of squares along each of these axes, in shapes that broadcast against the values."""
    every = range(values.ndim)

    def summed(tile: Tile) -> tuple[Tile, list[Array]]:
        squares = np.square(values[tile])
        return tile, [squares.sum(tuple(i for i in every if i != axis)) for axis in axes]

    sums = [np.zeros(values.shape[axis]) for axis in axes]
    for tile, parts in in_tiles(summed, values.shape):
        for axis, total, part in zip(axes, sums, parts, strict=True):
            total[tile[axis]] += part
    return [
        total.reshape([-1 if i == axis else 1 for i in every])
        for axis, total in zip(axes, sums, strict=True)
    ]
