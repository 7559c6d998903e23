"""Make a failure small.

Simpler means, in this order: default options, generated data, fewer parameters, shorter axes, and
smaller parameters. A change is kept if the verdict and the kind of the first finding stay the same.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from workbench.errors import WorkbenchError, require
from workbench.options import PACKS, Options
from workbench.reports.report import Report
from workbench.testcases.case import Case, case
from workbench.testcases.function_case import FunctionCase
from workbench.testcases.variations import resized, with_length
from workbench.verdict.check import OWN_SIZES, checked
from workbench.verdict.trial import Trial

_LENGTHS = (1, 2, 3, 4, 5, 8, 9, 16, 17, 32)


def shrink(report: Report, *, seconds: float = 30) -> Report:
    """The report of the smallest case found, within `seconds`, that fails (or warns) in the same way."""
    require(isinstance(report, Report), f"shrink takes a report, not {type(report).__name__}.")
    require(
        report.verdict not in ("pass", "skip"),
        f"The verdict is {report.verdict}: there is nothing to shrink.",
    )
    require(
        report.case and report.backend and not report.backend.is_record,
        "This report has no kernel to run again: shrink one that came from check or sweep.",
    )
    require(isinstance(seconds, Real) and seconds > 0, f"seconds={seconds!r} must be above 0.")
    deadline, best = time.monotonic() + seconds, report
    settings, shown = {**report.settings, OWN_SIZES: True}, report.shown.case
    if isinstance(shown, FunctionCase) and shown is not report.case:
        # Another size or a view may be what showed the fault.
        first = checked(Trial(shown, report.options, report.backend), settings)
        best = report = first if first.verdict == report.verdict else report
    tried: set[Any] = set()
    while True:
        for smaller, options in _candidates(best):
            if time.monotonic() > deadline:
                return best
            key = repr(smaller), repr(smaller.params), "weights" in smaller.given, options
            if key not in tried:
                tried.add(key)
                attempt = checked(Trial(smaller, options, report.backend), settings)
                if _manner(attempt) == _manner(report):
                    best = attempt
                    break
        else:
            return best


def _manner(report: Report) -> tuple[str, ...]:
    return report.verdict, *(finding.kind for finding in report.findings[:1])


def _candidates(report: Report) -> Iterator[tuple[Case, Options]]:
    current, options = report.case, report.options
    assert current is not None
    for name in options.changed():
        smaller: list[Any] = (
            [pack for pack in PACKS if pack < options.pack]
            if name == "pack"
            else [getattr(Options(), name)]
        )
        yield from ((current, replace(options, **{name: value})) for value in smaller)
    if isinstance(current, FunctionCase):
        for change in _simpler_calls(current):
            with suppress(WorkbenchError):
                yield change(), options
        return
    for inputs, keywords in _simpler(current):
        with suppress(WorkbenchError):
            yield _cut(current, inputs, keywords), options


def _simpler(current: Case) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Shapes, or None to generate them anew, and keywords."""
    shapes, given = current.input_shapes, dict(current.given)
    if any(isinstance(each, np.ndarray) for each in current.given_inputs):
        yield None, given
    for name in given:
        if name not in ("reference", "dtype"):
            yield shapes, {key: value for key, value in given.items() if key != name}
    for index, shape in enumerate(shapes):
        for axis, length in enumerate(shape):
            for shorter in _below(length):
                yield with_length(shapes, index, axis, shorter), given
                tied = resized(current, length, shorter)
                yield tied.pop("inputs"), given | tied
    for param in current.record.params:
        if param.kind == "int" and not param.choices and given.get(param.name, 0) > 0:
            yield from (
                (shapes, given | {param.name: value}) for value in _below(given[param.name])
            )


def _simpler_calls(current: FunctionCase) -> Iterator[Callable[[], Case]]:
    specs, shapes = current.specs, current.input_shapes
    if any(spec.is_an_example for spec in specs):
        yield current.generated
    for name, length in current.sizes.items():
        yield from (partial(current.replace, sizes={name: n}) for n in _below(length))
    for index, spec in enumerate(specs):
        for axis in (axis for axis, named in enumerate(spec.axes) if not named):
            for shorter in _below(spec.shape[axis]):
                yield partial(current.replace, **resized(current, spec.shape[axis], shorter))
                yield partial(current.replace, inputs=with_length(shapes, index, axis, shorter))


def _below(number: int) -> list[int]:
    return sorted(
        {n for n in (*_LENGTHS, number // 2, number - 16, number - 4, number - 1) if 0 < n < number}
    )


def _cut(current: Case, shapes: Any, keywords: dict[str, Any]) -> Case:
    """Arrays that the user gave are cut down, since the fault may lie in their values."""

    def corner(array: Any, shape: tuple[int, ...]) -> Any:
        return array[tuple(map(slice, shape))]

    inputs: Any = current.input_shapes
    if shapes is not None:
        pairs = zip(current.given_inputs, shapes, strict=True)
        inputs = [corner(x, shape) if isinstance(x, np.ndarray) else shape for x, shape in pairs]
    if "weights" in keywords and not current.record.is_users:
        others = {name: value for name, value in keywords.items() if name != "weights"}
        sizes = case(current.layer, *inputs, **others).weights
        weights = {
            name: corner(w, sizes[name].shape)
            for name, w in keywords["weights"].items()
            if name in sizes
        }
        keywords = keywords | {"weights": weights}
    return case(current.layer, *inputs, **keywords)
