"""The words for an error that rounding explains, but that the user should know of."""

from collections.abc import Iterator

import numpy as np

from workbench.numerics.formats import ACCUMULATORS
from workbench.numerics.precision import Precision
from workbench.programs.errors import Level, Model
from workbench.programs.graph import is_sum
from workbench.reports.report import Finding
from workbench.testcases.literals import literal
from workbench.verdict.observation import Observation, admits
from workbench.verdict.weaker import Arithmetic

DO_NOT_FIT = "element(s) do not fit their format"


def do_not_fit(count: int, largest: float) -> Finding:
    advice = "Use a wider one, or scale the data."
    return Finding("overflow", f"{count:,} {DO_NOT_FIT}, whose largest is {largest:.5g}. {advice}")


def percent(share: float) -> str:
    return f"{100 * share:.2g}%" if share < 1 else "100% or more"


def named(weaker: Arithmetic, seen: Observation, declare: Precision) -> Finding:
    """`declare` is what the user would say."""
    size = f"the error is {percent(seen.relative_error)} of the output"
    say = f"If that is meant, say precision={literal(declare.spelled)}."
    if cause := _overflow(weaker.precision, seen, must_show=True) or _stall(weaker.precision, seen):
        return Finding("overflow", f"{weaker.name} explains it: {cause} {say}")
    return Finding("rounding", f"{size}, which is explained by {weaker.name}. {say}")


def cautions(precision: Precision, seen: Observation, is_declared: bool) -> Iterator[Finding]:
    """On the case's own data. Any of them makes the verdict `warn`."""
    oracle, error = seen.oracle, np.abs(seen.error)
    size, limit = np.abs(oracle.expected), oracle.allowance(precision).bound
    too_large = (size > oracle.largest) & ((size < np.inf) | (seen.actual != oracle.expected))
    if too_large.any():
        yield do_not_fit(int(too_large.sum()), oracle.largest)
    if not is_declared or (seen.is_within(precision, Level.USUAL) and np.isfinite(limit).all()):
        return
    differs = np.isinf(limit) & (error > seen.budget(precision))
    has_special = not all(np.isfinite(x).all() for x in oracle.case.feeds.values())
    undefined = differs & (has_special | np.isnan(oracle.expected))
    if undefined.any():
        yield Finding(
            "inconclusive",
            f"{undefined.sum():,} element(s) differ where NaN or infinity leaves the result open.",
        )
    rest = seen.apart_from(undefined)
    is_usual = rest.is_within(precision, Level.USUAL) and not (differs & ~undefined).any()
    if is_usual or not rest.is_gross:
        return
    if cause := _overflow(precision, rest, must_show=True) or _stall(precision, rest):
        yield Finding("overflow", f"{cause} Accumulate in float32, or scale the data.")
    else:
        size_text = f"the error is {percent(rest.relative_error)} of the output"
        yield Finding(
            "rounding", f"{size_text}, which is explained by {_unusual(precision, rest)}."
        )


def _unusual(precision: Precision, seen: Observation) -> str:
    """What the limit counts and the budget does not."""
    model, oracle = Model(precision, Level.WORST), seen.oracle
    lost = np.abs(seen.error) > oracle.allowance(precision, Level.USUAL).bound
    smallest = max(model.intermediates.smallest_normal, model.arithmetic.smallest_normal)
    if lost.any() and (np.abs(seen.error[lost]) <= 2 * smallest).all():
        return "subnormals that are flushed to zero"
    if oracle.program.sums and not seen.is_within(precision, Level.EXACT_SUMS):
        return f"a {precision.accumulator} sum whose terms are sorted, alike, or stored in parts"
    return f"{(model.staging or model.arithmetic).name} intermediates, where values cancel or meet a step"


def _overflow(precision: Precision, seen: Observation, must_show: bool = False) -> str:
    """The first value that does not fit. With `must_show`, nothing unless some result was lost to it."""
    oracle, model = seen.oracle, Model(precision, Level.WORST)
    formats = (model.arithmetic, model.accumulator, model.intermediates, model.operands)
    format = min(filter(None, formats), key=lambda each: each.largest)
    for node in oracle.program.live:
        values = oracle.values[node]
        peak = np.abs(values[np.isfinite(values)]).max(initial=0)
        if (peak > format.largest and node.size > 1) or (peak > format.largest and is_sum(node)):
            where = node.where if node.operands else "an input"
            return f"{where} reaches {peak:.3g}, and {format.name} ends at {format.largest:.5g}."
    if must_show and np.isfinite(seen.error).all() and not np.isinf(seen.actual).any():
        return ""
    return f"a partial sum or a transformed value passes {format.largest:.5g}, where {format.name} ends."


def _stall(precision: Precision, seen: Observation) -> str:
    wrong = seen.wrong(precision, Level.USUAL)
    with np.errstate(all="ignore"):
        shares = seen.actual[wrong] / seen.oracle.expected[wrong]
    if ACCUMULATORS[precision.accumulator].bits > 16 or not wrong.any():
        return ""
    if np.median(shares) > 0.97 or np.mean((shares < 1) & (shares > 0)) < 0.95:
        return ""
    return (
        f"results are {np.median(shares):.2g} of their value: a {precision.accumulator} sum stops"
        " growing once its terms are under half an ulp."
    )


def blindness(precision: Precision, seen: Observation) -> Finding | None:
    """If an output of zeros would pass too, the check proves nothing."""
    oracle = seen.oracle
    allowance = oracle.allowance(precision)
    if not admits(oracle, allowance, oracle.error(np.zeros(oracle.expected.shape))):
        return None
    if not np.isfinite(allowance.bound).any():
        why = "NaN, infinity or overflow leaves every element open"
    elif not oracle.expected.any():
        why = "the right answer is all zeros"
    else:
        why = "rounding may cost as much as the whole output"
    return Finding("inconclusive", f"{why}, so a kernel that gave zeros would pass too.")
