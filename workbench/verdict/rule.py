"""The rule: which arithmetic, declared or weaker, explains what a kernel gave."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from workbench.numerics import calibration
from workbench.numerics.precision import Precision
from workbench.programs.errors import Level
from workbench.programs.mutants import suspects
from workbench.verdict import marks
from workbench.verdict.format_data import has_formats
from workbench.verdict.observation import Observation, rms
from workbench.verdict.weaker import Arithmetic, weaker_than


def is_declared(declared: Precision, seen: Observation) -> bool:
    """The declared arithmetic explains it, and it is not the very error of a weaker one."""
    if not seen.is_explained_by(declared):
        return False
    if seen.is_within(declared, Level.USUAL) or seen.oracle.independent < calibration.MANY:
        return True
    emulations = filter(None, (each.emulated for each in weaker_than(declared, seen.oracle)))
    return not any(marks.is_the_error_of(each, seen, calibration.MANY) for each in emulations)


def tightest(
    declared: Precision, own: Observation, doubtful: Sequence[Observation]
) -> Arithmetic | None:
    """The weaker arithmetic that explains all that the declared one does not, if there is one."""
    steps = list(weaker_than(declared, own.oracle))
    if all(seen.is_explained_by(declared) for seen in doubtful):
        steps = [each for each in steps if each.emulated]
    fast = [each for each in steps if each.precision == replace(declared, functions="fast")]
    pairs = [
        replace(a, precision=replace(a.precision, functions="fast"), name=f"{a.name} and {b.name}")
        for a in steps
        for b in fast
        if a is not b
    ]

    def looseness(each: Arithmetic) -> tuple[bool, bool, bool, float]:
        """One that is known by its very error comes first, and then one for which it is usual."""
        noise = doubtful[0].oracle.allowance(each.precision, Level.UNSORTED)
        is_usual = doubtful[0].is_within(each.precision, Level.USUAL)
        is_known = each.emulated and marks.is_the_error_of(each.emulated, doubtful[0])
        return (
            not is_known,
            not each.emulated,
            not (each.emulated or is_usual),
            rms(noise.deviation),
        )

    for candidates in (steps, pairs):
        if fitting := [each for each in candidates if _excuses(each, declared, own, doubtful)]:
            weaker = min(fitting, key=looseness)
            is_a_slip = any(_is_a_slip(declared, weaker, seen) for seen in doubtful)
            return None if is_a_slip else weaker
    return None


def _excuses(
    weaker: Arithmetic, declared: Precision, own: Observation, doubtful: Sequence[Observation]
) -> bool:
    # A probe's terms are few and in range, so only a transform can lose much of them.
    is_transform = weaker.precision.algorithm != declared.algorithm
    if not is_transform and any(seen.is_probe and seen.is_gross for seen in doubtful):
        return False
    if not (all(map(weaker.explains, doubtful)) and weaker.mark(doubtful[0])):
        return False
    # A format's extreme codes are so regular that a misread one can look like rounding.
    is_range = weaker.precision.intermediates != declared.intermediates
    is_coded = has_formats(own.oracle.case) and own not in doubtful
    if is_coded and not is_range and _is_too_good(weaker, own):
        return False
    is_gross = any(seen.is_gross_beyond(declared) for seen in doubtful if seen is not own)
    if not is_gross or weaker.emulated or is_range:
        return True
    # On added data it may run out of range. But then it must show on the case's own data too.
    return not _is_too_good(weaker, own)


def _is_too_good(weaker: Arithmetic, own: Observation) -> bool:
    """This arithmetic would have left a far larger error on the case's own data."""
    if weaker.emulated:
        return marks.is_too_good_for(weaker.emulated, own)
    usual = own.oracle.allowance(weaker.precision, Level.USUAL)
    known = usual.bound < np.inf
    return not rms(own.error[known]) > calibration.TOO_GOOD * rms(usual.deviation[known])


def _is_a_slip(declared: Precision, weaker: Arithmetic, seen: Observation) -> bool:
    """A mutant in the declared arithmetic gives this very error, which noise would not.

    What the weaker arithmetic must make, its very error or its overflows, is no sign of one.
    """
    if weaker.emulated:
        if marks.is_the_error_of(weaker.emulated, seen):
            return False
        seen = seen.apart_from(~np.isfinite(seen.oracle.emulated(weaker.emulated)))
    if seen.is_explained_by(declared):
        return False
    # Results that an overflow has wiped out fit any slip that makes them small.
    # But a format's tiny scale is tried for just that: a kernel that flushes it gives zeros.
    independent = seen.oracle.independent
    if not has_formats(seen.oracle.case):
        independent = min(independent, np.unique(seen.actual).size)
    fitter, tried = seen.fitter(declared), list(suspects(seen.oracle.program))
    has_long_channels = independent >= calibration.MANY * sum(map(len, seen.outputs))
    return bool(
        fitter.alike(tried)
        or (has_long_channels and fitter.matches(fitter.by_channel()) is not None)
        or (independent >= calibration.FEWEST and fitter.best(tried))
    )
