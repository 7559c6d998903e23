"""An array's rounding error, and the model of a kernel that says what each rounding adds to it."""

from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from workbench.numerics import calibration
from workbench.numerics.arrays import Array
from workbench.numerics.formats import ACCUMULATORS, FLOAT32, FLOATS, FORMATS, Format
from workbench.numerics.precision import Precision

HUGE = 1e60  # beyond every format, while its fourth power is still a number


class Level(Enum):
    """How much of what a precision permits is counted."""

    USUAL = "one pass, and sums in an ordinary order: the budget"
    WORST = "any order, stores between passes, flushed subnormals and overflow: the limit"
    UNSORTED = "as WORST, with the terms of each sum in an ordinary order"
    LEANING = "as WORST, less the part of a sum's error that averages out over the outputs"
    EXACT_SUMS = "as WORST, for data on which no sum rounds"


@dataclass(frozen=True)
class Error:
    """Both broadcast against the value. Variances add, so that depth does not blow them up.

    An infinite bound means that the value may overflow, and NaN that it may be anything.
    """

    variance: Array
    bound: Array

    def __bool__(self) -> bool:
        return self is not EXACT

    def __add__(self, other: "Error") -> "Error":
        if not (self and other):
            return self or other
        return Error(self.variance + other.variance, self.bound + other.bound)

    def unless(self, is_exact: Array) -> "Error":
        return Error(np.where(is_exact, 0, self.variance), np.where(is_exact, 0, self.bound))

    def tightened(self) -> "Error":
        """Bounds add up as if every error were at its largest, which many never are at once."""
        if not self:
            return self
        tight = np.fmin(calibration.SIGMAS * np.sqrt(self.variance), HUGE)
        bound = np.minimum(self.bound, tight)
        if not self.bound.max() < np.inf:
            bound = np.where(self.bound < np.inf, bound, self.bound)
        return Error(np.fmin(self.variance, bound * bound), bound)


EXACT = Error(np.zeros(()), np.zeros(()))


def within(bound: Any) -> Error:
    """An error that is anywhere up to this size."""
    return Error(bound * bound / 3, bound)


@dataclass(frozen=True)
class Model:
    precision: Precision
    level: Level
    is_wide: bool = False  # for what stays in float32

    @property
    def is_usual(self) -> bool:
        return self.level is Level.USUAL

    @property
    def arithmetic(self) -> Format:
        return FLOAT32 if self.is_wide else self.precision.arithmetic

    @property
    def accumulator(self) -> Format:
        return ACCUMULATORS[self.precision.accumulator]

    @property
    def operands(self) -> Format | None:
        return FLOATS.get(self.precision.operands or "")

    @property
    def intermediates(self) -> Format:
        return FORMATS.get(self.precision.intermediates or "", self.precision.format)

    @property
    def staging(self) -> Format | None:
        """The format of a store between passes, if that is counted and loses anything."""
        loses = self.intermediates.epsilon > self.arithmetic.epsilon
        return self.intermediates if loses and not (self.is_usual or self.is_wide) else None

    @property
    def may_spill(self) -> bool:
        """A store between passes may round unasked, but overflows only if it is declared."""
        return self.precision.intermediates is not None

    @property
    def ulps(self) -> float:
        """What one rounding costs."""
        return 1.0 if self.precision.rounding == "truncate" else 0.5

    def narrowed(self, value: Array, error: Error, format: Format, overflows: bool = True) -> Error:
        """After a store. A value that is certain and fits stays exact."""
        with_store = self.rounded(value, error, format, self.ulps, overflows)
        certain = error.bound == 0
        if not certain.any():
            return with_store
        fits = certain & (format.round(value) == value)
        return EXACT if fits.all() else with_store.unless(fits)

    def rounded(
        self,
        value: Array,
        error: Error,
        format: Format,
        ulps: float,
        overflows: bool = True,
        times: float = 1,
    ) -> Error:
        """After an operation that is off by `ulps`, or at worst `times` that. Zero and infinity stay."""
        size = np.abs(value)
        reach = size + error.bound
        own, peak = format.ulp(reach, ulps), size.max()
        if not (reach.min() > 0 and peak < np.inf):
            own = np.where((reach > 0) & (size < np.inf), own, 0)
        if overflows and not self.is_usual and not peak <= format.largest / 2:
            may_overflow = np.fmin(reach, 2 * size) > format.largest
            own = np.where(may_overflow & (size < np.inf), np.inf, own)
        return error + Error(own * own / 3, own if times == 1 else own * times)

    def flushed(self, value: Array, error: Error, format: Format) -> Error:
        """A device may turn a subnormal into zero."""
        if self.is_usual and not format.flushes(self.precision.rounding):
            return error
        size = np.abs(value)
        is_tiny = size - error.bound < format.smallest_normal
        if is_tiny.any():
            is_tiny = is_tiny & (size + error.bound > 0)
        if not is_tiny.any():
            return error
        # The error is then the value itself: in place of the error so far, and not on top of it.
        lost = np.where(is_tiny, size, 0)
        variance = np.fmin(lost, format.smallest_normal) ** 2 / 3
        return Error(np.maximum(error.variance, variance), np.maximum(error.bound, lost))

    def computed(self, value: Array, error: Error, flushes: bool = True) -> Error:
        """After one addition or multiplication, and any store of its result."""
        if self.is_usual:
            return self.narrowed(value, error, self.arithmetic)
        error = self.rounded(value, error, self.arithmetic, self.ulps, times=calibration.ROUNDINGS)
        return self.staged(value, error, flushes)

    def staged(self, value: Array, error: Error, flushes: bool = True) -> Error:
        # A store that rounds to nearest averages out. The last one is still counted.
        if self.staging and (self.level is not Level.LEANING or self.ulps > 0.5):
            error = self.rounded(
                value, error, self.staging, self.ulps, self.may_spill, calibration.ROUNDINGS
            )
        format = self.staging or self.arithmetic
        return self.flushed(value, error, format) if flushes else error
