"""The rule: which arithmetic, declared or weaker, explains what a kernel gave."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from workbench.numerics import calibration
from workbench.numerics.formats import ARITHMETIC_FORMATS, BFLOAT16, FLOAT16, FLOAT32
from workbench.numerics.precision import WINOGRAD, Precision
from workbench.options import Options
from workbench.programs.errors import Level, Model
from workbench.programs.mutants import suspects
from workbench.programs.primitives import Function, Opaque
from workbench.testcases.oracle import Oracle
from workbench.testcases.placement import place
from workbench.verdict import marks
from workbench.verdict.format_data import has_formats
from workbench.verdict.narrow_arithmetic import narrower_steps
from workbench.verdict.observation import Observation, rms

_OPERANDS = (
    ("operands of 11 bits, TF32 or float16", "tf32", None),
    ("operands truncated to TF32", "tf32", "truncate"),
    ("float16 operands", "float16", None),
    ("bfloat16 operands", "bfloat16", None),
    ("operands truncated to bfloat16", "bfloat16", "truncate"),
)


@dataclass(frozen=True)
class Arithmetic:
    """An explanation of an error. Any but the declared one has a name."""

    precision: Precision
    name: str = ""
    mark: Callable[[Observation], bool] = lambda seen: True
    emulated: Precision | None = None  # it makes this very error, and not only one as large

    def explains(self, seen: Observation) -> bool:
        """An excuse does not get the worst order of summation on top."""
        return seen.is_explained_by(self.precision, Level.UNSORTED if self.name else Level.WORST)


def weaker_than(declared: Precision, oracle: Oracle) -> Iterator[Arithmetic]:
    """Those that could change this program's result, each one step away."""
    program, model = oracle.program, Model(declared, Level.WORST)
    products = [node.op for node in program.sums if getattr(node.op, "has_factors", False)]

    def emulable(name: str, **changes: Any) -> Arithmetic:
        emulated = Precision(**changes)
        mark = partial(marks.resembles, emulated)
        return Arithmetic(replace(declared, **changes), name, mark, emulated)

    if model.staging == FLOAT16 and not model.may_spill:
        yield Arithmetic(replace(declared, intermediates="float16"), "a float16 intermediate")
    if declared.rounding != "truncate":
        yield emulable("a truncating store", rounding="truncate")
    functions = (node.op for node in program.live if isinstance(node.op, Function))
    inexact = [op.name for op in functions if op.fast is not None]
    inexact += [n.op.name or "a function" for n in program.live if isinstance(n.op, Opaque)]
    names = " or ".join(dict.fromkeys(inexact))
    if names and declared.functions != "fast":
        yield Arithmetic(replace(declared, functions="fast"), f"a fast approximation of {names}")
    for name, operands, rounding in _OPERANDS if products else ():
        format, held = ARITHMETIC_FORMATS[operands], model.intermediates
        loses = format.epsilon > held.epsilon or format.largest < held.largest / 2
        if operands != declared.operands and loses:
            yield emulable(name, operands=operands, rounding=rounding or declared.rounding)
    for name, changes, mark in narrower_steps(declared, program):
        yield Arithmetic(replace(declared, **changes), name, mark, Precision(**changes))
    for format in (
        each for each in (FLOAT16, BFLOAT16) if each.epsilon > model.accumulator.epsilon
    ):
        narrow, is_stored = replace(declared, accumulator=format.name), format == declared.format
        if program.sums:
            # bfloat16 is so noisy that it would excuse most things, unless the results are of it.
            is_rare = format == BFLOAT16 and not is_stored
            mark = (
                partial(marks.is_held_in, format)
                if is_rare
                else partial(marks.is_in_the_sums, narrow)
            )
            yield Arithmetic(narrow, f"a {format.name} accumulator", mark)
        elif narrow.arithmetic == FLOAT16:
            yield Arithmetic(narrow, "float16 arithmetic")
        for accumulator in (FLOAT32, format) if format.epsilon > declared.format.epsilon else ():
            stored = Precision(storage=format.name, accumulator=accumulator.name)
            if place(oracle.case, Options(precision=stored)).precision.storage == format.name:
                what = "operands and results" if accumulator == FLOAT32 else "throughout"
                stored = replace(stored, operands=format.name if products else None)
                yield Arithmetic(
                    stored, f"{format.name} {what}", partial(marks.is_stored_as, stored)
                )
    if any(op.dilations for op in products) and declared.algorithm in ("direct", *WINOGRAD):
        for tile in WINOGRAD[("direct", *WINOGRAD).index(declared.algorithm) :]:
            mark = partial(marks.has_tiles, int(tile[2]))
            yield Arithmetic(replace(declared, algorithm=tile), f"Winograd {tile}", mark)
        if model.intermediates == FLOAT32:  # it loses too little for its tiles to stand out
            yield Arithmetic(replace(declared, algorithm=WINOGRAD[-1]), "a Winograd transform")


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
    if not (all(map(weaker.explains, doubtful)) and weaker.mark(doubtful[0])):
        return False
    # A format's extreme codes are so regular that a misread one can look like rounding.
    is_range = weaker.precision.intermediates != declared.intermediates
    is_coded = has_formats(own.oracle.case) and own not in doubtful
    if is_coded and not is_range and _is_too_good(weaker, own):
        return False
    # A probe's terms are few and in range, so only a transform can lose much of them.
    is_transform = weaker.precision.algorithm != declared.algorithm
    if not is_transform and any(seen.is_probe and seen.is_gross for seen in doubtful):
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
    independent = min(seen.oracle.independent, np.unique(seen.actual).size)
    fitter, tried = seen.fitter(declared), list(suspects(seen.oracle.program))
    has_long_channels = independent >= calibration.MANY * sum(map(len, seen.outputs))
    return bool(
        fitter.alike(tried)
        or (has_long_channels and fitter.matches(fitter.by_channel()) is not None)
        or (independent >= calibration.FEWEST and fitter.best(tried))
    )
