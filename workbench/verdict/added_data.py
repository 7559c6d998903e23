"""What all added data shares: where it is kept, and how the kernel is run on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Self, TypeVar

from workbench.numerics.arrays import Array
from workbench.numerics.precision import Precision
from workbench.programs.errors import Level
from workbench.programs.mutant import Mutant
from workbench.testcases.case import Case
from workbench.testcases.oracle import Oracle
from workbench.testcases.placement import rounded
from workbench.verdict.miniature import miniature
from workbench.verdict.observation import Observation, admits
from workbench.verdict.recipes import ordinary

Known = TypeVar("Known")
Run = Callable[[Sequence[Case]], Sequence[tuple[Array, ...]]]  # the kernel's outputs for each

_SMALL = 1 << 14  # elements; larger added data is made again, and not kept


def would_fail(
    oracle: Oracle, mutant: Mutant, precision: Precision, margin: float, level: Level = Level.WORST
) -> bool:
    known = oracle.known.setdefault((mutant, precision, level), {})  # by margin
    if margin not in known:
        known[margin] = any(fails and more > margin for more, fails in known.items()) or (
            bool((change := oracle.change(mutant)).any())
            and not admits(oracle, oracle.allowance(precision, level), change / margin)
        )
    return known[margin]


@lru_cache(maxsize=32)
def _memory(*key: Any) -> dict[Any, Any]:
    """The added data for one program and storage, which owes nothing to a case's own."""
    return {}


@dataclass
class AddedData:
    own: Oracle
    precision: Precision
    run: Run
    known: dict[Any, Any] | None = None  # where to keep the data, for a part of a large case
    may_shrink: bool = True

    def __post_init__(self) -> None:
        key = (self.own.program, self.own.placement.formats, self.own.case.strides)
        self._is_small = self.known is not None or self.own.program.largest <= _SMALL
        if self.known is not None:
            self._known = self._held = self.known.setdefault(key, {})
        else:
            # Which data is worth adding is a few numbers, and most of the work.
            self._key, self._known = key, self.own.program.known.setdefault(key[1:], {})
            self._held = _memory(*key) if self._is_small else {}
        self.shown: set[Mutant] = set()  # by added data
        self._unreached: set[Mutant] = set()  # middle terms of sums that are probed only in part

    def _recalled(self, key: Any, make: Callable[[], Known], held: bool = False) -> Known:
        store = self._held if held else self._known
        if key not in store:
            store[key] = make()
        return store[key]

    @property
    def _base(self) -> Case:
        return self._recalled("base", lambda: ordinary(self.own.case), held=True)

    @cached_property
    def _miniature(self) -> tuple[Self, dict[Any, Any]] | None:
        if self._is_small or not self.may_shrink:
            return None
        if "miniature" not in (kept := _memory(*self._key)):
            kept["miniature"] = miniature(self.own, self._base)
        small = kept["miniature"]
        return (replace(self, own=small.oracle, may_shrink=False), small.twins) if small else None

    def oracle(self, case: Case) -> Oracle:
        return Oracle(rounded(case, self.own.placement), self.own.placement)

    def observed(self, oracle: Oracle, data: str) -> Observation:
        return self._observed([oracle], data, is_probe=False)[0]

    def _observed(self, oracles: Sequence[Oracle], data: str, is_probe: bool) -> list[Observation]:
        pairs = zip(oracles, self.run([each.case for each in oracles]), strict=True)
        # An oracle may have been made for another pack.
        return [Observation(x.placed(self.own.placement), y, data, is_probe) for x, y in pairs]

    def lighten(self) -> None:
        for each in self._held.values() if self.known is not None else ():
            if isinstance(each, Oracle):
                each.lighten()
