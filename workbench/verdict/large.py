"""The verdict on a large case: the rule is applied to a sample, and to the rows that stand out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from workbench.diagnosis.diagnose import by_position
from workbench.diagnosis.evidence import Evidence
from workbench.diagnosis.fitting import Fitter
from workbench.diagnosis.position import listed
from workbench.numerics import calibration
from workbench.numerics.arrays import Array, error_of
from workbench.numerics.precision import Precision
from workbench.programs.errors import Level
from workbench.programs.slicing import Entangled, Rows
from workbench.progress import Progress
from workbench.reports.overview import Tensors
from workbench.reports.report import VERDICTS, Finding, Report
from workbench.testcases.case import Case
from workbench.testcases.oracle import Oracle
from workbench.testcases.part import Part, Sampling
from workbench.verdict.cautions import cautions
from workbench.verdict.decision import Decision
from workbench.verdict.observation import Observation
from workbench.verdict.screen import Allowed, Screened, screened
from workbench.verdict.suspects import suspects

_AGREEMENT = 1e-9  # of the largest value, between a part's reference and the whole one's
_WIDESPREAD = (
    0.01  # of the elements; if so many are wrong, a slip in the sample stands for them all
)
# Their messages count rows, which in a part are not the case's.
_POSITIONAL = ("lane", "tail", "border", "broadcast", "layout", "mismatch", "unwritten")


@dataclass
class Large:
    """`run` is the kernel, for the sample's case or others like it. Raises Entangled."""

    whole: Oracle
    sampling: Sampling
    outputs: tuple[Array, ...]
    declared: Precision
    run: Callable[[Case], tuple[Array, ...]] | None = None
    unwritten: tuple[Array, ...] = ()
    memory: Sequence[Finding] = ()
    is_added: bool = False
    needs_diagnosis: bool = False  # much of it is wrong, and no cause was found

    def report(self) -> Report:
        sample = Part(self.whole, self.sampling.sample)
        with np.errstate(all="ignore"), Progress("rows") as progress:
            part, report = sample, self._decided(sample, self._seen(sample), self.run)
            screens = self._screens(sample, report.arithmetic or self.declared)
            for rows in () if report.failed else suspects(self.sampling, screens):
                progress.step()
                other = Part(self.whole, self.sampling.slicer.sliced(rows))
                seen = self._seen(other)
                if self._adds_nothing(seen, rows, report):
                    continue
                found = self._decided(other, seen)
                if VERDICTS.index(found.verdict) > VERDICTS.index(report.verdict):
                    part, report = (
                        other,
                        replace(found, survivors=report.survivors, notes=report.notes),
                    )
                if report.failed:
                    break
            return self._for_the_whole(part, report, screens)

    def _seen(self, part: Part) -> Observation:
        ours = part.oracle.split(part.oracle.expected)
        for a, b in zip(ours, part.outputs(self._expected), strict=True):
            if error_of(a, b).max() > _AGREEMENT * np.abs(a[np.isfinite(a)]).max(initial=0):
                raise Entangled
        return Observation(part.oracle, part.outputs(self.outputs))

    @cached_property
    def _expected(self) -> list[Array]:
        return self.whole.outputs

    def _adds_nothing(self, seen: Observation, rows: Rows, report: Report) -> bool:
        """These rows were chosen for their errors, so only long ones say anything about noise."""
        precision = report.arithmetic or self.declared
        level = Level.WORST if precision == self.declared else Level.UNSORTED
        if (np.abs(seen.error) > seen.oracle.allowance(precision, level).bound).any():
            return False
        is_long = seen.error.size >= calibration.MANY * max(map(len, rows.values()))
        if is_long and not seen.is_within(precision, level):
            return False
        if precision != self.declared:
            return not seen.is_gross_beyond(self.declared)
        return report.verdict == "warn" or not any(cautions(precision, seen, True))

    def _decided(
        self, part: Part, seen: Observation, run: Callable[[Case], tuple[Array, ...]] | None = None
    ) -> Report:
        unwritten = part.outputs(self.unwritten)
        known = self.sampling.known
        return Decision(
            seen, self.declared, run, unwritten, self.memory, self.is_added, known
        ).report()

    def _screens(self, sample: Part, precision: Precision) -> list[Screened]:
        seen = Observation(sample.oracle, sample.outputs(self.outputs))
        limits = sample.oracle.split(sample.oracle.allowance(precision).bound)
        allowed = map(
            Allowed, sample.slice.outputs, sample.oracle.split(seen.budget(precision)), limits
        )
        screens = list(map(screened, self._expected, self.outputs, self.whole.formats, allowed))
        for screen, left in zip(screens, self.unwritten, strict=False):
            if left.any():
                screen.score[left] = np.inf
        return screens

    def _for_the_whole(self, part: Part, report: Report, screens: Sequence[Screened]) -> Report:
        tensors = tuple(map(self._tensors, range(len(screens)), screens))
        count = sum(y.size for y in self.outputs)
        sample = self._rows(Part(self.whole, self.sampling.sample))
        how = f"Each was compared. The allowance is exact at {sample}, and where errors stood out most."
        notes = (*report.notes, how)
        if not report.failed:
            summary = f"Rounding explains the error of all {count:,} elements."
            return replace(report, tensors=tensors, summary=summary, notes=notes)
        if shown := report.counterexample:
            assert shown.case is not None
            note = f"The added data was judged in {self._rows(part)}, and indices count those rows."
            shown = replace(shown, case=part.spread(shown.case))
            return replace(report, tensors=tensors, counterexample=shown, notes=(note,))
        return self._failure(part, replace(report, tensors=tensors, notes=()), screens)

    def _failure(self, part: Part, report: Report, screens: Sequence[Screened]) -> Report:
        """An element counts as wrong if it is clearly over its estimated limit."""
        output = int(np.argmax([screen.score.max() for screen in screens]))
        screen, tensors = screens[output], report.tensors[output]
        error = error_of(tensors.expected, tensors.actual)
        wrong = (screen.score > min(2, screen.score.max() / 2)) & (error > 0)
        if report.arithmetic == self.declared and self.memory and tensors.unwritten is None:
            return replace(report, summary="The values are right.")
        fitter = Fitter(self.whole, self.declared, tensors.actual, wrong)
        arrays = (tensors.expected, tensors.actual, error, screen.budget, screen.limit, wrong)
        evidence = Evidence(fitter, output, *arrays, tensors.unwritten)
        slips = [f for f in report.findings if f.kind not in _POSITIONAL and not f.marks]
        is_widespread = bool(wrong.mean() > _WIDESPREAD)
        slips = [f for f in slips if f not in self.memory and is_widespread]
        summary = f"{wrong.sum():,} of {wrong.size:,} elements are clearly wrong."
        findings = (*self.memory, *by_position(evidence, slips))
        self.needs_diagnosis = findings[0].kind == "mismatch" and is_widespread
        return replace(
            report, findings=findings, summary=f"{summary} {evidence.worst_among(wrong)}"
        )

    def _tensors(self, i: int, screen: Screened) -> Tensors:
        layout, case, expected = self.whole.placement.outputs[i], self.whole.case, self._expected[i]
        if not self.whole.formats[i]:
            expected = np.nan_to_num(expected).astype(layout.dtype)
        left = self.unwritten[i] if self.unwritten and self.unwritten[i].any() else None
        given = next((x for x in case.inputs if x.shape == expected.shape), None)
        arrays = (expected, self.outputs[i], screen.budget, screen.limit)
        axes = case.axis_names(expected.shape)
        return Tensors(*arrays, layout.pack, layout.dtype, left, given, axes)

    def _rows(self, part: Part) -> str:
        cut = max(part.slice.outputs, key=lambda each: len(each.rows))
        names = self.whole.case.axis_names(cut.shape)
        return " and ".join(f"{names[a]} = {ranges(rows)}" for a, rows in sorted(cut.rows.items()))


def ranges(rows: Array) -> str:
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
    return listed("–".join(dict.fromkeys((str(run[0]), str(run[-1])))) for run in runs)
