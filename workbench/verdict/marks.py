"""The mark that a weaker arithmetic leaves on an error. Without it, it excuses nothing.

None of them depends on the error's size, so more damage never finds a new excuse.
"""

import numpy as np

from workbench.numerics import calibration
from workbench.numerics.arrays import Array, error_of
from workbench.numerics.formats import BFLOAT16, FLOAT32, Format
from workbench.numerics.precision import Precision
from workbench.programs.errors import Level
from workbench.programs.graph import is_sum
from workbench.testcases.oracle import Oracle
from workbench.verdict.format_data import has_formats
from workbench.verdict.observation import Observation, admits, rms

_LAST_BITS = 0xF  # of the 13 that a float16 leaves empty in a float32


def errors_beside(emulated: Precision, seen: Observation) -> tuple[Array, Array]:
    """The kernel's error, and the one that this arithmetic really makes.

    Both are taken from the correctly rounded answer, since every kernel has that rounding in common.
    """
    oracle = seen.oracle
    rounded, size = oracle.emulated(Precision()), np.abs(oracle.expected)
    ours, theirs = seen.actual - rounded, oracle.emulated(emulated) - rounded
    known = np.isfinite(ours + theirs + oracle.allowance(oracle.placement.precision).bound)
    scale = np.maximum(size[known], rms(size[known]))  # lest a few large elements decide it
    return ours[known] / scale, theirs[known] / scale


def resembles(emulated: Precision, seen: Observation) -> bool:
    """Much of each error lies along the other; or it overflows, and nothing is left to compare."""
    ours, theirs = errors_beside(emulated, seen)
    larger = max(np.sqrt((ours @ ours) * (theirs @ theirs)), theirs @ theirs)
    return bool(
        ours @ theirs > calibration.RESEMBLANCE * larger or not np.isfinite(seen.actual).all()
    )


def is_the_error_of(emulated: Precision, seen: Observation, fewest: float = 1) -> bool:
    ours, theirs = errors_beside(emulated, seen)
    is_alike = rms(ours - theirs) < calibration.LIKENESS * rms(ours)
    return bool(is_alike and np.count_nonzero(theirs) >= fewest)


def is_too_good_for(emulated: Precision, seen: Observation) -> bool:
    ours, theirs = errors_beside(emulated, seen)
    return rms(ours) < calibration.TOO_GOOD * rms(theirs)


def is_held_in(format: Format, seen: Observation) -> bool:
    """Every result is a value of this format, and of no coarser one. The right ones are not."""

    def misfits(format: Format, values: Array) -> int:
        return int(np.count_nonzero(error_of(values, format.round(values))))

    is_coarser = format != BFLOAT16 and not misfits(BFLOAT16, seen.actual)
    fewest = min(calibration.FEWEST, seen.oracle.independent)
    is_telling = (
        min(misfits(format, seen.oracle.expected), len({*seen.actual[:4096]} - {0})) >= fewest
    )
    return is_telling and not is_coarser and not misfits(format, seen.actual)


def is_stored_as(stored: Precision, seen: Observation) -> bool:
    """A narrow accumulator gives such results too, but noisier ones that owe nothing to the operands."""
    is_quiet = not stored.operands or seen.is_within(stored, Level.USUAL)
    is_likely = is_quiet or resembles(Precision(operands=stored.operands), seen)
    return is_likely and is_held_in(stored.format, seen)


def is_in_the_sums(precision: Precision, seen: Observation) -> bool:
    """A sum that a row shares, as in a softmax or a norm, can only move the whole row together.

    One that is itself the output keeps its short significand, even if a few parts are added in float32.
    """
    if _shows_its_sum(seen.oracle):
        is_short = seen.actual.astype(np.float32).view(np.uint32) & _LAST_BITS == 0
        # One wrong result may end in zeros by chance, so the next worst must too.
        worst = np.argsort(np.abs(seen.error))[-2 * int(calibration.FEWEST) :]
        wrong = seen.wrong(seen.oracle.placement.precision)
        return bool(is_short[wrong].mean() > 0.5 and is_short[worst].mean() > 0.5)
    fitted, oracle = seen.fitter(precision).by_row(), seen.oracle
    allowance = oracle.allowance(precision, Level.EXACT_SUMS)
    return fitted is None or admits(oracle, allowance, (seen.actual - fitted) / 2)


def _shows_its_sum(oracle: Oracle) -> bool:
    """Nothing is done to it afterwards, as a bias or a block's scale would be."""
    node, *others = oracle.program.outputs
    while node.only_moves:
        node = node.operands[0]
    is_bare = not others and is_sum(node) and len(node.operands) < 3
    return is_bare and oracle.formats[0] == FLOAT32 and not has_formats(oracle.case)


def has_tiles(length: int, seen: Observation) -> bool:
    """A large Winograd tile is several times noisier at some of its positions than at others."""
    error = np.abs(seen.oracle.split(seen.error)[0])
    if length < 4 or not np.isfinite(error).all():
        return True
    error = np.where(seen.outputs[0] == 0, np.nan, error)  # an activation hides it there
    for axis in (axis for axis in range(1, error.ndim) if error.shape[axis] > length + 1):
        lines = (line[~np.isnan(line)] for line in np.moveaxis(error, axis, 0))
        profile = np.log([line.mean() if line.size else np.nan for line in lines])
        places = np.arange(len(profile)) % length
        pattern = np.array([profile[places == place].mean() for place in places])
        if np.ptp(pattern) > np.log(1.5) and np.var(profile - pattern) < np.var(profile) / 3:
            return True
    return False
