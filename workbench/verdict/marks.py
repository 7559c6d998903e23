"""The mark that a weaker arithmetic leaves on an error. Without it, it excuses nothing.

None of them depends on the error's size, so more damage never finds a new excuse.
"""

import numpy as np

from workbench.numerics import calibration
from workbench.numerics.formats import Format
from workbench.numerics.precision import Precision
from workbench.programs.errors import Level
from workbench.verdict.observation import Observation, admits, rms


def likeness(emulated: Precision, seen: Observation) -> float:
    """How well the error correlates with the one that this arithmetic really makes."""
    theirs = seen.oracle.error(seen.oracle.emulated(emulated))
    limit = seen.oracle.allowance(seen.oracle.placement.precision).bound
    both = np.isfinite(theirs + seen.error + limit) & (
        np.abs(seen.oracle.expected) <= seen.oracle.largest
    )
    # In relative terms, lest a few large elements decide it.
    scale = np.maximum(np.abs(seen.oracle.expected[both]), rms(seen.oracle.expected[both]))
    ours, theirs = seen.error[both] / scale, theirs[both] / scale
    return float(
        np.nan_to_num(ours @ theirs / np.sqrt((ours @ ours) * (theirs @ theirs)), posinf=0)
    )


def resembles(emulated: Precision, seen: Observation) -> bool:
    """Where it overflows, nothing is left to compare."""
    return not np.isfinite(seen.actual).all() or likeness(emulated, seen) > calibration.RESEMBLANCE


def is_held_in(format: Format, seen: Observation) -> bool:
    return np.array_equal(format.round(seen.actual), seen.actual, equal_nan=True)


def is_in_the_sums(precision: Precision, seen: Observation) -> bool:
    """A sum that a row shares, as in a softmax or a norm, can only move the whole row together."""
    fitted, oracle = seen.fitter(precision).by_row(), seen.oracle
    allowance = oracle.allowance(precision, Level.EXACT_SUMS)
    return fitted is None or admits(oracle, allowance, (seen.actual - fitted) / 2)


def has_tiles(length: int, seen: Observation) -> bool:
    """A large Winograd tile is several times noisier at some of its positions than at others."""
    error = np.abs(seen.oracle.split(seen.error)[0])
    if length < 4 or max(error.shape[1:]) < 3 or not np.isfinite(error).all():
        return True
    error = np.where(seen.outputs[0] == 0, np.nan, error)  # an activation hides it there
    for axis in range(1, error.ndim):
        lines = (line[~np.isnan(line)] for line in np.moveaxis(error, axis, 0))
        profile = np.log([np.median(line) if line.size else np.nan for line in lines])
        places = np.arange(len(profile)) % length
        pattern = np.array([profile[places == place].mean() for place in places])
        if np.ptp(pattern) > np.log(1.5) and np.var(profile - pattern) < np.var(profile) / 3:
            return True
    return False
