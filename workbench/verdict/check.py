"""Run a case on a back end; and run, judge and probe it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from workbench.backends.base import Result
from workbench.backends.choose import backend as choose
from workbench.errors import Crashed, KernelError, Raised, Unsupported, one_of
from workbench.numerics.arrays import Array
from workbench.options import parse_options
from workbench.reports.report import Finding, Report
from workbench.tensors.buffer import NAN_FILL, PLAIN_FILL
from workbench.testcases.case import Case, checked_case
from workbench.testcases.function_case import FunctionCase
from workbench.testcases.part import Part
from workbench.verdict.beyond import Beyond, checked_stretch
from workbench.verdict.memory import Guarded, second_run, surely_unwritten
from workbench.verdict.observation import Observation
from workbench.verdict.oclgrind import simulated
from workbench.verdict.rules import rule_settings, shape_finding
from workbench.verdict.sanitizer import sanitized
from workbench.verdict.starvation import failed_allocations
from workbench.verdict.trial import Trial
from workbench.verdict.variants import Variants

OWN_SIZES = "own sizes"  # a setting for `shrink`, which chooses the sizes itself
_TOOLS = {"oclgrind": simulated, "compute-sanitizer": sanitized}  # they give the source line


def run(case: Case, backend: Any = "numba", **options: Any) -> tuple[Array, ...]:
    """The outputs, unpacked, with 16-bit floats widened. Raises KernelError if there are none."""
    trial = Trial(checked_case(case), parse_options(options), choose(backend))
    try:
        result = trial.run()
        if result.ignored:
            raise Unsupported(result.ignored)
    except (Unsupported, Crashed) as error:
        raise KernelError(_labelled(_not_run(error), trial, {})) from None
    shapes = trial.answered(result.outputs, result.types).case.output_shapes
    result = replace(
        result,
        outputs=result.outputs[: len(result.outputs) - len(case.output_shapes) + len(shapes)],
    )
    finding = shape_finding(shapes, [y.shape for y in result.outputs])
    findings = [finding] if finding else _damage(result)
    if findings:
        report = Report(verdict="fail", findings=tuple(findings), ran=result.ran, log=result.log)
        raise KernelError(_labelled(report, trial, {}))
    return result.outputs


def check(
    case: Case,
    backend: Any = "numba",
    *,
    memory: str | None = "guards",
    rule: str | None = None,
    epsilon: float | None = None,
    probe: bool = True,
    stretch: Mapping[str, int] | None = None,
    **options: Any,
) -> Report:
    """Run the case, judge its outputs, check its memory, and `probe` it with added data.

    `stretch` runs it once more with a named axis that long, past what 32 bits can index.
    """
    trial = Trial(checked_case(case), parse_options(options), choose(backend))
    settings = check_settings(memory, rule, epsilon, probe)
    return checked(trial, settings | ({"stretch": checked_stretch(stretch)} if stretch else {}))


def check_settings(
    memory: str | None, rule: str | None, epsilon: float | None, probe: bool
) -> dict[str, Any]:
    """Those that are not the defaults."""
    one_of("memory", memory, ("guards", *_TOOLS, "oom", None))
    settings: dict[str, Any] = {} if memory == "guards" else {"memory": memory}
    if not one_of("probe", probe, (True, False)):
        settings["probe"] = False
    return settings | rule_settings(rule, epsilon)


def checked(trial: Trial, settings: dict[str, Any]) -> Report:
    try:
        runs = replace(trial, backend=trial.backend and trial.backend.packed(trial.unrounded))
        beyond = [Beyond(runs, *each) for each in settings.get("stretch", {}).items()]
        report = _examined(runs, settings)
        adds = settings.keys().isdisjoint(("probe", "rule", OWN_SIZES))
        if adds and isinstance(trial.unrounded, FunctionCase) and trial.backend:
            examine = partial(_variant, runs, report)
            report = Variants(trial.unrounded, examine, trial.backend.takes_views()).extended(
                report
            )
        if beyond and not report.failed:
            report = beyond[0].extended(report, _stretched)
    except (Unsupported, Crashed) as error:
        report = _not_run(error)
    if report.failed and trial.backend:
        advice = trial.backend.advice(trial.placement, partial(_passes, trial))
        report = replace(report, notes=(*report.notes, *advice))
    return _labelled(report, trial, settings)


def _variant(trial: Trial, own: Report, case: FunctionCase, is_a_view: bool) -> Report | None:
    """None if the kernel refuses it."""
    other = Trial(case, trial.options, trial.backend, worker=trial.worker)
    try:
        # A view has the case's own values, and most kernels give the very same result for it.
        sampling = (trial.answer or trial).sampling
        if is_a_view and sampling and _is_right_in_part(other, sampling.sample, own):
            return own
        if is_a_view and not sampling:
            result = other.run(fill=NAN_FILL)
            pairs = zip(result.outputs, own.actual, strict=False)
            if not result.damage and all(np.array_equal(a, b, equal_nan=True) for a, b in pairs):
                return own
        if own.arithmetic and not own.failed:  # a small case has too few errors to name it again
            other.declared = own.arithmetic
        return _examined(other, {"is_added": True, "probe": not is_a_view})
    except (Raised, Unsupported):
        return None
    except Crashed as error:
        return _not_run(error)


def _stretched(trial: Trial) -> Report:
    try:
        return _examined(trial, {"is_added": True, "probe": False, "memory": None})
    except Raised as error:
        return _not_run(Unsupported(f"it refused the stretch. {error.cause}"))
    except (Unsupported, Crashed) as error:
        return _not_run(error)
    finally:
        trial.worker.stop()  # which gives the memory back


def _is_right_in_part(view: Trial, part: Part, own: Report) -> bool:
    view = view.answered(own.actual, [each.dtype for each in own.tensors])
    assert own.arithmetic
    outputs = view.run_part(Part(view.oracle, part.slice), part.oracle.case).outputs
    if tuple(y.shape for y in outputs) != part.oracle.case.output_shapes:
        return False
    is_same = all(map(np.array_equal, outputs, part.outputs(own.actual)))
    return is_same or Observation(part.oracle, outputs).is_explained_by(own.arithmetic)


def _passes(trial: Trial, **changes: Any) -> bool:
    other = replace(trial, options=replace(trial.options, **changes))

    def passes() -> bool:
        try:
            return not _examined(other, {"probe": False}).failed
        except (Unsupported, Crashed):
            return False

    return other.cached(("passes", id(other.backend), other.options), passes)


def _examined(trial: Trial, settings: dict[str, Any]) -> Report:
    # Under another harness's rule, the verdict is that harness's: values alone, from one run.
    memory = None if "rule" in settings else settings.get("memory", "guards")
    # First, because a bad access that the simulator only reports may kill a real run.
    if memory in _TOOLS and (seen := _TOOLS[memory](trial)):
        return Report(verdict="fail", findings=tuple(seen))
    trial.require_room()
    if trial.case.reference and not trial.sampling:
        _ = trial.oracle.expected  # so that a mistake in it is not blamed on the kernel
    result = trial.run(fill=NAN_FILL if memory else PLAIN_FILL)
    trial, count = trial.answered(result.outputs, result.types), len(result.outputs)
    if result.types and len(trial.case.output_shapes) < len(trial.original.output_shapes) == count:
        result = trial.run(fill=NAN_FILL if memory else PLAIN_FILL)
    guarded, notes = Guarded(surely_unwritten(result), _damage(result)), []
    if "rule" not in settings and trial.case.output_shapes == tuple(
        y.shape for y in result.outputs
    ):
        if memory:
            guarded = second_run(trial, result)
        if memory == "oom":
            findings, count = failed_allocations(trial, result)
            if not count:
                raise Unsupported(
                    "this kernel takes no memory from the workbench, so none can fail"
                )
            guarded.findings.extend(findings)
            notes.append(f"Each of the run's {count} allocations was made to fail in turn.")
    if result.ran.operators:
        notes.append(f"It ran as {', '.join(result.ran.operators)} on {result.ran.device}.")
    probe = settings.get("probe", True)
    report = trial.verdict_on(result.outputs, settings, guarded.unwritten, guarded.findings, probe)
    if result.ignored and not report.failed:
        raise Unsupported(result.ignored)
    return replace(
        report,
        ran=result.ran,
        log=result.log,
        seconds=result.seconds,
        notes=(*report.notes, *notes),
    )


def _damage(result: Result) -> list[Finding]:
    return [Finding("out_of_bounds", text) for text in result.damage]


def _not_run(error: Exception) -> Report:
    if not isinstance(error, Crashed):
        return Report(verdict="skip", findings=(Finding("skip", str(error)),))
    finding = Finding("crash", error.cause)
    if error.bad_address:
        cause = "It used an address outside its buffers, or one that is not aligned for its type."
        finding = Finding("out_of_bounds", f"{error.cause} {cause}")
    return Report(verdict="crash", findings=(finding,), log=error.log)


def _labelled(report: Report, trial: Trial, settings: dict[str, Any]) -> Report:
    other = report.counterexample and replace(report.counterexample, options=trial.options)
    how: dict[str, Any] = {"options": trial.options, "backend": trial.backend}
    how["settings"] = {name: value for name, value in settings.items() if name != OWN_SIZES}
    return replace(report, **how, case=trial.original, counterexample=other)
