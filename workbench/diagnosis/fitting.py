"""Fit an error to each mutant's change. A fit sees a slip that noise hides in every single element."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workbench.numerics.arrays import Array, error_of
from workbench.numerics.precision import Precision
from workbench.programs.errors import Level
from workbench.programs.graph import Node, term_rows
from workbench.programs.mutant import Mutant
from workbench.programs.primitives import Reduce
from workbench.reports.report import Finding
from workbench.testcases.oracle import Oracle

_SHARE = 0.95  # of the elements must agree with a mutant
_BETTER = 3  # times nearer to the mutant than to the reference
_STEPS = 12


@dataclass(frozen=True)
class Fit:
    mutant: Mutant
    amount: float
    miss: float  # what is left of the error, in slacks

    @property
    def finding(self) -> Finding:
        mutant = self.mutant
        slip = mutant.says(self.amount) if mutant.says else mutant.slip
        return Finding(mutant.kind or "mismatch", f"{slip}. {mutant.advice}".strip())


@dataclass(frozen=True, eq=False)
class Fitter:
    """`actual` and `bad` cover all the outputs, end to end."""

    oracle: Oracle
    precision: Precision
    actual: Array
    bad: Array
    other: "Fitter | None" = None  # the same kernel on other data, which a slip must fit too

    @cached_property
    def slack(self) -> Array:
        """How far a kernel with a slip may be from its mutant, whose own noise is not known."""
        budget = self.oracle.allowance(self.precision, Level.USUAL).bound
        known = np.isfinite(budget)
        typical = np.median(budget[known]) if known.any() else 0
        stores = self.oracle.allowance(self.precision, Level.EXACT_SUMS)  # as an eager kernel makes
        budget = np.fmax(budget, np.where(stores.bound < np.inf, stores.deviation, 0))
        return 2 * np.maximum(budget, typical) + np.finfo(np.float32).tiny

    def best(self, suspects: Iterable[Mutant]) -> Fit | None:
        """Of slips that fit about as well, the first that needs no amount fitted."""
        with np.errstate(all="ignore"):
            fits = [fit for each in suspects if not each.is_rough and (fit := self._fit(each))]
        least = min((fit.miss for fit in fits), default=0)
        fits.sort(key=lambda fit: fit.amount != 1)
        return next((fit for fit in fits if fit.miss <= 1.5 * least + 0.05), None)

    def alike(self, suspects: Iterable[Mutant]) -> Fit | None:
        """A slip that lives on rounding or overflow: it is wrong in the same places, by about as much."""
        error = np.abs(self.oracle.error(self.actual))
        rms = np.sqrt(np.nanmean(np.fmin(self.oracle.expected**2, 1e100)))
        for mutant in (each for each in suspects if each.is_rough):
            theirs = np.abs(self.oracle.error(self.oracle.mutated(mutant)))
            wrong = theirs > 2 * self.slack
            both = wrong & self.bad
            if both.sum() >= max(wrong.sum() / 2, self.bad.sum() / 4, 1):
                ours, its = np.median(error[both]), np.median(theirs[both])
                if its / mutant.within < ours < its * mutant.within or (
                    ours == np.inf and its > rms
                ):
                    return Fit(mutant, 1, 0)
        return None

    def matches(self, candidate: Array, among: Array | None = None) -> float | None:
        """What the candidate leaves of the error, if it agrees where the reference does not."""
        expected, bad = self.oracle.expected, self.bad
        change = np.nan_to_num(np.abs(candidate - expected), nan=0, posinf=0)
        format = max(filter(None, self.oracle.formats), key=lambda f: f.epsilon, default=None)
        misses = error_of(candidate, self.actual)
        shares = misses / (self.slack + change * max(4 * format.epsilon if format else 0, 1e-3))
        agrees = ~(shares > 1)
        if agrees[bad].mean() < _SHARE or agrees[... if among is None else among].mean() < _SHARE:
            return None
        if not _BETTER * np.median(misses[bad]) < np.median(error_of(expected, self.actual)[bad]):
            return None
        return float(np.sqrt(np.mean(np.fmin(shares, 2) ** 2)))

    def allows(self, mutant: Mutant, amount: float) -> bool:
        """Loosely, since the amount was fitted to other data."""
        candidate = self.oracle.mutated(mutant, amount)
        change = np.nan_to_num(np.abs(candidate - self.oracle.expected), nan=0, posinf=0)
        return bool(
            np.mean(error_of(candidate, self.actual) > 2 * self.slack + change / 4) < 1 - _SHARE
        )

    def by_channel(self) -> Array:
        """The reference with the gain and the offset that suit each channel best."""
        parts = []
        pairs = zip(*map(self.oracle.split, (self.oracle.expected, self.actual)), strict=True)
        for expected, actual in pairs:
            x, y = (each.reshape(len(each), -1) for each in (expected, actual))
            centred = x - x.mean(1, keepdims=True)
            gain = np.nan_to_num((centred * y).sum(1) / (centred * centred).sum(1))
            parts.append(y.mean(1, keepdims=True) + gain[:, None] * centred)
        return np.concatenate(parts, axis=None)

    def by_row(self) -> Array | None:
        """The reference with the values that suit each row best, for sums that whole rows share."""
        oracle, sums = self.oracle, self.oracle.program.sums
        shared = (isinstance(n.op, Reduce) and n.operands[0].size == self.bad.size for n in sums)
        if not (sums and all(shared) and np.isfinite(self.actual - oracle.expected).all()):
            return None
        rows = term_rows(sums[0], np.arange(self.bad.size).reshape(sums[0].operands[0].shape))

        def nudged(node: Node) -> Array:
            step = 1e-6 * (np.abs(oracle.values[node]).max() or 1)
            moved = oracle.mutated(Mutant(node, None, "", lambda values: values[node] + step))
            return np.nan_to_num(moved - oracle.expected, posinf=0, neginf=0)[rows]

        ways = np.stack([nudged(node) for node in sums], -1)
        ways /= np.linalg.norm(ways, axis=1, keepdims=True) + np.finfo(float).tiny
        amounts = np.linalg.pinv(ways, 1e-4) @ (self.actual - oracle.expected)[rows][..., None]
        fitted = oracle.expected.copy()
        fitted[rows] += (ways @ amounts)[..., 0]
        return fitted

    def _fit(self, mutant: Mutant) -> Fit | None:
        whole = self.oracle.mutated(mutant)
        fits = [(self.matches(whole), 1.0)]
        if mutant.says and np.isfinite(self.actual[self.bad]).sum() > 2:
            amount, candidate = self._refined(mutant, whole)
            if (
                amount != 1
                and mutant.is_likely(amount)
                and (miss := self.matches(candidate)) is not None
            ):
                fits.append((1.25 * miss, amount))
        found = (
            Fit(mutant, amount, miss)
            for miss, amount in fits
            if miss is not None and (self.other is None or self.other.allows(mutant, amount))
        )
        return min(found, key=lambda fit: fit.miss, default=None)

    def _refined(self, mutant: Mutant, candidate: Array) -> tuple[float, Array]:
        """The amount that fits best, by secants from none and a whole one."""
        (before, earlier), amount = (0.0, self.oracle.expected), 1.0
        for step in range(_STEPS):
            slope = (candidate - earlier) / (amount - before) / self.slack
            rest = (self.actual - (candidate if step else earlier)) / self.slack
            slope, rest = (np.where(np.isfinite(slope + rest), each, 0) for each in (slope, rest))
            move = float(slope @ rest / (slope @ slope))
            is_hopeless = not step and move * (slope @ rest) < rest @ rest / 4
            if not np.isfinite(move) or is_hopeless or (step and abs(move) < 1e-6 * abs(amount)):
                break
            before, earlier, amount = amount, candidate, move + (amount if step else 0)
            candidate = self.oracle.mutated(mutant, amount)
            for _ in range(_STEPS):  # too far: a variance has turned negative, say
                if np.isnan(candidate).sum() <= np.isnan(earlier).sum():
                    break
                amount = (amount + before) / 2
                candidate = self.oracle.mutated(mutant, amount)
        return amount, candidate
