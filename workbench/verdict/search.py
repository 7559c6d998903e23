"""Add data while some mutant would still pass, and run the kernel on it."""

from collections.abc import Iterator

import numpy as np

from workbench.numerics import calibration
from workbench.programs.graph import Node
from workbench.programs.mutant import Mutant
from workbench.programs.mutants import ZEROS, mutants
from workbench.programs.primitives import Function
from workbench.programs.values import holds
from workbench.testcases.oracle import Oracle
from workbench.verdict.added_data import would_fail
from workbench.verdict.format_data import format_data, has_formats
from workbench.verdict.observation import Observation
from workbench.verdict.probing import Prober
from workbench.verdict.recipes import RECIPES


class Search(Prober):
    def observations(self) -> Iterator[Observation]:
        """Those on added data that may be evidence against the kernel, for what probes have left."""
        precision, margin = self.precision, calibration.MARGIN
        left = [
            each
            for each in mutants(self.own.program)
            if each.applies(precision) and each not in self.shown and not self._shown_by_own(each)
        ]
        for name, case in format_data(self._base) if has_formats(self.own.case) else ():
            coded = self.oracle(case)
            if holds(self.own.program, coded.case.feeds) and not np.isnan(coded.expected).any():
                yield self.observed(coded, name)
        # What no data shows with a margin may still show without one.
        for least in (margin, 1):
            for name in RECIPES:
                left = [each for each in left if each not in self.shown]
                shows = [each for each in left if self._strength(name, each) >= least]
                if shows and (oracle := self._recipe(name)):
                    self.shown.update(shows)
                    yield self.observed(oracle, name)
            left = [each for each in left if not would_fail(self.own, each, precision, 1)]
        # A slip that no data tells from the reference is none, unless no data tells anything.
        left = [each for each in left if each.kind != "scale" and each.slip != ZEROS]
        self.shown.update(
            each for each in left if not any(self._strength(n, each) for n in RECIPES)
        )
        self.shown -= self._unreached

    @property
    def is_blind(self) -> bool:
        """An output of zeros would pass all the added data."""
        return not any(each.slip == ZEROS for each in self.shown)

    def _shown_by_own(self, mutant: Mutant) -> bool:
        return would_fail(self.own, mutant, self.precision, calibration.MARGIN)

    def _recipe(self, name: str) -> Oracle | None:
        """None if the data does not fit the storage, or has no answer."""

        def make() -> Oracle | None:
            case = RECIPES[name](self._base)
            oracle = self.oracle(case)
            if not holds(self.own.program, oracle.case.feeds):
                return None
            pairs = zip(case.inputs, oracle.case.inputs, strict=True)
            fits = all(np.array_equal(np.isinf(a), np.isinf(b)) for a, b in pairs)
            return oracle if fits and _has_an_answer(oracle) else None

        if not self._is_small:  # one at a time
            self._held = {key: value for key, value in self._held.items() if key in ("base", name)}
        return self._recalled(name, make, held=True)

    def _strength(self, name: str, mutant: Mutant) -> float:
        """The margin with which this data shows the mutant; a half if it only changes the result."""

        def measure() -> float:
            if self._miniature:
                small, twins = self._miniature
                return small._strength(name, twins[mutant])
            oracle = self._recipe(name)
            if oracle is None or not oracle.change(mutant).any():
                return 0
            margins = (calibration.MARGIN, 1)
            return next((m for m in margins if would_fail(oracle, mutant, self.precision, m)), 0.5)

        return self._recalled((name, mutant, self.precision), measure)


def _has_an_answer(oracle: Oracle) -> bool:
    """An infinity is none if it may come from the range of float64, as in `log(1 + exp(x))`."""

    def is_out_of_range(node: Node) -> bool:
        lost = np.isinf(y := oracle.values[node]) | (y == 0)
        for x in node.operands:
            lost = lost & np.isfinite(oracle.values[x]) & (oracle.values[x] != 0)
        return bool(lost.any())

    if np.isnan(oracle.expected).any():
        return False
    inexact = (n for n in oracle.program.live if isinstance(n.op, Function) and n.op.ulps)
    return not (np.isinf(oracle.expected).any() and any(map(is_out_of_range, inexact)))
