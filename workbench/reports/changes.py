"""What changed between two sweeps."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from workbench.reports.report import Report


@dataclass(frozen=True)
class Change:
    before: Report | None
    after: Report | None

    @property
    def verdicts(self) -> tuple[str, ...]:
        return tuple(each.verdict if each else "absent" for each in (self.before, self.after))

    def __repr__(self) -> str:
        report = self.after or self.before
        assert report is not None
        devices = dict.fromkeys(
            each.ran.device for each in (self.before, self.after) if each and each.ran
        )
        details = [" -> ".join(devices)] * (len(devices) > 1) + list(map(str, report.findings[:1]))
        return "\n  ".join([f"{' -> '.join(self.verdicts)}  {report.subject}", *details])


class Changes(list[Change]):
    def __repr__(self) -> str:
        return "\n".join(map(repr, self)) or "No verdict changed."


def changes(old: Sequence[Report], new: Sequence[Report]) -> Changes:
    # Two sweeps of one back end each are compared whatever the back ends are called.
    by_name = any(len({report.backend_name for report in each}) > 1 for each in (old, new))
    before, after = _by_cell(old, by_name), _by_cell(new, by_name)
    pairs = (Change(before.get(cell), after.get(cell)) for cell in before | after)
    return Changes(each for each in pairs if len(set(each.verdicts)) == 2)


def _by_cell(sweep: Sequence[Report], by_name: bool) -> dict[Any, Report]:
    seen: Counter[Any] = Counter()
    cells = {}
    for report in sweep:
        key = repr(report.case), by_name and report.backend_name, report.options
        seen[key] += 1
        cells[key, seen[key]] = report
    return cells
