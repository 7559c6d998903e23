"""Which rows of a large case to judge exactly, beside its sample."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from workbench.numerics.arrays import Array
from workbench.programs.slicing import Rows
from workbench.testcases.part import SAMPLE, Sampling
from workbench.verdict.screen import Screened, energies

_LOUDER = 4.0  # times the mean square of the scores in the sample's quietest row
# The estimated limit is low on purpose. So once the highest scores of two parts have been cleared,
# only those that are this high are still looked at.
_PARTS, _CLEARLY = 2, 4.0
_DOUBLINGS = 4  # of a part's size, where one follows another


def suspects(sampling: Sampling, screens: Sequence[Screened]) -> Iterator[Rows]:
    """The rows of the highest scores, and of the highest mean squares."""
    slicer, scores = sampling.slicer, [screen.score for screen in screens]
    # For each output, which of its axes each cut axis is.
    axes = [
        {a: at for a in sampling.rows if (at := slicer.axis_in(i, a)) is not None}
        for i in range(len(scores))
    ]
    means = {
        axis: sum(_energy(x, own[axis]) for x, own in zip(scores, axes, strict=True) if axis in own)
        + np.zeros(slicer.shape[axis])
        for axis in sampling.rows
    }
    is_loud = any(x.max() > _LOUDER * x[sampling.rows[a]].min() for a, x in means.items())
    for done in itertools.count():
        output = int(np.argmax([x.max() for x in scores]))
        score, own = scores[output], axes[output]
        worst = np.unravel_index(score.argmax(), score.shape)
        if score[worst] <= (1 if done < _PARTS else _CLEARLY) and (done or not is_loud):
            return
        counts, rows = slicer.counts(SAMPLE << min(done, _DOUBLINGS)), {}
        for axis in sampling.rows:
            peaks = _peaks(score, own[axis]) if axis in own else means[axis]
            orders = np.argsort([-peaks, -(peaks if done else means[axis])])
            first = [worst[own[axis]]] if axis in own else []
            ranked = dict.fromkeys([*first, *orders.T.ravel()[: 2 * counts.get(axis, len(peaks))]])
            rows[axis] = np.sort(list(ranked)[: counts.get(axis)])
        yield rows
        scores = scores if done else [x.copy() for x in scores]
        for x, own in zip(scores, axes, strict=True):
            index = {own[axis]: rows[axis] for axis in own}
            x[np.ix_(*(index.get(axis, np.arange(n)) for axis, n in enumerate(x.shape)))] = 0


def _energy(score: Array, axis: int) -> Array:
    return energies(score, [axis])[0].ravel() / score.size


def _peaks(score: Array, axis: int) -> Array:
    return score.max(tuple(other for other in range(score.ndim) if other != axis))
