"""Run the probes of a maximum or a minimum. A position that is left out shows only when it should win."""

from collections.abc import Callable, Sequence

import numpy as np

from workbench.diagnosis.evidence import Evidence
from workbench.layers.probes import Contest
from workbench.reports.report import Finding
from workbench.testcases.case import Case

_WRONG_START = Finding(
    "formula",
    "where every input loses to zero, the result is zero or next to it. Start the maximum at −∞ (a"
    " minimum at +∞), and pad with that too.",
)


def first_lost(
    contest: Contest, graded: Callable[[Case], Evidence]
) -> tuple[Evidence, Finding | None] | None:
    """The first probe that is over its limit, and why if that is known."""

    def lost(winners: Sequence[int]) -> Evidence | None:
        evidence = graded(contest.make(winners))
        return evidence if evidence.over_limit.any() else None

    if level := lost(()):
        is_zero = (np.abs(level.actual) < 1e-3 * np.abs(level.expected))[level.over_limit].all()
        return level, _WRONG_START if is_zero else None
    for first in range(0, len(contest.positions), contest.rows):
        winners = contest.positions[first : first + contest.rows]
        if together := lost(winners):
            for position in winners:
                if alone := lost([position]):
                    return alone, _dropped(contest, position)
            return together, None
    return None


def _dropped(contest: Contest, position: int) -> Finding:
    index = np.unravel_index(position, contest.shape)
    where = ", ".join(f"{axis}={i}" for axis, i in zip(contest.axes, index, strict=True))
    return Finding(
        "term",
        f"the element at {where} is missed when it should win. Check the bounds and the start of"
        " the loop over it.",
    )
