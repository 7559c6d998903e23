"""One case under one set of options, and the references that a sweep's cells can share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from workbench.backends.base import Backend, Job, Result
from workbench.backends.choose import execute
from workbench.backends.process.worker import WORKER, Worker
from workbench.errors import Raised
from workbench.numerics.arrays import Array, relative_l2
from workbench.numerics.precision import Precision
from workbench.options import Options
from workbench.reports.report import Finding, Report
from workbench.tensors.buffer import PLAIN_FILL, Fill
from workbench.tensors.placement import Placement
from workbench.testcases.case import Case
from workbench.testcases.function_case import FunctionCase
from workbench.testcases.narrowing import decoded_outputs, with_narrow_results
from workbench.testcases.oracle import Oracle, flat, values
from workbench.testcases.placement import converted, form, place, rounded
from workbench.verdict.decision import Decision
from workbench.verdict.observation import Observation
from workbench.verdict.rules import shape_finding, under_rule

Cached = TypeVar("Cached")


class _Fault(Exception):
    """What a kernel did on added data, other than give wrong values."""


@dataclass
class Trial:
    """`backend` is None for outputs that came from elsewhere. `shared` belongs to `original`."""

    original: Case
    options: Options
    backend: Backend | None
    shared: dict[Any, Any] = field(default_factory=dict)
    worker: Worker = field(default=WORKER, kw_only=True)

    def cached(self, key: Any, make: Callable[[], Cached]) -> Cached:
        key = (form(self.original, self.options), key)
        if key not in self.shared:
            self.shared[key] = make()
        return self.shared[key]

    @cached_property
    def unrounded(self) -> Case:
        return self.cached("case", lambda: converted(self.original, self.options))

    @cached_property
    def placement(self) -> Placement:
        return place(self.unrounded, self.options)

    @cached_property
    def case(self) -> Case:
        return self.cached(self.placement.formats, lambda: rounded(self.unrounded, self.placement))

    @cached_property
    def oracle(self) -> Oracle:
        key = (self.placement.formats, "oracle")
        return self.cached(key, lambda: Oracle(self.case, self.placement)).placed(self.placement)

    @cached_property
    def declared(self) -> Precision:
        precision = self.placement.precision
        return self.backend.declares(self.case, precision) if self.backend else precision

    def answered(self, outputs: Sequence[Array], types: Sequence[str]) -> "Trial":
        """A kernel that is called as its reference is has a say in what its outputs are."""
        if not (types and isinstance(self.unrounded, FunctionCase)):
            return self
        case = with_narrow_results(self.unrounded.answered(outputs, types), types)
        shared = self.cached((tuple(types), case.result_types, case.updates), dict[Any, Any])
        trial = replace(self, shared=shared)
        trial.unrounded = case
        if "declared" in vars(self):
            trial.declared = self.declared
        return trial

    def run(self, case: Case | None = None, fill: Fill = PLAIN_FILL) -> Result:
        assert self.backend is not None
        job = Job(case or self.case, self.options, self.placement, fill)
        result = execute(self.backend, job, self.worker)
        if outputs := decoded_outputs(job.case, result.outputs):
            untouched = tuple(np.zeros(y.shape, bool) for y in outputs)
            types = tuple(y.dtype.name for y in outputs)
            return replace(result, outputs=outputs, untouched=untouched, types=types)
        return result

    def _outputs(self, case: Case) -> tuple[Array, ...]:
        try:
            result = self.run(case)
        except Raised as error:
            advice = "If it needs other values, give them a domain with wb.tensor."
            hint = f" That was on added data. {advice}" * isinstance(case, FunctionCase)
            raise Raised(error.cause + hint, error.log) from None
        if finding := shape_finding(case.output_shapes, [y.shape for y in result.outputs]):
            raise _Fault(finding)
        if result.damage:
            raise _Fault(Finding("out_of_bounds", result.damage[0]))
        return result.outputs

    def verdict_on(
        self,
        outputs: tuple[Array, ...],
        settings: dict[str, Any],
        unwritten: tuple[Array, ...] = (),
        memory: Sequence[Finding] = (),
        probe: bool = False,
    ) -> Report:
        """`memory` has the findings of the memory checks, each of which is a failure."""
        if finding := shape_finding(self.case.output_shapes, [y.shape for y in outputs]):
            return Report(verdict="fail", findings=(finding, *memory))
        own = Observation(self.oracle, outputs)
        if "rule" in settings:
            return self._under_rule(own, settings)
        run, is_added = self._outputs if probe else None, "is_added" in settings
        try:
            report = Decision(own, self.declared, run, unwritten, memory, is_added).report()
        except _Fault as fault:
            (finding,) = fault.args
            finding = replace(finding, message=f"on added data, {finding.message}")
            report = Decision(own, self.declared, None, unwritten, [finding]).report()
        notes = (*(self.case.recording.notes if self.case.reference else ()), *report.notes)
        return replace(report, input_rounding=self._input_rounding(), notes=notes)

    def _under_rule(self, own: Observation, settings: dict[str, Any]) -> Report:
        tensors = [each.tensors() for each in own.evidence(self.declared)]
        pairs = [(each.expected, each.actual) for each in tensors]
        report = under_rule(
            pairs, settings["rule"], settings.get("epsilon"), self.placement.precision
        )
        both = zip(tensors, report.tensors, strict=True)
        return replace(
            report, tensors=tuple(replace(a, budget=b.budget, limit=b.limit) for a, b in both)
        )

    def _input_rounding(self) -> float:
        """What the rounding of inputs and weights cost, before the kernel did anything."""
        precision = self.placement.precision
        is_as_given = isinstance(self.case, FunctionCase) and not form(self.original, self.options)
        is_narrow = precision.format.bits <= 16 or precision.is_quantized or precision.narrow
        if is_as_given or not is_narrow:
            return 0.0

        def measure() -> float:
            exact = self.cached("exact", lambda: flat(values(self.original)))
            exact = exact[: self.oracle.expected.size]  # less any updates that the kernel leaves
            finite = np.isfinite(exact)
            return relative_l2(exact[finite], self.oracle.expected[finite])

        return self.cached((self.placement.formats, "input rounding"), measure)
