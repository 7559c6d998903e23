"""Every element of a large output, against an allowance that is carried over from a sample of it.

The screen decides nothing. It only says where to work the allowance out exactly.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.numerics.arrays import Array, error_of
from workbench.numerics.cut import Cut
from workbench.numerics.formats import FLOAT32, Format

_BLOCK = 1 << 15  # elements, which stay in the cache
_MARGIN = 2.0
_STEADY = 0.5  # the deviation of a share's logarithm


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
    score: Array  # the error ÷ limit; infinite where the answer does not fit its format


def screened(expected: Array, actual: Array, format: Format | None, sample: Allowed) -> Screened:
    """An allowance is a store's half ulp, and a share of either the value or its row and column."""
    budget, limit, score = (np.zeros(expected.shape, np.float32) for _ in range(3))
    with np.errstate(all="ignore"):
        scale = _scale(expected, sample.cut)
        sizes = (np.abs(sample.cut.of(expected)), sample.cut.of(scale))
        store = _store(sizes[0], format)
        spreads = [_spread((sample.limit - store) / size) for size in sizes]
        follows = int(np.argmin(spreads))
        usual = _share(np.median, sample.budget - store, sizes[follows])
        # Other rows may be allowed less than any in the sample, the more so if those vary.
        margin = min(np.exp(2 * spreads[follows]), _MARGIN)
        least = [_share(_low, sample.limit - store, size) / margin for size in sizes]
        if spreads[follows] < _STEADY:  # then its share of the other is chance
            least[1 - follows] = 0
        for block in _blocks(expected.shape):
            y, row = expected[block], scale[block]
            size, error = np.abs(y), error_of(y, actual[block])
            fits = size.max() <= (format.largest if format else np.inf)
            held = size if fits else np.nan_to_num(size, posinf=0)
            store = _store(held, format)
            limit[block] = allowed = np.maximum(least[0] * held, least[1] * row) + store
            budget[block] = np.minimum(usual * (row if follows else held) + store, allowed)
            score[block] = np.fmax(error / allowed, 0)
            if not fits and format:
                score[block][(size > format.largest) & (size < np.inf)] = np.inf
    return Screened(budget, limit, score)


def _store(size: Array, format: Format | None) -> Array:
    if format is None:
        return np.zeros(())
    return format.ulp(size) / 2 if format.bits < FLOAT32.bits else size * (format.roundoff / 2)


def _share(pick: Callable[[Array], Any], allowance: Array, size: Array) -> float:
    shares = allowance / size
    shares = shares[np.isfinite(shares)]
    return max(float(pick(shares)), 0.0) if shares.size else 0.0


def _low(shares: Array) -> Any:
    """Not the least, which a row as exact as the first of a causal attention would set."""
    return np.quantile(shares, 0.25)


def _spread(shares: Array) -> float:
    return _share(np.std, np.log(shares), np.ones(()))


def _scale(expected: Array, cut: Cut) -> Array:
    """The size of an element's neighbours: the product of its rows' shares, along each cut axis."""
    axes = list(range(expected.ndim))
    values = expected
    if not np.isfinite(total := np.vdot(values, values)):
        values = np.nan_to_num(expected, posinf=0, neginf=0).clip(-1e100, 1e100)
        total = np.vdot(values, values)
    scale = np.sqrt(total / values.size, dtype=np.float32)
    for axis in cut.rows:
        energy = np.einsum(values, axes, values, axes, [axis]) * values.shape[axis] / (total or 1)
        scale = scale * np.sqrt(energy, dtype=np.float32).reshape(
            [-1, *[1] * (len(axes) - 1 - axis)]
        )
    return np.broadcast_to(scale, values.shape)


def _blocks(shape: tuple[int, ...]) -> list[tuple[slice, ...]]:
    inner = int(np.prod(shape[1:]))
    if inner > _BLOCK:
        rests = _blocks(shape[1:])
        return [(slice(i, i + 1), *rest) for i in range(shape[0]) for rest in rests]
    step = _BLOCK // inner
    return [(slice(i, i + step),) for i in range(0, shape[0], step)]
