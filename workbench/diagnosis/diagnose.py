"""Name the pattern. A wrong cause is worse than none, so only the likeliest signature is given."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain

import numpy as np

from workbench.diagnosis import position, readings, values
from workbench.diagnosis.decoding import misread_format
from workbench.diagnosis.evidence import Evidence
from workbench.diagnosis.terms import WrongTerm
from workbench.numerics import calibration
from workbench.numerics.arrays import Array
from workbench.programs.index_slips import other_strides
from workbench.programs.mutant import Mutant
from workbench.programs.mutants import mutants, suspects
from workbench.reports.report import Finding

Signature = Callable[[Evidence, Array], Finding | None]
# What a probe shows, if one fails: the pattern, and the term if it is a single one.
Probing = Callable[[], tuple[Evidence | None, WrongTerm | None]]

_CLEARLY = 4  # budgets: once an output has failed, such an error is part of the pattern
_LARGEST = 1 << 20  # elements; each suspect costs a run of the reference


def diagnose(
    main: Evidence,
    memory: Sequence[Finding],
    probing: Probing,
    weaker: Finding | None,
    is_probe: bool,
) -> list[Finding]:
    """The findings on a failure. `weaker` names an arithmetic that would make so large an error."""
    bad = _masks(main)[0]
    clues = [(main, mask) for mask in _masks(main)]

    def first(*signatures: Signature) -> Finding | None:
        found = (signature(*clue) for signature in signatures for clue in clues)
        return next(filter(None, found), None)

    with np.errstate(all="ignore"):
        # Most of a probe's data is one value, so it fits any way to misread it.
        misplaced = None if is_probe else readings.layout(main, bad)
        if misread := misplaced or misread_format(main.fitter):
            return [misread, *memory]
        unwritten = values.unwritten(main, bad)
        if memory:
            return [*memory, *filter(None, [unwritten if main.unwritten is not None else None])]
        is_identity = unwritten and np.array_equal(main.actual, main.case.inputs[0])
        if main.unwritten is None and not (is_identity or is_probe) and (slip := _slip(main)):
            is_chancy = bad.size < calibration.FEWEST  # so few numbers fit some slip or other
            term = probing()[1] if is_chancy else None
            return [term.finding if term else slip]
        if unwritten and (main.unwritten is not None or not (knee := values.formula(main, bad))):
            where = first(position.lane, position.tail)
            leads = where and (where.kind == "lane" or position.is_remainder(bad, main.layout.pack))
            return list(filter(None, [where, unwritten] if leads else [unwritten, where]))
        if unwritten:
            return [unwritten] if is_identity or knee is None else [knee]
        probe, term = probing()
        # A probe leaves some outputs at zero, so its pattern counts only if it covers the run's.
        if probe and probe is not main and probe.output == main.output:
            clues += [(probe, mask) for mask in _masks(probe) if mask[bad].mean() >= 0.5]
        likeliest = (
            first(position.border)
            or (term.finding if term and term.has_a_fate else None)
            or (_slip(main, is_probe) if is_probe else None)
            or _rough_slip(main)
            # Rows that share a wrong sum are off by chance amounts, and so form chance patterns.
            or (None if weaker or bad.mean() <= 0.5 else _in_a_shared_sum(main))
            or first(position.broadcast, _lane_or_tail, values.scale)
            or values.whole_steps(main, bad)
            or _if_everywhere(weaker, main)
            or _in_a_shared_sum(main)
            or values.formula(main, bad)
            or first(position.body, values.zeros)
            or readings.permutation(main, bad)
            or (term.finding if term else None)
        )
        detail = _DETAILS.get(likeliest.kind) if likeliest else None
        also = detail(main, bad) if detail else None
    return list(filter(None, [likeliest or _mismatch(main, bad), also]))


def by_position(whole: Evidence, slips: Sequence[Finding]) -> list[Finding]:
    """For a case that is too large to fit mutants to. `slips` were found in a part of it."""
    bad = whole.wrong
    signatures = (position.border, position.broadcast, _lane_or_tail)
    where = next(filter(None, (signature(whole, bad) for signature in signatures)), None)
    if unwritten := values.unwritten(whole, bad) or values.zeros(whole, bad):
        return list(filter(None, [where, unwritten]))
    return [*filter(None, [where]), *slips] or [_mismatch(whole, bad)]


def _mismatch(evidence: Evidence, bad: Array) -> Finding:
    count = f"{bad.sum():,} of {bad.size:,} elements are wrong, in no known pattern."
    where = position.extent(evidence, bad)
    return Finding("mismatch", f"{count}{where} {evidence.worst_among(bad)}")


def _slip(evidence: Evidence, is_probe: bool = False) -> Finding | None:
    program = evidence.fitter.oracle.program
    is_large = max(node.size for node in program.live) > _LARGEST
    tried: Iterable[Mutant] = mutants(program) if is_large else suspects(program)
    if evidence.case.record.is_users and not is_large:  # a layer's kernel has no strides to choose
        tried = chain(tried, other_strides(program))
    # Most of a probe's terms are absent, so it would fit the loss of those too.
    fit = evidence.fitter.best(
        each for each in tried if each.kind and not (is_probe and each.drops)
    )
    return fit.finding if fit else None


def _rough_slip(evidence: Evidence) -> Finding | None:
    fit = evidence.fitter.alike(
        each for each in mutants(evidence.fitter.oracle.program) if each.kind
    )
    return fit.finding if fit else None


def _if_everywhere(weaker: Finding | None, evidence: Evidence) -> Finding | None:
    """An arithmetic is noisy in every channel, though it overflows only where values are large."""
    beyond = (evidence.error > evidence.budget / 2).reshape(len(evidence.error), -1)
    return weaker if weaker and (weaker.kind == "overflow" or beyond.any(1).mean() > 0.5) else None


def _in_a_shared_sum(evidence: Evidence) -> Finding | None:
    fitter, sums = evidence.fitter, evidence.fitter.oracle.program.sums
    fitted = fitter.by_row()
    if fitted is None or fitter.bad.size < 8 * sums[0].size or fitter.matches(fitted) is None:
        return None
    where = " or ".join(node.where for node in reversed(sums))
    advice = "Check which terms it takes, and what is done with it afterwards."
    return Finding(
        "scale", f"each row is off as a whole, as if the sum at {where} were wrong. {advice}"
    )


def _slip_there(evidence: Evidence, bad: Array) -> Finding | None:
    """What is wrong within a pattern of positions."""
    fitter = evidence.fitter
    for mutant in mutants(fitter.oracle.program) if fitter.bad.sum() > 3 else ():
        if mutant.kind and fitter.matches(fitter.oracle.mutated(mutant), fitter.bad) is not None:
            return Finding(mutant.kind, f"in those elements {mutant.slip}.")
    return None


# What may be added to a finding of each kind.
_DETAILS: dict[str, Signature] = {
    "formula": position.body,
    **dict.fromkeys(("lane", "tail", "border"), _slip_there),
}


def _lane_or_tail(evidence: Evidence, bad: Array) -> Finding | None:
    """In a tensor of one block, the last lane is a suffix too; in a partial block, the reverse."""
    layout = evidence.layout
    is_partial = layout.channels % layout.pack != 0
    order = (position.tail, position.lane) if is_partial else (position.lane, position.tail)
    return order[0](evidence, bad) or order[1](evidence, bad)


def _masks(e: Evidence) -> list[Array]:
    """The clearly wrong elements; and, in case the kernel is noisy too, only those over their limit."""
    clear = e.wrong | ((e.error > _CLEARLY * e.budget) & np.isfinite(e.limit))
    if e.format is not None:
        clear &= e.wrong | (np.abs(e.expected) > e.format.smallest_normal)
    noise = e.error[clear & ~e.wrong]
    stands_out = noise.size and np.median(e.error[e.wrong]) > 20 * np.median(noise)
    return [clear, e.wrong] if stands_out else [clear]
