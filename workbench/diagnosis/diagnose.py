"""Name the pattern. A wrong cause is worse than none, so only the likeliest signature is given."""

from collections.abc import Callable, Sequence

import numpy as np

from workbench.diagnosis import position, readings, values
from workbench.diagnosis.evidence import Evidence
from workbench.numerics.arrays import Array
from workbench.numerics.formats import FLOAT16
from workbench.reports.report import Finding

Signature = Callable[[Evidence, Array], Finding | None]

_CLEARLY = 4  # budgets: once an output has failed, such an error is part of the pattern
_GROSS = 2.0**-6  # a relative error
_FROM_PROBES = ("term", "scale", "formula")
# What may be added to a finding of each kind.
_DETAILS: dict[str, Signature] = {
    "formula": position.body,
    **dict.fromkeys(("lane", "tail", "border"), readings.bias_there),
}


def diagnose(
    run: Evidence | None, probe: Evidence | None, proven: Sequence[Finding]
) -> list[Finding]:
    """The findings on a failure. `run` and `probe` are None unless they failed."""
    memory = [finding for finding in proven if finding.kind not in _FROM_PROBES]
    probed = {finding.kind: finding for finding in proven if finding.kind in _FROM_PROBES}
    evidence = [each for each in (run, probe) if each is not None]
    clues = [(each, bad) for each in evidence for bad in _masks(each)]
    main, bad = clues[0]
    # A probe leaves some outputs at zero, so its pattern counts only if it covers the run's.
    clues = [clue for clue in clues if clue[0] is main or clue[1][bad].mean() >= 0.5]

    def first(*signatures: Signature) -> Finding | None:
        found = (signature(*clue) for signature in signatures for clue in clues)
        return next(filter(None, found), None)

    def on_run(signature: Signature) -> Signature:
        """For those that a probe's data would mislead, or that cost runs of the reference."""
        return lambda each, bad: signature(each, bad) if bad is clues[0][1] else None

    with np.errstate(all="ignore"):
        if misread := first(on_run(readings.layout)):
            return [misread, *memory]
        unwritten = values.unwritten(main, bad)
        if memory:
            return [*memory, *filter(None, [unwritten if main.unwritten is not None else None])]
        if unwritten and (main.unwritten is not None or not (knee := values.formula(main, bad))):
            where = first(position.lane, position.tail)
            leads = where and (where.kind == "lane" or position.is_remainder(bad, main.layout.pack))
            return list(filter(None, [where, unwritten] if leads else [unwritten, where]))
        if unwritten:
            is_identity = np.array_equal(main.actual, main.case.inputs[0])
            return [unwritten] if is_identity or knee is None else [knee]
        likeliest = (
            first(on_run(readings.bias), position.border)
            or probed.get("term")
            or first(position.broadcast, _lane_or_tail, values.scale)
            or probed.get("scale")
            or probed.get("formula")
            or first(*map(on_run, (readings.scale_before_bias, *_in_values(run, probe))))
            or first(
                position.body, values.zeros, on_run(readings.permutation), values.slightly_scaled
            )
        )
        detail = _DETAILS.get(likeliest.kind) if likeliest else None
        also = detail(main, bad) if detail else None
    count = f"{bad.sum():,} of {bad.size:,} elements are wrong, in no known pattern."
    mismatch = Finding("mismatch", f"{count}{position.extent(bad)} {main.worst_among(bad)}")
    return list(filter(None, [likeliest or mismatch, also]))


