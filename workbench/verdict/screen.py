"""Every element of a large output, against an allowance that is carried over from a sample of it.

The screen decides no verdict. It only says where to work the allowance out exactly.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from workbench.numerics.arrays import Array, Shape, error_of
from workbench.numerics.cut import Cut
from workbench.numerics.formats import FLOAT32, Format

_BLOCK = 1 << 15  # elements, which stay in the cache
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
    budget, limit, score = (np.zeros(expected.shape, np.float32) for _ in range(3))
    largest, too_large = format.largest if format else np.inf, 0
    with np.errstate(all="ignore"):
        scale = _scale(expected, sample.cut)
        sizes = (np.abs(sample.cut.of(expected)), sample.cut.of(scale))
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
        for block in _blocks(expected.shape):
            y, got, size = expected[block], actual[block], np.abs(expected[block])
            if not size.max() <= min(largest, FLOAT32.largest):  # a store may overflow or saturate
                too_large += int(np.count_nonzero((size > largest) & (size < np.inf)))
                top = np.where(size > largest, 0.5, 1) * largest
                y, got = np.clip(y, -top, top), np.clip(got, -top, top)
                size = np.nan_to_num(np.abs(y), posinf=0)
            first, second = (scale[block], size) if follows else (size, scale[block])
            store = _store(size, format)
            allowed = (np.maximum(main * first, other * second) if other else main * first) + store
            limit[block], budget[block] = allowed, np.minimum(usual * first + store, allowed)
            score[block] = np.fmax(error_of(y, got) / allowed, 0)
    return Screened(budget, limit, score, too_large)


def _store(size: Array, format: Format | None) -> Array:
    if format is None:
        return np.zeros(())
    return format.ulp(size) / 2 if format.bits < FLOAT32.bits else size * (format.roundoff / 2)


def _of_positive(statistic: Callable[[Array], Any], shares: Array) -> float:
    """Elements that are exact, or open, say nothing of the others."""
    shares = shares[(shares > 0) & (shares < np.inf)]
    return float(statistic(shares)) if shares.size else 0.0


def _scale(expected: Array, cut: Cut) -> Array:
    """The size of an element's neighbours: the product of its rows' shares, along each cut axis."""
    values, axes = expected, list(range(expected.ndim))
    if not np.isfinite(total := np.vdot(values, values)):
        values = np.nan_to_num(expected, posinf=0, neginf=0).clip(-1e100, 1e100)
        total = np.vdot(values, values)
    scale = np.sqrt(total / values.size)
    for axis in cut.rows:
        energy = np.einsum(values, axes, values, axes, [axis]) * values.shape[axis] / (total or 1)
        scale = scale * np.sqrt(energy).reshape([-1, *[1] * (len(axes) - 1 - axis)])
    return np.broadcast_to(scale, values.shape)


def _blocks(shape: Shape) -> list[tuple[slice, ...]]:
    inner = int(np.prod(shape[1:]))
    if inner > _BLOCK:
        rests = _blocks(shape[1:])
        return [(slice(i, i + 1), *rest) for i in range(shape[0]) for rest in rests]
    step = _BLOCK // inner
    return [(slice(i, i + step),) for i in range(0, shape[0], step)]
