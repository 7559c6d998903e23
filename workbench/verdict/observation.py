"""What a kernel gave on one set of data, and the tests of whether an arithmetic explains it."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from workbench.diagnosis.evidence import Evidence
from workbench.diagnosis.fitting import Fitter
from workbench.numerics import calibration
from workbench.numerics.arrays import Array, over
from workbench.numerics.precision import Precision
from workbench.programs.errors import Level
from workbench.programs.mutants import mutants
from workbench.testcases.oracle import Allowance, Oracle, flat

_SLIGHTEST = 2.0**-8  # a relative error; under it, the other tests are as sharp as a fit


def rms(values: Array) -> float:
    sizes = np.fmin(np.abs(values), 1e100)
    return math.sqrt((sizes * sizes).sum() / sizes.size) if values.size else 0.0


def in_deviations(error: Array, allowance: Allowance) -> Array:
    """For the elements that have noise, and are not open."""
    counts = allowance.weights > 0
    return error[counts] / allowance.deviation[counts]


def admits(oracle: Oracle, allowance: Allowance, error: Array) -> bool:
    """Each element is within its bound; and each channel, and the whole, within its noise."""
    size = np.abs(error)
    if (size > allowance.bound).any():
        return False
    with np.errstate(all="ignore"):
        scaled = np.fmax(size * allowance.weights, 0)  # an open element's error may be infinite
    if not scaled.max() > calibration.RMS:
        return True
    squares, counts = scaled * scaled, allowance.weights > 0
    groups = [(squares[None], counts[None])]
    for values, counted in zip(oracle.split(squares), oracle.split(counts), strict=True):
        groups.append((values.reshape(len(values), -1), counted.reshape(len(values), -1)))
    for values, counted in groups:
        sizes = np.maximum(counted.sum(1), 1)
        independent = np.clip(oracle.independent / len(values), 1, sizes)
        # The worst of several groups is worse than a single one.
        spread = calibration.RMS_OF_FEW * (1 + (len(values) > 1) / 2) / np.sqrt(independent)
        if (np.sqrt(values.sum(1) / sizes) > calibration.RMS + spread).any():
            return False
    return True


@dataclass(frozen=True, eq=False)
class Observation:
    oracle: Oracle
    outputs: tuple[Array, ...]
    data: str = ""  # what it is, if it was added
    is_probe: bool = False
    _within: dict[Any, bool] = field(default_factory=dict, init=False)

    @cached_property
    def actual(self) -> Array:
        return flat(self.outputs).astype(np.float64)

    @cached_property
    def error(self) -> Array:
        return self.oracle.error(self.actual)

    @cached_property
    def _comparable(self) -> tuple[Array, Array]:
        """The size of the error, and of as much of the answer as can be stored."""
        size = np.minimum(np.abs(self.oracle.expected), self.oracle.largest)
        if size.max() < self.oracle.largest:
            return np.fmin(np.abs(self.error), 1e100), size
        counts = ~np.isnan(size) & (np.isfinite(self.oracle.expected) | (self.error != 0))
        return np.where(counts, np.fmin(np.abs(self.error), 1e100), 0), np.where(counts, size, 0)

    @cached_property
    def relative_error(self) -> float:
        return float(over(*map(np.array, map(rms, self._comparable))))

    @cached_property
    def is_gross(self) -> bool:
        """The error is more than a few percent: of the whole, of a channel or of an element."""
        error, size = self._comparable
        gross = calibration.GROSS
        if self.relative_error > gross:
            return True
        for errors, sizes in zip(*map(self.oracle.split, (error, size)), strict=True):
            typical = max(
                rms(sizes), rms(size)
            )  # a weight's gradient is far larger than an input's
            lost, whole = (np.mean(x.reshape(len(x), -1) ** 2, 1) for x in (errors, sizes))
            is_long = errors[0].size >= calibration.MANY
            if (errors > 5 * gross * np.maximum(sizes, typical)).any() or (
                is_long and (lost > (2 * gross) ** 2 * np.maximum(whole, typical**2)).any()
            ):
                return True
        return False

    def apart_from(self, elements: Array) -> "Observation":
        """As if those were right."""
        outputs = self.oracle.split(np.where(elements, self.oracle.expected, self.actual))
        return replace(self, outputs=tuple(outputs)) if elements.any() else self

    def is_gross_beyond(self, declared: Precision) -> bool:
        """It is gross even without the elements that this precision may lose altogether."""
        limit, size = self.oracle.allowance(declared).bound, self._comparable[1]
        is_wide = (limit > np.maximum(size, rms(size))) & ~(np.abs(self.error) > limit)
        return self.apart_from(is_wide).is_gross

    def is_within(self, precision: Precision, level: Level = Level.WORST) -> bool:
        if (key := (precision, level)) not in self._within:
            self._within[key] = admits(self.oracle, self.oracle.allowance(*key), self.error)
        return self._within[key]

    def is_explained_by(self, precision: Precision, level: Level = Level.WORST) -> bool:
        is_within = self.is_within(precision, Level.USUAL) or self.is_within(precision, level)
        return is_within and not self.leans(precision)

    def leans(self, precision: Precision) -> bool:
        """The error follows a mutant further than noise can, since noise averages out."""
        fewest = calibration.MANY
        if not _SLIGHTEST < self.relative_error < np.inf or self.oracle.independent < fewest:
            return False
        allowance = self.oracle.allowance(precision)
        errors = in_deviations(self.error, allowance)
        steady = in_deviations(self.oracle.allowance(precision, Level.LEANING).deviation, allowance)
        copies = max(min(errors.size, 4096) / self.oracle.independent, 1)
        for mutant in (each for each in mutants(self.oracle.program) if each.says):
            slip = in_deviations(self.oracle.change(mutant), allowance)
            with np.errstate(all="ignore"):
                energy, lean = slip @ slip, slip @ errors
                amount = lean / energy
                chance = np.sqrt(copies * np.sum((slip * (errors - amount * slip)) ** 2))
                allowed = calibration.SIGMAS * chance + calibration.RMS * np.abs(slip) @ steady
                is_spread = energy**2 > fewest * np.sum(slip**4)
            if is_spread and abs(lean) > allowed and (mutant.kind == "scale" or abs(amount) > 0.5):
                return True
        return False

    def budget(self, precision: Precision) -> Array:
        """Finite: where a result is open, a difference of a few percent is worth no remark."""
        usual, worst = (
            self.oracle.allowance(precision, n).bound for n in (Level.USUAL, Level.WORST)
        )
        return np.minimum(
            np.where(usual < np.inf, usual, calibration.GROSS * self._comparable[1]), worst
        )

    def wrong(self, precision: Precision, level: Level = Level.WORST) -> Array:
        """The elements that count against the kernel, once it is known that some do."""
        allowance, error = self.oracle.allowance(precision, level), np.abs(self.error)
        budget = self.oracle.allowance(precision, Level.USUAL)
        bounds = (allowance.bound, budget.bound, calibration.RMS * budget.deviation, 0)
        masks = ((error > bound) & (allowance.bound < np.inf) for bound in bounds)
        return next((mask for mask in masks if mask.any()), error > 0)

    def fitter(self, precision: Precision, level: Level = Level.WORST) -> Fitter:
        return Fitter(self.oracle, precision, self.actual, self.wrong(precision, level))

    def evidence(
        self, precision: Precision, unwritten: tuple[Array, ...] = (), level: Level = Level.WORST
    ) -> list[Evidence]:
        oracle, fitter = self.oracle, self.fitter(precision, level)
        limit = oracle.allowance(precision, level).bound
        budget = self.budget(precision)
        arrays = map(oracle.split, (oracle.expected, np.abs(self.error), budget, limit, fitter.bad))
        found = []
        for i, (expected, error, usual, worst, wrong) in enumerate(zip(*arrays, strict=True)):
            y = self.outputs[i]
            y = y.astype(np.float64) if oracle.formats[i] and y.dtype.kind != "f" else y
            left = unwritten[i] if unwritten and unwritten[i].any() else None
            wrong = wrong if left is None else (error > worst) | left
            found.append(Evidence(fitter, i, expected, y, error, usual, worst, wrong, left))
        return found
