"""From what a kernel gave to a report: apply the rule, with more data where that is needed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from workbench.diagnosis.diagnose import diagnose
from workbench.diagnosis.evidence import Evidence
from workbench.diagnosis.terms import WrongTerm
from workbench.numerics import calibration
from workbench.numerics.arrays import Array, is_float
from workbench.numerics.precision import Precision
from workbench.programs.errors import Level
from workbench.programs.mutants import mutants
from workbench.reports.report import Finding, Report
from workbench.verdict.added_data import Run, would_fail
from workbench.verdict.cautions import blindness, cautions, named
from workbench.verdict.marks import is_the_error_of
from workbench.verdict.observation import Observation, in_deviations, rms
from workbench.verdict.rule import is_declared, tightest
from workbench.verdict.search import Search
from workbench.verdict.weaker import Arithmetic

_HALVINGS = 24
_WITNESSES = 3
_RUNS_AT_OTHER_SIZES = 4  # of each sum's probes: those sizes are there for the ends of loops
_FEW = 0.05  # of the elements; a weaker arithmetic shows in more, as a rule


@dataclass
class Decision:
    """`run` is the kernel, if data may be added. `memory` has findings that are failures already."""

    own: Observation
    declared: Precision
    run: Run | None = None
    unwritten: tuple[Array, ...] = ()
    memory: Sequence[Finding] = ()
    is_added: bool = False  # the case itself is one that the check made up, so it gets only probes
    known: dict[Any, Any] | None = None  # for `Search`
    doubtful: list[Observation] = field(default_factory=list)  # what `declared` does not explain
    search: Search | None = None

    def report(self) -> Report:
        with np.errstate(all="ignore"):
            is_harmed = bool(self.memory) or any(map(np.any, self.unwritten))
            arithmetic = self._explanation(adds=not is_harmed)
            is_undeclared = arithmetic and arithmetic.precision != self.declared
            is_too_much = (
                is_undeclared
                and not self.is_added
                and self.own in self.doubtful
                and self.own.is_gross_beyond(self.declared)
            )
            evidence = self.own.evidence(self.declared, self.unwritten)
            if arithmetic is None or is_too_much or is_harmed:
                report = self._failure(evidence, arithmetic)
            else:
                report = self._success(evidence, arithmetic)
        if self.search:
            self.search.lighten()
        tensors = tuple(each.tensors() for each in evidence)
        return replace(
            report, tensors=tensors, arithmetic=arithmetic.precision if arithmetic else None
        )

    def _search(self, precision: Precision) -> Search:
        assert self.run is not None
        search = Search(self.own.oracle, precision, self.run, self.known)
        return replace(search, most_runs=_RUNS_AT_OTHER_SIZES) if self.is_added else search

    def _explanation(self, adds: bool) -> Arithmetic | None:
        """The tightest arithmetic that explains all the data. A weaker one needs other data again."""
        arithmetic: Arithmetic | None = Arithmetic(self.declared)
        against = None if is_declared(self.declared, self.own) else self.own
        # The declared arithmetic's probes that are still to run.
        sharpest: Iterator[Observation] | None = None
        while True:
            if against:
                self.doubtful.append(against)
                arithmetic = tightest(self.declared, self.own, self.doubtful)
            if arithmetic is None or not adds or self.run is None:
                return arithmetic
            search = self.search = self._search(arithmetic.precision)
            added = search.probes(search.precision)
            if arithmetic.precision == self.declared:
                sharpest = added
            else:  # a lost term can pass for it, and its own probes reach fewer terms
                sharpest = sharpest or self._search(self.declared).probes(search.precision)
                added = chain(sharpest, added)
            added = chain(added, () if self.is_added else search.observations())
            against = next((seen for seen in added if not arithmetic.explains(seen)), None)
            if against is None:
                return arithmetic

    def _success(self, evidence: list[Evidence], arithmetic: Arithmetic) -> Report:
        precision, search, findings = arithmetic.precision, self.search, []
        if self.doubtful:
            findings.append(self._weaker(arithmetic))
        if self.is_added:
            return Report(verdict="warn" if findings else "pass", findings=tuple(findings))
        findings += cautions(precision, self.own, self.own not in self.doubtful)
        if (search is None or search.is_blind) and (blind := blindness(precision, self.own)):
            findings.append(blind)
        slips = [each for each in mutants(self.own.oracle.program) if each.kind]
        left = [each for each in slips if not would_fail(self.own.oracle, each, precision, 1)]
        unseen = tuple(each.slip for each in left if not (search and each in search.shown))
        worth = f"{len(slips) - len(unseen)} of {len(slips)} likely slips would have failed"
        worth += "; report.survivors has the rest." if unseen else "."
        return Report(
            verdict="warn" if findings else "pass",
            findings=tuple(findings),
            summary=self._summary(self.own, evidence),
            survivors=unseen,
            notes=(worth,),
        )

    def _weaker(self, arithmetic: Arithmetic) -> Finding:
        seen = self.doubtful[0]
        finding = named(arithmetic, seen, arithmetic.precision)
        if seen is self.own:
            is_few = np.mean(np.abs(seen.error) > seen.budget(self.declared)) < _FEW
            doubt = " But few elements show it, and a small fault in those would look the same."
            return replace(
                finding,
                message=finding.message + doubt * bool(is_few and finding.kind == "rounding"),
            )
        return _shown_by(replace(finding, message=f"{finding.message}{self._onset(seen)}"), seen)

    def _onset(self, seen: Observation) -> str:
        """Where the declared arithmetic stops explaining it, as the inputs are scaled away from 1."""
        assert self.search is not None
        case = seen.oracle.case
        sizes = [np.abs(x[np.isfinite(x)]).max(initial=0) for x in case.inputs if is_float(x)]
        size = float(max(sizes, default=0))
        factor = 0.5 if size > 1 else 2.0
        for _ in range(min(_HALVINGS, int(abs(np.log2(size or 1))) * (not seen.is_probe))):
            case = case.holding(
                [x * x.dtype.type(factor) if is_float(x) else x for x in case.inputs], case.weights
            )
            oracle = self.search.oracle(case)
            if self.search.observed(oracle, "").is_explained_by(self.declared):
                return f" It starts between inputs of {size * factor:.3g} and {size:.3g}."
            size *= factor
        return ""

    def _failure(self, evidence: list[Evidence], arithmetic: Arithmetic | None) -> Report:
        if not self.doubtful and not any(map(np.any, self.unwritten)):
            return Report(
                verdict="fail",
                findings=tuple(self.memory),
                summary=self._summary(self.own, evidence),
            )
        seen = self.doubtful[-1] if self.doubtful else self.own
        # The case's own data is the better witness, unless it shows only a weaker arithmetic.
        if self.own in self.doubtful and (seen.is_probe or self.own.is_gross):
            seen = self.own
        report = self._witnessed(seen, evidence, arithmetic)
        if seen is self.own or self.is_added or report.findings[0].kind != "mismatch":
            return report
        # The first data that shows a fault need not be the data that shows its cause.
        others = (self._witnessed(each, evidence, arithmetic) for each in self._gross_ones())
        return next(
            (each for each in islice(others, _WITNESSES) if each.findings[0].kind != "mismatch"),
            report,
        )

    def _gross_ones(self) -> Iterator[Observation]:
        added = self._search(self.declared).observations()
        return (each for each in added if each.is_gross and not each.is_within(self.declared))

    def _witnessed(
        self, seen: Observation, evidence: list[Evidence], arithmetic: Arithmetic | None
    ) -> Report:
        evidence = evidence if seen is self.own else seen.evidence(self.declared)

        def probing() -> tuple[Evidence | None, WrongTerm | None]:
            if self.run is None or self.memory:
                return None, None
            probe, term = self._search(self.declared).culprit()
            if probe is None:
                return None, None
            return _wrongest(probe.evidence(self.declared, level=Level.EXACT_SUMS)), term

        weaker = (
            named(arithmetic, seen, arithmetic.precision) if arithmetic and self.doubtful else None
        )
        main, other = _wrongest(evidence), self._other_witness(seen)
        main = replace(
            main, fitter=replace(main.fitter, other=other.fitter(self.declared) if other else None)
        )
        findings = diagnose(main, self.memory, probing, weaker, seen.is_probe)
        emulated = arithmetic.emulated if arithmetic and not self.memory else None
        if weaker and emulated and is_the_error_of(emulated, seen, calibration.FEWEST):
            findings = [weaker]  # a slip can at best come near to its very error
        report = Report(
            verdict="fail", findings=tuple(findings), summary=self._summary(seen, evidence)
        )
        if seen is self.own:
            return report
        tensors = tuple(each.tensors() for each in evidence)
        return replace(
            report,
            findings=(_shown_by(findings[0], seen), *findings[1:]),
            counterexample=replace(report, case=seen.oracle.case, tensors=tensors),
        )

    def _other_witness(self, seen: Observation) -> Observation | None:
        """One set of data may fit several slips: a small wrong eps looks just like a gain."""
        if seen is not self.own:
            return self.own
        if self.run is None or self.memory or seen.is_gross:
            return None
        return next(self._gross_ones(), None)

    def _summary(self, seen: Observation, evidence: list[Evidence]) -> str:
        start = f"On {seen.data}, " if seen.data else ""
        is_doubted = seen in self.doubtful and not seen.is_explained_by(self.declared)
        for each in evidence:
            beyond = (each.error > each.limit) | (
                False if each.unwritten is None else each.unwritten
            )
            if beyond.any():
                return start + _counted(each, beyond, "over their limit", len(evidence))
        if is_doubted:
            noise = rms(in_deviations(seen.error, seen.oracle.allowance(self.declared)))
            why = f"are {noise:.1f} times their noise" if noise > 2 else "follow a pattern"
            return (
                f"{start}{'n' if start else 'N'}o element is over its limit, but the errors {why}."
            )
        for each in evidence:
            if (beyond := each.error > each.budget).any():
                return _counted(
                    each, beyond, "over their budget, but within their limit", len(evidence)
                )
        return f"All {seen.error.size:,} elements are within their budget."


def _wrongest(evidence: list[Evidence]) -> Evidence:
    return max(evidence, key=lambda each: (each.unwritten is not None, each.wrong.any()))


def _counted(evidence: Evidence, mask: Array, what: str, outputs: int) -> str:
    which = f" of output {evidence.output}" if outputs > 1 else ""
    return (
        f"{mask.sum():,} of {mask.size:,} elements{which} are {what}. {evidence.worst_among(mask)}"
    )


def _shown_by(finding: Finding, seen: Observation) -> Finding:
    data = "a probe" if seen.is_probe else seen.data
    return replace(finding, message=f"{finding.message} Shown by added data: {data}.")
