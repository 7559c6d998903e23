"""The verdict on a large case: the rule is applied to a sample, and to the rows that stand out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from workbench.diagnosis.diagnose import by_position
from workbench.diagnosis.evidence import Evidence
from workbench.diagnosis.fitting import Fitter
from workbench.diagnosis.position import listed
from workbench.numerics import calibration
from workbench.numerics.arrays import Array, error_of, over
from workbench.numerics.precision import Precision
from workbench.programs.errors import Level
from workbench.programs.slicing import Entangled, Rows
from workbench.progress import Progress
from workbench.reports.overview import Tensors
from workbench.reports.report import VERDICTS, Finding, Report
from workbench.testcases.oracle import Oracle
from workbench.testcases.part import Part, Sampling
from workbench.verdict.added_data import Run
from workbench.verdict.cautions import DO_NOT_FIT, cautions, do_not_fit
from workbench.verdict.decision import Decision
from workbench.verdict.observation import Observation
from workbench.verdict.screen import Allowed, Screened, screened
from workbench.verdict.suspects import suspects

_AGREEMENT = 1e-9  # of the largest value, between a part's reference and the whole one's
_CLEARLY = 2.0  # times its estimated limit: such an element is counted as wrong
_WIDESPREAD = 0.01  # of the elements
# Their messages count rows, which in a part are not the case's.
_POSITIONAL = ("lane", "tail", "border", "broadcast", "layout", "mismatch", "unwritten")


@dataclass
class Large:
    """`run` is the kernel, for the sample's case or others like it. Raises Entangled."""

    whole: Oracle
    sampling: Sampling
    outputs: tuple[Array, ...]
    declared: Precision
    run: Run | None = None
    unwritten: tuple[Array, ...] = ()
    memory: Sequence[Finding] = ()
    is_added: bool = False
    is_unsure: bool = False  # the whole case would give a better report

    def report(self) -> Report:
        sample = self.sampling.sample
        with np.errstate(all="ignore"), Progress("Parts") as progress:
            seen = self._seen(sample)
            part, report = sample, self._decided(sample, seen, self.run)
            screens = self._screens(sample, seen, report.arithmetic or self.declared)
            self.is_unsure = any(each.kind == "inconclusive" for each in report.findings)
            for rows in () if report.failed else suspects(self.sampling, screens):
                progress.step()
                other = Part(self.whole, self.sampling.slicer.sliced(rows))
                seen = self._seen(other)
                if self._adds_nothing(seen, rows, report):
                    continue
                found = self._decided(other, seen)
                if VERDICTS.index(found.verdict) > VERDICTS.index(report.verdict):
                    part = other
                    report = replace(found, survivors=report.survivors, notes=report.notes)
                if report.failed:
                    break
            tensors = tuple(map(self._tensors, range(len(screens)), screens))
            if not report.failed:
                return replace(self._success(sample, report, screens), tensors=tensors)
            if shown := report.counterexample:
                assert shown.case is not None
                note = f"The added data was judged at {self._rows(part)}. Indices count only those."
                shown = replace(shown, case=part.spread(shown.case))
                return replace(report, tensors=tensors, counterexample=shown, notes=(note,))
            return replace(self._failure(part, report, screens, tensors), tensors=tensors, notes=())

    def _seen(self, part: Part) -> Observation:
        ours = part.oracle.split(part.oracle.expected)
        for a, b in zip(ours, part.outputs(self.whole.outputs), strict=True):
            if error_of(a, b).max() > _AGREEMENT * np.abs(a[np.isfinite(a)]).max(initial=0):
                raise Entangled
        return Observation(part.oracle, part.outputs(self.outputs))

    def _adds_nothing(self, seen: Observation, rows: Rows, report: Report) -> bool:
        """These rows were chosen for their errors, so only long ones say anything about noise."""
        precision = report.arithmetic or self.declared
        level = Level.WORST if precision == self.declared else Level.UNSORTED
        if (np.abs(seen.error) > seen.oracle.allowance(precision, level).bound).any():
            return False
        is_long = seen.error.size >= calibration.MANY * max(map(len, rows.values()))
        if is_long and not seen.is_explained_by(precision, level):
            return False
        if precision != self.declared:
            return not seen.is_gross_beyond(self.declared)
        return report.verdict == "warn" or not any(cautions(precision, seen, True))

    def _decided(self, part: Part, seen: Observation, run: Run | None = None) -> Report:
        rest = (part.outputs(self.unwritten), self.memory, self.is_added, self.sampling.known)
        return Decision(seen, self.declared, run, *rest).report()

    def _screens(self, sample: Part, seen: Observation, precision: Precision) -> list[Screened]:
        oracle = sample.oracle
        budgets, limits = map(
            oracle.split, (seen.budget(precision), oracle.allowance(precision).bound)
        )
        allowed = map(Allowed, sample.slice.outputs, budgets, limits)
        screens = list(map(screened, self.whole.outputs, self.outputs, self.whole.formats, allowed))
        for screen, left in zip(screens, self.unwritten, strict=False):
            if left.any():
                screen.score[left] = np.inf
        return screens

    def _success(self, sample: Part, report: Report, screens: Sequence[Screened]) -> Report:
        findings = [each for each in report.findings if DO_NOT_FIT not in each.message]
        if (count := sum(screen.too_large for screen in screens)) and not self.is_added:
            findings.append(do_not_fit(count, self.whole.largest))
        rows = " and ".join(f"{len(x)} values of {name}" for name, x in self._names(sample).items())
        note = f"Each was compared. The allowance is exact for {rows}, and where errors stood out most."
        total = sum(y.size for y in self.outputs)
        return replace(
            report,
            verdict="warn" if findings else "pass",
            findings=tuple(findings),
            summary=f"Rounding explains the error of all {total:,} elements.",
            notes=(*report.notes, note),
        )

    def _failure(
        self, part: Part, report: Report, screens: Sequence[Screened], tensors: Sequence[Tensors]
    ) -> Report:
        """The estimate says which elements are wrong, if it agrees with this part's exact limits."""
        errors = part.oracle.split(np.abs(self._seen(part).error))
        ratios = [
            over(error, each.limit) for error, each in zip(errors, report.tensors, strict=True)
        ]
        is_left = [each.unwritten is not None for each in tensors]
        output = max(range(len(ratios)), key=lambda i: (is_left[i], np.nan_to_num(ratios[i]).max()))
        cut, screen, whole = part.slice.outputs[output], screens[output], tensors[output]
        exact, wrong = ratios[output] > 1, screen.score > _CLEARLY
        slips = [f for f in report.findings if f.kind not in _POSITIONAL and not f.marks]
        slips = [f for f in slips if f not in self.memory]
        if not (exact.any() or is_left[output]):
            if report.arithmetic == self.declared:
                return replace(report, summary="The values are right.")
            self.is_unsure = not slips
            summary = f"At {self._rows(part)}, {report.summary[0].lower()}{report.summary[1:]}"
            findings = slips or [Finding("mismatch", "the errors there are more than rounding.")]
            return replace(report, findings=(*self.memory, *findings), summary=summary)
        if whole.unwritten is not None:
            wrong |= whole.unwritten
        elif (cut.of(wrong) & ~(ratios[output] > 0.5)).any():
            self.is_unsure, wrong = True, np.zeros_like(wrong)
        wrong.flat[cut.in_whole(np.flatnonzero(exact))] = True
        fitter = Fitter(self.whole, self.declared, whole.actual, wrong)
        arrays = (whole.expected, whole.actual, whole.error, screen.budget, screen.limit, wrong)
        evidence = Evidence(fitter, output, *arrays, whole.unwritten)
        if part is not self.sampling.sample:
            slips = [replace(f, message=f"in the worst rows, {f.message}") for f in slips]
        findings = by_position(evidence, slips)
        self.is_unsure |= findings[0].kind == "mismatch" and bool(wrong.mean() > _WIDESPREAD)
        which = f" of output {output}" * (len(tensors) > 1)
        summary = f"At least {wrong.sum():,} of {wrong.size:,} elements{which} are wrong."
        return replace(
            report,
            findings=(*self.memory, *findings),
            summary=f"{summary} {evidence.worst_among(wrong)}",
        )

    def _tensors(self, i: int, screen: Screened) -> Tensors:
        whole = self.whole
        layout, expected = whole.placement.outputs[i], whole.outputs[i]
        if not whole.formats[i]:
            expected = np.nan_to_num(expected).astype(layout.dtype)
        left = self.unwritten[i] if self.unwritten and self.unwritten[i].any() else None
        given = next((x for x in whole.case.inputs if x.shape == expected.shape), None)
        arrays = (expected, self.outputs[i], screen.budget, screen.limit)
        axes = whole.case.axis_names(expected.shape)
        return Tensors(*arrays, layout.pack, layout.dtype, left, given, axes)

    def _names(self, part: Part) -> dict[str, Array]:
        """The rows of each axis that is cut."""
        cut = max(part.slice.outputs, key=lambda each: len(each.rows))
        names = self.whole.case.axis_names(cut.shape)
        return {names[axis]: rows for axis, rows in sorted(cut.rows.items())}

    def _rows(self, part: Part) -> str:
        return " and ".join(f"{name} = {ranges(rows)}" for name, rows in self._names(part).items())


def ranges(rows: Array) -> str:
    runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
    return listed("–".join(dict.fromkeys((str(run[0]), str(run[-1])))) for run in runs)
