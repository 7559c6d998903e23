"""The one type that references compute with: a value, its budget and its limit.

The budget is what rounding normally costs; the limit is what no correct kernel exceeds. An infinite
limit means that nothing can be promised: a NaN came in, or a value on the way may have overflowed.
docs/verdicts.md has the mathematics.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from workbench.numerics.arrays import Array, Shape
from workbench.numerics.formats import FLOAT16, FLOAT32, Format

NO_ERROR: Array = np.zeros(())
# The relative error of a usual fast approximation. Vulkan allows its sin and cos this much, and
# x86's reciprocal square root estimate needs three quarters of it.
CHEAP = 2.0**-11
HALF_ULPS = 4  # no function needs more: OpenCL's bounds for half are tighter than those for float


@dataclass(frozen=True)
class Arithmetic:
    """What is known of how a kernel computes."""

    format: Format = FLOAT32
    staging: Format | None = None  # the format of intermediate stores, if it may make any
    transform: Literal["none", "small", "any"] = "none"  # the Winograd tiles that it may use
    # "value" skips the bounds; "emulate" also rounds to `format` after every operation.
    mode: Literal["bounds", "value", "emulate"] = "bounds"
    # Without bounds, it is told of each sum: how far its accumulators may reach, and its terms.
    watch: Callable[[Array, int], None] | None = None


@dataclass(frozen=True, eq=False)
class Bounded:
    """`budget` and `limit` have the shape of `value`, or are NO_ERROR."""

    value: Array
    arithmetic: Arithmetic
    budget: Array = field(default_factory=lambda: NO_ERROR)
    limit: Array = field(default_factory=lambda: NO_ERROR)

    __array_ufunc__ = None  # so that `array * bounded` comes to __rmul__

    @classmethod
    def loaded(cls, values: Array, stored_as: Format | None, arithmetic: Arithmetic) -> Bounded:
        """An input. A device may flush its subnormals, and may do anything with its NaNs."""
        value = values.astype(np.float64)
        if stored_as is None or arithmetic.mode != "bounds":
            return cls(value, arithmetic)
        size = np.abs(value)
        limit = np.where(size >= stored_as.smallest_normal, 0, np.where(size == size, size, np.inf))
        if not limit.any():
            return cls(value, arithmetic)
        return cls(value, arithmetic, np.zeros_like(value), limit)

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def is_exact(self) -> bool:
        return self.limit is NO_ERROR

    def constant(self, values: Any) -> Bounded:
        """A float parameter. It is given in float32, and a kernel may narrow it further."""
        value = np.asarray(values, np.float32).astype(np.float64)
        kind = self.arithmetic
        if kind.mode != "bounds":
            return computed(value, kind)
        budget = np.nan_to_num(np.abs(kind.format.round(value) - value), nan=0, posinf=np.inf)
        staging = kind.staging or kind.format
        narrowed = (staging.round(value) != value) & (np.abs(value) <= staging.largest)
        limit = np.maximum(budget, np.where(narrowed, staging.ulp(value), 0))
        return Bounded(value, kind, budget, limit) if limit.any() else Bounded(value, kind)

    def coefficient(self, values: Any) -> Bounded:
        """A number that the kernel works out for itself, such as 1 / count, and so rounds."""
        return computed(np.asarray(values, np.float64), self.arithmetic)

    def move(self, rearrange: Callable[[Array], Array]) -> Bounded:
        """Index, reshape, transpose, repeat or pad with zeros: exact."""
        return joined(rearrange, self)

    def __getitem__(self, index: Any) -> Bounded:
        return self.move(lambda array: array[index])

    def reshape(self, *shape: int) -> Bounded:
        return self.move(lambda array: array.reshape(shape))

    def transpose(self, *axes: int) -> Bounded:
        return self.move(lambda array: array.transpose(axes))

    def pad(self, widths: list[tuple[int, int]], value: float = 0.0) -> Bounded:
        if not np.any(widths):
            return self
        return joined(
            lambda array, fill: np.pad(array, widths, constant_values=fill),
            self,
            self.constant(value),
        )

    def loosened(self, budget: Any = 0.0, limit: Any = 0.0) -> Bounded:
        if self.arithmetic.mode != "bounds":
            return self
        zeros = np.zeros(self.shape)
        return replace(self, budget=self.budget + budget + zeros, limit=self.limit + limit + zeros)

    def staged(self) -> Bounded:
        """A point at which a kernel of several passes may store and load again."""
        staging = self.arithmetic.staging
        if staging is None or self.arithmetic.mode != "bounds":
            return self
        return self.loosened(limit=_store_limit(np.abs(self.value) + self.limit, staging))

    def stored(self, format: Format, rounding: str | None) -> Bounded:
        """The final store. What was only moved, and fits, stays exact."""
        size = np.abs(self.value)
        budget = format.ulp(size + self.budget) * (1 if rounding == "truncate" else 0.5)
        reach = size + self.limit
        flushed = np.where(size - self.limit < format.smallest_normal, format.smallest_normal, 0)
        limit = np.maximum(format.ulp(reach), flushed)
        if format.flushes(rounding):
            budget = np.maximum(budget, flushed)
        certain = self.limit == 0
        if certain.any():
            inexact = ~certain | (format.round(self.value, rounding) != self.value)
            budget, limit = np.where(inexact, budget, 0), np.where(inexact, limit, 0)
        return self.loosened(budget, limit)

    def __neg__(self) -> Bounded:
        return replace(self, value=-self.value)

    def __abs__(self) -> Bounded:
        return replace(self, value=np.abs(self.value))

    def __add__(self, other: Any) -> Bounded:
        a, b = lifted(self, other)
        return computed(a.value + b.value, a.arithmetic, a.budget + b.budget, a.limit + b.limit)

    def __sub__(self, other: Any) -> Bounded:
        return self + -other

    def __rsub__(self, other: Any) -> Bounded:
        return -self + other

    def __mul__(self, other: Any) -> Bounded:
        a, b = lifted(self, other)
        if a.is_exact and b.is_exact:
            return computed(a.value * b.value, a.arithmetic)
        size_a, size_b = np.abs(a.value), np.abs(b.value)
        budget = size_a * b.budget + a.budget * (size_b + b.budget)
        limit = size_a * b.limit + a.limit * (size_b + b.limit)
        return computed(a.value * b.value, a.arithmetic, budget, limit)

    def __truediv__(self, other: Any) -> Bounded:
        a, b = lifted(self, other)
        quotient = apply(np.divide, a, b, ulps=2.5)
        if b.is_exact:
            return quotient
        return quotient.loosened(limit=np.where(np.abs(b.value) <= b.limit, np.inf, 0))

    def __rtruediv__(self, other: Any) -> Bounded:
        return self.constant(other) / self

    __radd__ = __add__
    __rmul__ = __mul__


def lifted(*operands: Any) -> list[Bounded]:
    """Plain numbers among the operands become constants."""
    first = next(operand for operand in operands if isinstance(operand, Bounded))
    return [x if isinstance(x, Bounded) else first.constant(x) for x in operands]


def joined(rearrange: Callable[..., Array], *operands: Bounded) -> Bounded:
    """Concatenate, select or otherwise move elements of several operands: exact."""
    value, arithmetic = rearrange(*(x.value for x in operands)), operands[0].arithmetic
    if all(x.is_exact for x in operands):
        return Bounded(value, arithmetic)
    budget = rearrange(*(np.broadcast_to(x.budget, x.shape) for x in operands))
    limit = rearrange(*(np.broadcast_to(x.limit, x.shape) for x in operands))
    return Bounded(value, arithmetic, budget, limit)


def computed(
    value: Array, arithmetic: Arithmetic, budget: Any = NO_ERROR, limit: Any = NO_ERROR
) -> Bounded:
    """The result of one addition or multiplication, given the error that came in."""
    format = arithmetic.format
    if arithmetic.mode == "value":
        return Bounded(value, arithmetic)
    if arithmetic.mode == "emulate":
        return Bounded(format.round(value).astype(np.float64), arithmetic)
    size = np.abs(value)
    fits = (budget == 0) & (format.round(value) == value)
    budget = budget + np.where(fits, 0, format.ulp(size + budget) / 2)
    return Bounded(value, arithmetic, budget, limit + _store_limit(size + limit, format))


def step(function: Callable[..., Array], *operands: Any) -> Bounded:
    """A function that does not round: a comparison, a maximum, a floor, integer arithmetic.

    Within an operand's error of an edge, the values on both sides of the edge are right.
    """
    xs = lifted(*operands)
    value = np.asarray(function(*(x.value for x in xs)), np.float64)
    if all(x.is_exact for x in xs):
        return Bounded(value, xs[0].arithmetic)
    budget = _spread(function, xs, value, [x.budget for x in xs])
    limit = _spread(function, xs, value, [x.limit for x in xs])
    return Bounded(value, xs[0].arithmetic, budget, limit)


def apply(
    function: Callable[..., Array],
    *operands: Any,
    ulps: float,
    floor: Any = 0.0,
    cheap: bool = False,
) -> Bounded:
    """A pointwise function that OpenCL allows `ulps` of error.

    Usual formulas hold their error in ulps of `floor` where the result is smaller than that.
    `cheap` says that engines ship fast approximations of it, which the limit admits.
    """
    xs = lifted(*operands)
    arithmetic = xs[0].arithmetic
    value, format = np.asarray(function(*(x.value for x in xs)), np.float64), arithmetic.format
    if arithmetic.mode != "bounds":
        return computed(value, arithmetic)
    limits = [x.limit for x in xs]
    if cheap:  # range reduction rounds the argument
        nudges = (np.nan_to_num(np.abs(x.value), posinf=0) * format.epsilon for x in xs)
        limits = [limit + nudge for limit, nudge in zip(limits, nudges, strict=True)]
    budget = _spread(function, xs, value, [x.budget for x in xs])
    limit = _spread(function, xs, value, limits)
    ulps = min(ulps, HALF_ULPS) if format == FLOAT16 else ulps
    size = np.maximum(np.abs(value), floor)
    budget = budget + ulps * format.ulp(size + budget)
    limit = limit + 2 * ulps * format.ulp(size + limit) + cheap * CHEAP * size
    limit = limit + _store_limit(np.abs(value) + limit, format)
    return Bounded(value, arithmetic, budget, limit)


def _spread(
    function: Callable[..., Array], xs: list[Bounded], value: Array, errors: list[Array]
) -> Array:
    """How far the result moves while each operand stays within its error."""
    moving = [bool(np.any(error)) for error in errors]
    spread = np.zeros(value.shape)
    if not any(moving):
        return spread
    # Midpoints catch a turn or a narrow step; with several operands the corners must do.
    reach = (-1, -0.5, 0.5, 1) if sum(moving) == 1 else (-1, 1)
    for shifts in itertools.product(*(reach if moves else (0,) for moves in moving)):
        shifted = (
            np.where(error == 0, x.value, x.value + shift * error) if shift else x.value
            for x, shift, error in zip(xs, shifts, errors, strict=True)
        )
        spread = np.fmax(spread, np.abs(function(*shifted) - value))
    for error in errors:
        spread = np.where(np.isfinite(error), spread, np.inf)
    return spread


def _store_limit(size: Array, format: Format) -> Array:
    """A whole ulp, since a device may round towards zero; more where it may flush or overflow."""
    ulp = np.where(size < format.smallest_normal, format.smallest_normal, format.ulp(size))
    return np.where(size <= format.largest, ulp, np.inf)
