"""Run a layer's probes. They find a dropped term at a precision where no tolerance can.

On probe data a direct sum is exact, so all the terms are tried at once. If the result is not exact,
the terms are halved, following the larger error. A transform's noise shrinks on the way, while a
fault stays a whole unit and ends up over the ordinary limit, with its term named.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from workbench.backends.base import Result
from workbench.diagnosis.evidence import Evidence, scale_finding, wrong_gain
from workbench.layers.probes import Contest, Probe
from workbench.numerics.arrays import Array
from workbench.numerics.formats import FORMATS
from workbench.reports.overview import error_of
from workbench.reports.report import Finding
from workbench.tensors.buffer import PLAIN_FILL, Fill
from workbench.testcases.case import Case
from workbench.testcases.evaluate import values
from workbench.verdict.contests import first_lost
from workbench.verdict.rules import shape_finding
from workbench.verdict.trial import Transform, Trial

_FEWEST_OUTPUTS = 16  # a smaller layer is probed several times, lest two wrong terms cancel
_NOISE = 2.0**-12  # of a typical output: more than float32 arithmetic loses, far less than a unit
_MOSTLY = 0.6
_TAIL_SHARE, _TAIL_REACH = 0.05, 4  # of the outputs, and in limits: more than this is never noise
_SCALES = tuple(n / 16 for n in (11, 13, 9, 15, 19, 21, 23, 25))  # every format holds them


@dataclass(frozen=True)
class Probed:
    transform: Transform  # what the kernel's exactness says of its algorithm
    failed: Evidence | None = None  # the fullest probe that was over its limit
    fullest: Evidence | None = None  # the same, or a fuller one that shows the pattern
    findings: tuple[Finding, ...] = ()
    is_clean: bool = False  # every probe was exact, and harmed no memory
    is_noisy: bool = False  # noise went over the limit, and may have led the search off a fault


@dataclass(frozen=True)
class _Outcome:
    terms: range
    variant: tuple[int, int]  # the seed and the sign
    case: Case
    expected: Array
    actual: Array
    slack: Array  # the error that an exact sum would leave

    @cached_property
    def excess(self) -> Array:
        return error_of(self.expected, self.actual) - self.slack

    @cached_property
    def worst(self) -> float:
        return float(self.excess.max())

    @property
    def energy(self) -> float:
        return float(np.square(np.maximum(self.excess, 0)).sum())


class _WrongShape(Exception):
    pass


def run_probes(trial: Trial, fill: Fill = PLAIN_FILL) -> Probed | None:
    probe = trial.cached("probe", lambda: trial.case.record.probe(trial.case))
    if (
        probe is None
        or trial.case.reference is not None
        or trial.placement.outputs[0].dtype not in FORMATS
    ):
        return None
    try:
        with np.errstate(all="ignore"):
            if isinstance(probe, Probe):
                prober = _Prober(trial, probe, fill)
                probed = prober.run()
                return probed if probed.failed or probed.findings else prober.with_extras(probed)
            return _contested(trial, probe, fill)
    except _WrongShape as error:
        return Probed("any", findings=error.args)


def _contested(trial: Trial, contest: Contest, fill: Fill) -> Probed:
    def graded(case: Case) -> Evidence:
        return trial.evidence((_shaped(case, trial.run(case, fill)),), "small", case=case)[0]

    failed, finding = first_lost(contest, graded) or (None, None)
    return Probed("small", failed, failed, (finding,) if finding else ())


def _shaped(case: Case, result: Result) -> Array:
    if finding := shape_finding(case.output_shapes, [y.shape for y in result.outputs]):
        raise _WrongShape(finding)
    return result.outputs[0]


class _Prober:
    def __init__(self, trial: Trial, probe: Probe, fill: Fill) -> None:
        self.trial, self.probe, self.fill, self.has_harmed = trial, probe, fill, False
        self.format, self.is_noisy = FORMATS[trial.placement.outputs[0].dtype], False

    def run(self) -> Probed:
        probe, outputs = self.probe, int(np.prod(self.trial.case.output_shapes[0]))
        outcomes = [
            self.attempt(range(first, min(first + probe.width, probe.terms)), (seed, sign))
            for first in range(0, probe.terms, probe.width)
            for seed in range(-(-_FEWEST_OUTPUTS // outputs))
            for sign in probe.signs
        ]
        fullest = max(outcomes, key=lambda outcome: outcome.worst)
        if fullest.worst <= 0:
            return Probed("small", is_clean=not self.has_harmed)
        expected, actual, excess = (
            np.concatenate([getattr(outcome, name) for outcome in outcomes], axis=None)
            for name in ("expected", "actual", "excess")
        )
        telling = excess[expected != 0] <= 0
        transform: Transform = "small" if telling.sum() >= _MOSTLY * telling.size else "any"
        outcome, failed = self.narrowed(fullest, transform, lambda o: o.worst)
        if failed is None and transform == "any":
            # A transform's worst noise can exceed a unit, but its mean square stays far below.
            outcome, failed = self.narrowed(fullest, transform, lambda o: o.energy)
        findings = []
        if gain := wrong_gain(expected, actual, self.format):
            findings.append(scale_finding(gain))
        if failed is None:
            return Probed(transform, findings=tuple(findings), is_noisy=self.is_noisy)
        if len(outcome.terms) == 1 and (term := self.named(outcome, fullest)):
            findings.append(term)
        pattern = self.sharpened(fullest)
        return Probed(
            transform, failed, pattern if pattern.over_limit.any() else failed, tuple(findings)
        )

    def with_extras(self, probed: Probed) -> Probed:
        for case in self.probe.extras:
            (evidence,) = self.trial.evidence((self.output(case),), probed.transform, case=case)
            if evidence.over_limit.any():
                return Probed(probed.transform, evidence, evidence)
        return replace(probed, is_clean=probed.is_clean and not self.has_harmed)

    def narrowed(
        self, outcome: _Outcome, transform: Transform, measure: Callable[[_Outcome], float]
    ) -> tuple[_Outcome, Evidence | None]:
        """Where halving by `measure` ends, and the first probe on the way that was over its limit."""
        failed = None
        while outcome.worst > 0:
            if failed is None:
                evidence = self.evidence(outcome, transform)
                failed = evidence if self.is_fault(evidence) else None
            if len(outcome.terms) == 1:
                break
            middle = len(outcome.terms) // 2
            halves = (outcome.terms[:middle], outcome.terms[middle:])
            outcome = max((self.attempt(half, outcome.variant) for half in halves), key=measure)
        return outcome, failed

    def is_fault(self, evidence: Evidence) -> bool:
        """A transform's noise has a long tail. Unlike a fault, it falls elsewhere when the data is scaled."""
        wrong, scaled = evidence.over_limit, self.probe.scaled
        may_be_noise = (
            scaled is not None
            and evidence.arithmetic.transform == "any"
            and wrong.mean() < _TAIL_SHARE
            and (evidence.error[wrong] < _TAIL_REACH * evidence.expectation.limit[wrong]).all()
        )
        if scaled is None or not may_be_noise:
            return bool(wrong.any())
        self.is_noisy |= bool(wrong.any())
        is_high = evidence.actual > evidence.expected
        for factor in _SCALES:
            if not wrong.any():
                break
            case = scaled(evidence.case, factor)
            again = self.trial.evidence((self.output(case),), "any", case=case)[0]
            # Half the limit, so that a fault which noise helped over it still counts.
            is_far = again.error > again.expectation.limit / 2
            wrong = wrong & is_far & ((again.actual > again.expected) == is_high)
        return bool(wrong.any())

    def output(self, case: Case) -> Array:
        result = self.trial.run(case, self.fill)
        self.has_harmed |= bool(result.damage) or result.dirty_lanes
        return _shaped(case, result)

    def attempt(self, terms: range, variant: tuple[int, int]) -> _Outcome:
        def make() -> tuple[Case, Array, float]:
            chosen = np.zeros(self.probe.terms, bool)
            chosen[terms.start : terms.stop] = True
            case = self.probe.make(chosen, np.random.default_rng(variant[0]), variant[1])
            expected = values(case)[0]
            return case, expected, _NOISE * float(np.sqrt(np.mean(expected**2)))

        is_routine = len(terms) == self.probe.terms
        case, expected, noise = self.trial.cached((terms, variant), make) if is_routine else make()
        ulps = 1 if self.trial.placement.rounding == "truncate" else 0.5
        slack = ulps * self.format.ulp(expected) + noise
        return _Outcome(terms, variant, case, expected, self.output(case), slack)

    def evidence(self, outcome: _Outcome, transform: Transform) -> Evidence:
        return self.trial.evidence((outcome.actual,), transform, case=outcome.case)[0]

    def sharpened(self, outcome: _Outcome) -> Evidence:
        """For diagnosis only: once a probe has failed, whatever is not exact is part of the pattern."""
        loose = self.evidence(outcome, "none")
        tight = np.minimum(loose.expectation.budget, outcome.slack)
        expectation = replace(loose.expectation, budget=tight, limit=2 * tight)
        return replace(loose, expectation=expectation)

    def named(self, single: _Outcome, fullest: _Outcome) -> Finding | None:
        """Name the term, if it is dropped or doubled while others are right."""
        probe, term = self.probe, single.terms[0]
        unit = min(single.worst, 1.0) if probe.is_divisor else single.worst
        wrong = single.excess > unit / 2
        if not wrong.any():
            return None  # the error is infinite, as for the logarithm of an empty sum
        lost = fullest.actual[fullest.excess > 0]
        if (not np.isfinite(lost).all() and not probe.is_divisor) or (
            lost.size > 8 and not lost.any()
        ):
            return None  # whole outputs are missing, not terms of them
        how = self.fate(single, wrong)
        if how is None:
            return None

        def is_wrong(other: int) -> bool:
            outcome = self.attempt(range(other, other + 1), single.variant)
            return outcome.worst > unit / 4

        if probe.bias and term == probe.terms - 1:
            if is_wrong(int(np.ravel_multi_index([n // 2 for n in probe.shape], probe.shape))):
                return None
            name = "the bias"
        else:
            index, parts = [int(i) for i in np.unravel_index(term, probe.shape)], []
            for axis, (label, length) in enumerate(zip(probe.axes, probe.shape, strict=True)):
                others = {0, length // 2, length - 1} - {index[axis]}
                moved = ([*index[:axis], other, *index[axis + 1 :]] for other in others)
                if not all(
                    is_wrong(int(np.ravel_multi_index(each, probe.shape))) for each in moved
                ):
                    parts.append(f"{label}={index[axis]}")
            if not parts:
                return None
            name = f"the term at {', '.join(parts)}"
        return Finding(
            "term",
            f"{name} {how} in {wrong.sum():,} of {wrong.size:,} outputs of a probe, while other"
            " terms are right. Check the bounds and the start of the loop over it.",
        )

    def fate(self, single: _Outcome, wrong: Array) -> str | None:
        case, actual = single.case, single.actual[wrong]
        if self.probe.is_divisor:
            expected = single.expected[wrong]
            share = np.nan_to_num(actual / expected, nan=np.inf)[np.abs(expected).argmax()]
            is_halved = abs(share - 0.5) < 0.05
            return "is dropped" if share > 2 else "is counted twice" if is_halved else None
        for how, factor in (("is dropped", 0), ("is counted twice", 2)):
            if case.weights:
                scaled = case.holding(case.inputs, {k: w * factor for k, w in case.weights.items()})
            else:
                scaled = case.holding([case.inputs[0] * factor, *case.inputs[1:]], {})
            if np.mean(np.abs(values(scaled)[0][wrong] - actual) < single.worst / 8) > 0.9:
                return how
        return None
