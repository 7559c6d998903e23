"""Finding a tensor among others by its values, whatever its layout."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import numpy as np

from workbench.numerics.arrays import Array, Shape

_SAMPLE = 256  # elements, which choose the few tensors that are compared in full
_MOST_AXES = 5
_MASK = -9000  # and below. Converters write an attention mask as anything from -1e4 to -inf.
Axes = tuple[int, ...] | None


def plain(x: Array) -> Array:
    """In float64, with zeros for masks and for what is not a number."""
    x = np.asarray(x, np.float64)
    if x.size and x.min() > _MASK and x.max() < math.inf:
        return x
    return np.where((x > _MASK) & (x < math.inf), x, 0)


def distance(expected: Array, actual: Array) -> float:
    with np.errstate(all="ignore"):
        error = np.linalg.norm((plain(actual) - (expected := plain(expected))).ravel())
        return float(error / np.linalg.norm(expected.ravel())) if error else 0.0


@dataclass(frozen=True)
class Match:
    """One of the two is transposed, if either is; then their elements are in the same order."""

    key: Any
    error: float
    theirs: Axes
    ours: Axes

    @property
    def is_transposed(self) -> bool:
        return bool(self.theirs or self.ours)

    def laid_out(self, found: Array, shape: Shape) -> Array:
        """What was found, in the layout of what was sought."""
        if self.ours is None:
            return _viewed(found, self.theirs).reshape(shape)
        long = [n for n in shape if n > 1]
        moved = found.reshape([long[axis] for axis in self.ours])
        return moved.transpose(np.argsort(self.ours)).reshape(shape)


def _viewed(x: Array, axes: Axes) -> Array:
    return x if axes is None else x.squeeze().transpose(axes)


def _samples(x: Array) -> Iterator[tuple[Axes, Array]]:
    places = np.arange(x.size)
    if x.size > _SAMPLE:
        places = np.arange(_SAMPLE) * 2_654_435_761 % x.size
    rank = x.squeeze().ndim
    for axes in [None, *list(permutations(range(rank if rank <= _MOST_AXES else 0)))[1:]]:
        yield axes, plain(_viewed(x, axes).flat[places])


class Pool:
    def __init__(self) -> None:
        self.arrays: dict[Any, Array] = {}
        self._by_size: dict[int, list[tuple[Any, Axes, Array]]] = defaultdict(list)
        self._stacked: dict[int, Array] = {}

    def add(self, key: Hashable, x: Array) -> None:
        self.arrays[key] = x
        self._by_size[x.size] += [(key, axes, sample) for axes, sample in _samples(x)]
        self._stacked.pop(x.size, None)

    def near(
        self, x: Array, within: float, most: int = 3, among: Callable[[Any], bool] | None = None
    ) -> list[Match]:
        """Up to `most` of those whose relative error is `within` that, the nearest first."""
        rows = self._by_size.get(x.size)
        if not rows or not x.size:
            return []
        if x.size not in self._stacked:
            self._stacked[x.size] = np.stack([sample for _, _, sample in rows])
        stacked, guesses = self._stacked[x.size], []
        unmoved = np.array([i for i, row in enumerate(rows) if row[1] is None])
        with np.errstate(all="ignore"):
            for ours, sample in _samples(x):
                chosen = unmoved if ours else np.arange(len(rows))
                apart = np.linalg.norm(stacked[chosen] - sample, axis=1)
                # A sample of a sparse tensor may be all zeros, or hold most of its error.
                scale = np.maximum(np.linalg.norm(stacked[chosen], axis=1), 1e-300)
                errors = apart / scale
                for i in np.flatnonzero(errors <= max(10 * within, 1e-4)):
                    key, theirs, _ = rows[chosen[i]]
                    if among is None or among(key):
                        guesses.append((errors[i], bool(theirs or ours), key, theirs, ours))
        found: dict[Any, Match] = {}
        guesses.sort(key=lambda guess: guess[:2])
        for _, _, key, theirs, ours in guesses[: 2 * most]:
            if key not in found or found[key].error > 1e-6:
                error = distance(
                    _viewed(self.arrays[key], theirs).ravel(), _viewed(x, ours).ravel()
                )
                if error <= within and (key not in found or error < found[key].error):
                    found[key] = Match(key, error, theirs, ours)
        return sorted(found.values(), key=lambda match: match.error)[:most]
