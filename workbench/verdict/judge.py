"""From graded elements to a verdict."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.backends.user.function import as_outputs
from workbench.diagnosis import readings
from workbench.diagnosis.diagnose import cautions, diagnose
from workbench.diagnosis.evidence import Evidence, scale_finding, wrong_gain
from workbench.errors import Unsupported, WorkbenchError
from workbench.files.text_dump import Printed, as_printed
from workbench.layers import custom
from workbench.numerics.arrays import Array
from workbench.numerics.formats import FLOAT16
from workbench.options import parse_options
from workbench.reports.report import Finding, Report
from workbench.testcases.case import Case, checked_case
from workbench.verdict.probing import Probed
from workbench.verdict.rules import rule_settings, shape_finding, under_rule
from workbench.verdict.trial import Trial

_TELLING_SHARE = 0.1  # of the output's energy must be in elements that could not be zero
_FEWEST_VALUES = 16
_NOISY_SHARE = 0.15  # a transform puts more of the elements than this over budget
_TOO_NOISY = (
    "the kernel's noise is as large as a whole term, so a dropped one could hide in it. Use a"
    " smaller Winograd tile, or wider intermediates."
)
_TOO_COARSE = "the values have so few digits that a fault could hide in what printing would lose."
_SUSPICIOUS = 0.01  # a relative error


def judge(
    case: Case,
    outputs: Any,
    *,
    rule: str | None = None,
    epsilon: float | None = None,
    **options: Any,
) -> Report:
    """The verdict on outputs (an array or a tuple) that were computed elsewhere."""
    actual = as_outputs(outputs, len(checked_case(case).output_shapes))
    printed = list(map(as_printed, actual))
    trial = Trial(case, parse_options(options), None, printed=printed)
    settings = rule_settings(rule, epsilon)
    try:
        report = verdict_on(trial, actual, settings)
    except Unsupported as reason:
        raise WorkbenchError(
            f"precision={trial.options.precision!r} cannot be judged: {reason}."
        ) from None
    if not settings and not report.failed and any(each and each.is_coarse for each in printed):
        findings = (*report.findings, Finding("inconclusive", _TOO_COARSE))
        report = replace(report, verdict="warn", findings=findings)
    notes = (*report.notes, *(() if settings else _origin(report, printed)))
    return replace(report, case=case, options=trial.options, settings=settings, notes=notes)


def _origin(report: Report, printed: Sequence[Printed | None]) -> Iterator[str]:
    """What the values themselves say of how they got here."""
    for tensors, text in zip(report.tensors, printed, strict=False):
        if text:
            yield (
                "The values have few digits, as if printed, and the allowance includes what that loses."
                ' Raw bytes, or "%.9g", lose nothing.'
            )
        elif report.failed and (format := readings.narrower_format(tensors.actual, tensors.dtype)):
            precision = "fp16s" if format == FLOAT16 else "bf16s"
            yield f'Every value fits {format.name}. If the device stores that, say precision="{precision}".'


def verdict_on(
    trial: Trial,
    outputs: tuple[Array, ...],
    settings: dict[str, Any],
    unwritten: tuple[Array, ...] = (),
    probed: Probed | None = None,
    memory: Sequence[Finding] = (),
) -> Report:
    """`memory` has the findings of the memory checks, each of which is a failure."""
    if finding := shape_finding(trial.case.output_shapes, [y.shape for y in outputs]):
        return Report(verdict="fail", findings=(finding, *memory))
    evidence = trial.evidence(outputs, probed.transform if probed else "any", unwritten)
    if probed is None and not trial.is_built_in and all(map(_is_quiet, evidence)):
        evidence = trial.evidence(outputs, "small", unwritten)
    tensors = tuple(each.tensors() for each in evidence)
    if "rule" in settings:
        pairs = [(each.expected, each.actual) for each in tensors]
        report = under_rule(
            pairs, settings["rule"], settings.get("epsilon"), trial.placement.precision
        )
        both = zip(tensors, report.tensors, strict=True)
        return replace(
            report, tensors=tuple(replace(a, budget=b.budget, limit=b.limit) for a, b in both)
        )
    with np.errstate(all="ignore"):
        verdict, summary, findings = _decided(evidence, probed, memory)
    return Report(
        verdict=verdict,
        summary=summary,
        findings=tuple(findings),
        tensors=tensors,
        input_rounding=trial.input_rounding(evidence),
        notes=(custom.NOTE,) if trial.case.reference else (),
    )


def _decided(
    evidence: list[Evidence], probed: Probed | None, memory: Sequence[Finding]
) -> tuple[str, str, list[Finding]]:
    def counted(each: Evidence, mask: Array, what: str) -> str:
        which = f" of output {each.output}" if len(evidence) > 1 else ""
        return (
            f"{mask.sum():,} of {mask.size:,} elements{which} are {what}. {each.worst_among(mask)}"
        )

    proven = [*memory, *(probed.findings if probed else ())]
    inexact = [each for each in evidence if each.over_budget.any()]
    pattern = probed.fullest if probed else None
    for each in inexact:
        if each.over_limit.any():
            return (
                "fail",
                counted(each, each.over_limit, "over their limit"),
                diagnose(each, pattern, proven),
            )
    if probed and probed.failed:
        mask = probed.failed.over_limit
        summary = f"On a probe, whose data cannot round, {counted(probed.failed, mask, 'over their limit')}"
        return "fail", summary, diagnose(None, pattern, proven)
    summary = (
        f"All {sum(each.expected.size for each in evidence):,} elements are within their budget."
    )
    if inexact:
        summary = counted(
            inexact[0], inexact[0].over_budget, "over their budget, but within their limit"
        )
        # However wide the limit, noise does not happen to equal the result of a known slip.
        proven += filter(
            None, (readings.bias(each, each.over_budget) for each in inexact if not probed)
        )
        proven += [scale_finding(gain) for each in inexact if (gain := _gain_error(each))]
    if proven:
        return "fail", summary, list({finding.kind: finding for finding in proven}.values())
    findings = [finding for each in evidence for finding in cautions(each)]
    if probed is None and (doubt := next(filter(None, map(_doubt, evidence)), None)):
        findings.append(Finding("inconclusive", doubt))
        findings.sort(key=lambda finding: finding.kind == "rounding")  # it is now the less likely
    elif probed and probed.is_noisy:
        findings.insert(0, Finding("inconclusive", _TOO_NOISY))
    elif (
        evidence[0].case.inputs
        and not any(map(np.any, (*evidence[0].case.inputs, *(e.expected for e in evidence))))
        and not probed
    ):
        findings.append(
            Finding("inconclusive", "inputs and outputs are all zero, which tests nothing.")
        )
    return "warn" if findings else "pass", summary, findings


def _gain_error(evidence: Evidence) -> float | None:
    """A small error of scale hides in a wide limit, but not from a fit over all the elements."""
    e = evidence.expectation
    # A float16 sum that stops growing is too small throughout, and is no fault of the kernel.
    if e.format is None or evidence.arithmetic.format == FLOAT16:
        return None
    usable = (
        np.isfinite(e.limit)
        & np.isfinite(e.value)
        & np.isfinite(evidence.error)
        & ~evidence.too_large
    )
    y = e.value[usable]
    # Elements that are alike round alike, and would look like a gain.
    if np.unique(y).size < _FEWEST_VALUES or y.std() < 0.3 * np.abs(y.mean()):
        return None
    bias = np.vdot(np.abs(y), e.budget[usable]) / np.vdot(y, y)
    return wrong_gain(y, evidence.actual[usable], evidence.arithmetic.staging or e.format, bias)


def _is_quiet(evidence: Evidence) -> bool:
    """A few elements are off and most are within budget, so the kernel has no lossy transform."""
    # In float16 arithmetic the budget is wide enough for most of a transform's noise.
    if evidence.arithmetic.format == FLOAT16 or not evidence.over_budget.any():
        return False
    # Equal values, as in a flat region, would count many times over.
    distinct = np.unique(evidence.expected, return_index=True)[1]
    return bool(
        distinct.size >= _FEWEST_VALUES
        and evidence.over_budget.take(distinct).mean() < _NOISY_SHARE
    )


def _doubt(evidence: Evidence) -> str | None:
    """Why being within the limit says little, when no probe ran."""
    e = evidence.expectation
    bounded = np.isfinite(e.limit + e.value) & ~evidence.too_large
    if not np.isfinite(e.limit).any():
        return "NaN, infinity or overflow leaves every element open, so the test could not have failed."
    size, limit = np.minimum(np.abs(e.value[bounded]), 1e100), e.limit[bounded]
    if np.sum(size[size > limit] ** 2) < _TELLING_SHARE * np.sum(size**2):
        return "the limit is so wide that an output of zeros would not fail, and no probe ran."
    if e.format and evidence.over_budget.any():
        error, budget, whole = map(
            np.linalg.norm, (evidence.error[bounded], e.budget[bounded], size)
        )
        if whole and np.inf > error > max(_SUSPICIOUS * whole, 2 * budget):
            return (
                f"the error is {error / whole:.1%} of the output, {error / budget:.0f} times the budget."
                " Only a very lossy algorithm excuses that, and no probe ran: suspect a fault."
            )
    return None
