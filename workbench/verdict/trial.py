"""One case under one set of options, and the references that a sweep's cells can share."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from workbench.backends.base import NOWHERE, Backend, Job, Result, Stretch
from workbench.backends.choose import execute
from workbench.backends.process.worker import WORKER, Worker
from workbench.errors import Raised
from workbench.numerics.arrays import Array, relative_l2
from workbench.numerics.precision import Precision
from workbench.options import Options
from workbench.programs.slicing import Entangled
from workbench.progress import Progress
from workbench.reports.report import Finding, Report
from workbench.room import require_room
from workbench.tensors.buffer import PLAIN_FILL, Fill
from workbench.tensors.placement import Placement
from workbench.testcases.case import Case
from workbench.testcases.function_case import FunctionCase
from workbench.testcases.narrowing import decoded_outputs, with_narrow_results
from workbench.testcases.oracle import Oracle, flat, values
from workbench.testcases.part import Part, Sampling, sampling
from workbench.testcases.placement import converted, form, place, rounded
from workbench.testcases.stack import Stack
from workbench.verdict.added_data import Run
from workbench.verdict.decision import Decision
from workbench.verdict.large import Large
from workbench.verdict.observation import Observation
from workbench.verdict.rules import shape_finding, under_rule

Cached = TypeVar("Cached")

_LONG = 1 << 16  # elements of one node; a smaller check never shows its progress
_DIAGNOSED = 1 << 21  # up to here, a large case whose parts say too little is judged whole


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
    stretch: Stretch | None = field(default=None, kw_only=True)  # of every run
    answer: "Trial | None" = field(default=None, init=False)  # what `answered` gave last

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
        if isinstance(self.unrounded, FunctionCase):  # each tensor is held in its own type
            return self.unrounded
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
        trial = self.answer = replace(self, shared=shared)
        trial.unrounded = case
        if "declared" in vars(self):
            trial.declared = self.declared
        return trial

    @cached_property
    def sampling(self) -> Sampling | None:
        """None if the case is judged whole. Some arithmetics, and lost digits, need that."""
        oracle, declared = self.oracle, self.declared
        is_local = declared.algorithm == "direct" and not declared.scaled_operands
        is_plain = not (oracle.input_doubts or oracle.output_doubts)
        return sampling(oracle) if is_local and is_plain else None

    def require_room(self) -> None:
        """The figures are what a passing check has been seen to take, less a third."""
        program, outputs = self.oracle.program, sum(map(math.prod, self.case.output_shapes))
        if self.sampling:
            needed = 8 * program.largest + 24 * outputs
        else:
            needed = 16 * sum(node.size for node in program.nodes) + 100 * outputs
        require_room(needed, self.case.input_shapes or self.case.output_shapes)

    def run(
        self, case: Case | None = None, fill: Fill = PLAIN_FILL, stretch: Stretch | None = None
    ) -> Result:
        assert self.backend is not None
        job = Job(case or self.case, self.options, self.placement, fill, stretch or self.stretch)
        result = execute(self.backend, job, self.worker)
        if outputs := decoded_outputs(job.case, result.outputs):
            untouched = (NOWHERE,) * len(outputs)
            types = tuple(y.dtype.name for y in outputs)
            return replace(result, outputs=outputs, untouched=untouched, types=types)
        return result

    def run_part(self, part: Part, small: Case) -> Result:
        """The kernel runs at the full size, on a part's data. Only that part of its outputs is kept."""
        assert self.backend is not None
        if self.backend.stretches(self.case) and isinstance(self.case, FunctionCase):
            specs = tuple(replace(spec, values=None, parts=()) for spec in self.case.specs)
            cuts = tuple(
                part.cut(i) if small.varies(i) and not spec.is_narrow and spec.shape else None
                for i, spec in enumerate(specs)
            )
            case = part.spread(small, left=lambda key: cuts[int(key)] is not None)
            case = replace(case, output_shapes=small.output_shapes)
            result = self.run(case, stretch=Stretch(specs, cuts, part.slice.outputs))
        else:
            result = self.run(part.spread(small))
        return replace(result, outputs=part.outputs(result.outputs))

    def _outputs(self, run: Callable[[Case], Result], case: Case) -> tuple[Array, ...]:
        try:
            result = run(case)
        except Raised as error:
            advice = "If it needs other values, give them a domain with wb.tensor."
            hint = f" That was on added data. {advice}" * isinstance(case, FunctionCase)
            raise Raised(error.cause + hint, error.log) from None
        if finding := shape_finding(case.output_shapes, [y.shape for y in result.outputs]):
            raise _Fault(finding)
        if result.damage:
            raise _Fault(Finding("out_of_bounds", result.damage[0]))
        return result.outputs

    def _outputs_in_part(self, stack: Stack, smalls: Sequence[Case]) -> list[tuple[Array, ...]]:
        if joined := stack.joined(smalls):
            part, case = joined
            return stack.split(self._outputs(partial(self.run_part, part), case), len(smalls))
        run = partial(self.run_part, stack.sampling.sample)
        return [self._outputs(run, each) for each in smalls]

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
        if "rule" in settings:
            return self._under_rule(Observation(self.oracle, outputs), settings)
        decided = partial(self._decided, outputs, unwritten, "is_added" in settings)
        try:
            report = decided(memory, probe)
        except _Fault as fault:
            (finding,) = fault.args
            report = decided([replace(finding, message=f"on added data, {finding.message}")], False)
        notes = (*(self.case.recording.notes if self.case.reference else ()), *report.notes)
        return replace(report, input_rounding=self._input_rounding(), notes=notes)

    def _decided(
        self,
        outputs: tuple[Array, ...],
        unwritten: tuple[Array, ...],
        is_added: bool,
        memory: Sequence[Finding],
        probe: bool,
    ) -> Report:
        with Progress("Runs on added data") as progress:

            def counted(run: Run) -> Run | None:
                def outputs_on(cases: Sequence[Case]) -> Sequence[tuple[Array, ...]]:
                    progress.step() if largest > _LONG else None
                    return run(cases)

                return outputs_on if probe else None

            largest, rest = self.oracle.program.largest, (unwritten, memory, is_added)
            with suppress(Entangled):
                if self.sampling:
                    run = counted(partial(self._outputs_in_part, Stack(self.sampling)))
                    large = Large(self.oracle, self.sampling, outputs, self.declared, run, *rest)
                    report = large.report()
                    if largest > _DIAGNOSED or not large.is_unsure:
                        return report
            own = Observation(self.oracle, outputs)
            run = counted(lambda cases: [self._outputs(self.run, each) for each in cases])
            return Decision(own, self.declared, run, *rest).report()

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
            ours = flat(self.oracle.outputs) if self.sampling else self.oracle.expected
            exact = exact[: ours.size]  # less any updates that the kernel leaves
            finite = np.isfinite(exact)
            return relative_l2(exact[finite], ours[finite])

        return self.cached((self.placement.formats, "input rounding"), measure)
