"""The verdict on outputs that were computed elsewhere."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.backends.user.direct_call import as_output
from workbench.backends.user.function import as_outputs
from workbench.errors import Unsupported, WorkbenchError
from workbench.files.text_dump import Printed, as_printed
from workbench.numerics.arrays import Array, type_name
from workbench.numerics.formats import BFLOAT16, FLOAT16, FORMATS
from workbench.numerics.precision import Precision
from workbench.options import parse_options
from workbench.references.trees import leaves
from workbench.reports.report import Finding, Report
from workbench.testcases.case import Case, checked_case
from workbench.testcases.function_case import FunctionCase
from workbench.testcases.narrowing import decoded_outputs
from workbench.testcases.oracle import Oracle
from workbench.verdict.rules import rule_settings
from workbench.verdict.trial import Trial

_TOO_COARSE = "the values have so few digits that a fault could hide in what printing would lose."
_FEWEST_FRACTIONS = 4


def judge(
    case: Case,
    outputs: Any,
    *,
    rule: str | None = None,
    epsilon: float | None = None,
    **options: Any,
) -> Report:
    """The verdict on outputs (an array or a tuple) that were computed elsewhere."""
    trial = Trial(checked_case(case), parse_options(options), None)
    if isinstance(case, FunctionCase):
        given = [y for y in leaves(outputs) if y is not None]
        actual = tuple(map(as_output, given))
        if decoded := decoded_outputs(case, actual):
            actual, given = decoded, list(decoded)
        trial = trial.answered(actual, [type_name(getattr(y, "dtype", "")) for y in given])
    else:
        actual = as_outputs(outputs, len(case.output_shapes))
    printed = list(map(as_printed, actual))
    settings = rule_settings(rule, epsilon)
    try:
        if any(printed) and tuple(y.shape for y in actual) == case.output_shapes:
            trial.oracle = Oracle(trial.case, trial.placement, {}, lost_digits(printed, actual))
        trial.require_room()
        report = trial.verdict_on(actual, settings)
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
        elif report.verdict != "pass" and (preset := _narrower(tensors.actual, tensors.dtype)):
            yield f'Every value fits {preset.storage}. If the device stores that, say precision="{preset}".'


def _narrower(actual: Array, dtype: str) -> Precision | None:
    """A storage that is coarser than the declared one, and holds all the values."""
    distinct = np.unique(actual[np.isfinite(actual)])
    if np.sum(distinct != np.rint(distinct)) < _FEWEST_FRACTIONS:
        return None
    stored = FORMATS.get(dtype, BFLOAT16)
    coarser = (each for each in (BFLOAT16, FLOAT16) if each.epsilon > stored.epsilon)
    holding = (each for each in coarser if (each.round(distinct) == distinct).all())
    return next((Precision(storage=each.name) for each in holding), None)


def lost_digits(printed: Sequence[Printed | None], arrays: Sequence[Array]) -> list[Array | None]:
    """How far each array may be from what was printed. A printer may round or cut."""
    return [
        2 * text.resolution(x) if text else None for text, x in zip(printed, arrays, strict=False)
    ]