def cautions(evidence: Evidence) -> list[Finding]:
    """The findings on an output that is within its limit. Any of them makes the verdict `warn`."""
    e, actual, rest = evidence.expectation, evidence.actual, evidence.over_budget
    findings: list[Finding] = []

    def account(mask: Array, kind: str, what: str) -> None:
        nonlocal rest
        if mask.any():
            findings.append(Finding(kind, f"{mask.sum():,} element(s) {what}"))
            rest = rest & ~mask

    if e.format is not None:
        name, largest = e.format.name, e.format.largest
        account(
            evidence.too_large,
            "overflow",
            f"do not fit in {name}, whose largest is {largest:.5g}. Use a wider format, or scale the data.",
        )
        if not e.limit.all():
            flipped = (e.limit == 0) & (e.value == 0) & (np.signbit(e.value) != np.signbit(actual))
            account(flipped, "rounding", "are zero with the other sign.")
    if not rest.any():
        return findings
    arrays = (*evidence.case.inputs, *evidence.case.weights.values())
    is_undefined = (
        np.isinf(e.limit)
        if not all(np.isfinite(x).all() for x in arrays)
        else ~np.isfinite(e.value)
    )
    account(rest & is_undefined, "mismatch", "differ where NaN or infinity leaves the result open.")
    with np.errstate(all="ignore"):
        if e.format is not None:
            narrowest = min(evidence.arithmetic.format, e.format, key=lambda f: f.largest)
            account(
                rest
                & (
                    ~np.isfinite(actual)
                    | (np.isinf(e.limit) & (evidence.error > np.abs(e.value) / 2))
                ),
                "overflow",
                f"overflow on the way to their result, in {narrowest.name}."
                " Accumulate in float32, or scale the data.",
            )
            is_tiny = (np.abs(e.value) <= e.format.smallest_normal) & (actual == 0)
            account(rest & is_tiny, "rounding", "are subnormal, and were flushed to zero.")
        if rest.any():
            findings.append(_inexact(evidence, rest))
    return findings


def _inexact(evidence: Evidence, bad: Array) -> Finding:
    shares = evidence.actual[bad] / evidence.expected[bad]
    if (
        evidence.arithmetic.format == FLOAT16
        and np.median(shares) < 0.97
        and (shares < 1).mean() > 0.95
    ):
        return readings.stagnation(evidence, bad, "float16")
    return (
        values.rounding(evidence, bad)
        or (
            evidence.input is not None
            and not evidence.case.reference
            and values.formula(evidence, bad)
        )
        or Finding(
            "rounding",
            "the error is more than rounding usually costs, but a correct kernel can make it: with a"
            " Winograd transform, a cheap function, an intermediate store, or many like terms.",
        )
    )


def _in_values(run: Evidence | None, probe: Evidence | None) -> Sequence[Signature]:
    """A probe's values are too few to show a formula, and no format loses much on them."""
    if probe and np.median((probe.error / np.abs(probe.expected))[probe.over_limit]) > _GROSS:
        return (values.formula,) if run else ()
    return (
        values.rounding,
        readings.narrow_storage,
        _formula_or_narrow if run else readings.narrow_arithmetic,
    )


def _formula_or_narrow(evidence: Evidence, bad: Array) -> Finding | None:
    """Overflow follows the values too, and is the more exact cause. Noise is the less exact one."""
    narrow = readings.narrow_arithmetic(evidence, bad)
    return (
        narrow if narrow and narrow.kind == "overflow" else values.formula(evidence, bad) or narrow
    )


def _lane_or_tail(evidence: Evidence, bad: Array) -> Finding | None:
    """In a tensor of one block, the last lane is a suffix too; in a partial block, the reverse."""
    layout = evidence.layout
    is_partial = layout.channels % layout.pack != 0
    order = (position.tail, position.lane) if is_partial else (position.lane, position.tail)
    return order[0](evidence, bad) or order[1](evidence, bad)


def _masks(evidence: Evidence) -> list[Array]:
    """The clearly wrong elements; and, in case the kernel is noisy too, only those over their limit."""
    e = evidence.expectation
    clear = evidence.over_limit | (
        (evidence.error > _CLEARLY * e.budget) & np.isfinite(e.limit) & ~evidence.too_large
    )
    if e.format is not None:
        clear &= evidence.over_limit | (np.abs(e.value) > e.format.smallest_normal)
    noise = evidence.error[clear & ~evidence.over_limit]
    stands_out = (
        noise.size
        and evidence.over_limit.any()
        and np.median(evidence.error[evidence.over_limit]) > 20 * np.median(noise)
    )
    return [mask for mask in (clear, evidence.over_limit & bool(stands_out)) if mask.any()]
