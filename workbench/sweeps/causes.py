"""Group an audit's failures by cause: the operators that are at fault, and what sets them off."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.numerics.arrays import is_float
from workbench.reports.report import Report
from workbench.sweeps.shrink import shrink
from workbench.testcases.case import Case
from workbench.verdict.check import check

_SHRINK_SECONDS = 5
# An engine puts these around any operator.
_GLUE = {"Reshape", "Cast", "Identity", "ReorderInput", "ReorderOutput"}


@dataclass(frozen=True)
class Cause:
    parts: tuple[str, ...]  # the engine's operators; or the layer, with what chooses its operation
    precision: str
    effect: str

    def explains(self, other: "Cause") -> bool:
        """What fails by itself fails inside a larger layer too, and in fewer bits."""
        is_inside = set(self.parts) <= set(other.parts)
        return (
            is_inside
            and self.effect == other.effect
            and self.precision in ("fp32", other.precision)
        )

    def __str__(self) -> str:
        return f"{', '.join(self.parts)} in {self.precision}: {self.effect}"


@dataclass(frozen=True)
class Fault:
    cause: Cause
    smallest: Report
    cells: int  # that failed in this way
    layers: tuple[str, ...]


def faults_of(failures: Iterable[Report]) -> list[Fault]:
    """One for each cause, shrunk. Shrinking drops what does not matter, so more then fall together."""
    alike: dict[Any, list[Report]] = {}
    for report in sorted(failures, key=_size):
        key = _parts(report), report.options.precision, report.verdict, _needs_specials(report)
        alike.setdefault(key, []).append(report)
    faults = []
    for first, *rest in alike.values():
        again = _checked(first, _case(first))
        smallest = shrink(again, seconds=_SHRINK_SECONDS) if again.failed else first
        cause = Cause(_parts(smallest), str(smallest.options.precision), _effect(smallest))
        faults.append(Fault(cause, smallest, 1 + len(rest), (_case(first).layer,)))
    return faults


def merged(faults: Iterable[Fault]) -> list[Fault]:
    """Each joins the simplest that explains it, in whichever layer that was found."""

    def simplicity(fault: Fault) -> tuple[Any, ...]:
        return len(fault.cause.parts), fault.cause.precision != "fp32", _size(fault.smallest)

    groups: list[Fault] = []
    for fault in sorted(faults, key=simplicity):
        for index, group in enumerate(groups):
            if group.cause.explains(fault.cause):
                layers = tuple(dict.fromkeys((*group.layers, *fault.layers)))
                groups[index] = replace(group, cells=group.cells + fault.cells, layers=layers)
                break
        else:
            groups.append(fault)
    return sorted(groups, key=lambda group: group.layers)


def _case(report: Report) -> Case:
    assert report.case is not None
    return report.case


def _checked(report: Report, case: Case) -> Report:
    return check(case, report.backend, **vars(report.options))


def _parts(report: Report) -> tuple[str, ...]:
    if operators := report.ran.operators if report.ran else ():
        return tuple(name for name in operators if name not in _GLUE) or operators
    case = _case(report)
    chosen = (param.name for param in case.record.params if len(param.choices) > 2)
    modes = (f"{name}={case.params[name]}" for name in chosen if case.params[name])
    return (" ".join([case.layer, *modes]),)


def _needs_specials(report: Report) -> bool:
    """It passes once its infinities and NaNs are ones."""
    case = _case(report)
    if report.verdict == "crash" or all(np.isfinite(x).all() for x in case.inputs if is_float(x)):
        return False
    finite = [np.where(np.isfinite(x), x, x.dtype.type(1)) for x in case.inputs]
    return not _checked(report, case.holding(finite, case.weights)).failed


def _effect(report: Report) -> str:
    if report.verdict == "crash":
        return "a crash"
    if not _needs_specials(report):
        return "wrong results"
    pairs = zip(report.expected, report.actual, strict=True)
    has_nan = any(a.shape == b.shape and (np.isnan(b) & ~np.isnan(a)).any() for a, b in pairs)
    return f"{'NaN' if has_nan else 'wrong numbers'} from an input that is not finite"


def _size(report: Report) -> tuple[int, int]:
    case = _case(report)
    return report.options.threads, sum(x.size for x in (*case.inputs, *case.weights.values()))
