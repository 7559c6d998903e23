"""One output beside what was expected of it, with each element graded."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workbench.layers.bounded import CHEAP, Arithmetic
from workbench.numerics.arrays import Array, index_text
from workbench.numerics.formats import Format
from workbench.reports.overview import Tensors, error_of, over
from workbench.reports.report import Finding
from workbench.tensors.layout import Layout
from workbench.testcases.case import Case
from workbench.testcases.evaluate import Expectation
from workbench.testcases.placement import Placement

_STORES = 4  # roundings that may all lean the same way


@dataclass(frozen=True, eq=False)
class Evidence:
    case: Case  # rounded to storage
    placement: Placement
    arithmetic: Arithmetic
    output: int
    expectation: Expectation
    actual: Array
    unwritten: Array | None = None

    @property
    def layout(self) -> Layout:
        return self.placement.outputs[self.output]

    @property
    def expected(self) -> Array:
        return self.expectation.value

    @property
    def input(self) -> Array | None:
        """The first input that has the output's shape."""
        return next((x for x in self.case.inputs if x.shape == self.expected.shape), None)

    @cached_property
    def error(self) -> Array:
        return error_of(self.expected, self.actual)

    @cached_property
    def over_budget(self) -> Array:
        beyond = self.error > self.expectation.budget
        return beyond if self.unwritten is None else beyond | self.unwritten

    @cached_property
    def too_large(self) -> Array:
        """The answer is finite, but does not fit the storage format."""
        format = self.expectation.format
        size = np.abs(self.expected)
        return (size > (format.largest if format else np.inf)) & (size < np.inf)

    @cached_property
    def over_limit(self) -> Array:
        limit, format = self.expectation.limit, self.expectation.format
        beyond = self.error > limit
        if format and beyond.any():
            # At the top of the range, a store may give infinity or saturate.
            outward = np.where(self.expected < 0, -self.actual, self.actual)
            beyond &= ~((outward == np.inf) & (np.abs(self.expected) + limit > format.largest))
            beyond &= ~((outward >= format.largest / 2) & self.too_large)
        return beyond if self.unwritten is None else beyond | self.unwritten

    def tensors(self) -> Tensors:
        layout, e = self.layout, self.expectation
        value = e.value if e.format else e.value.astype(layout.dtype)
        return Tensors(
            value,
            self.actual,
            e.budget,
            e.limit,
            layout.pack,
            layout.dtype,
            self.unwritten,
            self.input,
        )

    def worst_among(self, mask: Array) -> str:
        budget = self.expectation.budget
        flat = worst_index(self.error, budget, mask)
        return element_text(self.expected, self.actual, flat, f"budget {budget.flat[flat]:.2g}")


def worst_index(error: Array, budget: Array, mask: Array) -> int:
    ratios = np.where(mask, over(error, budget), -1)
    return int(np.where(ratios == ratios.max(), error, -1).argmax())


def element_text(expected: Array, actual: Array, flat: int, allowance: str) -> str:
    wanted, got = float(expected.flat[flat]), float(actual.flat[flat])
    digits = next((n for n in range(4, 12) if f"{wanted:.{n}g}" != f"{got:.{n}g}"), 4)
    return (
        f"Worst at {index_text(flat, expected.shape)}: expected {wanted:.{digits}g},"
        f" actual {got:.{digits}g}, {allowance}"
    )


def fitted_gain(expected: Array, actual: Array) -> tuple[float, float]:
    """Σ actual·y / Σ y², and the relative size of what that leaves unexplained."""
    with np.errstate(all="ignore"):
        energy = np.vdot(expected, expected)
        gain = np.vdot(actual, expected) / energy
        return float(gain), float(np.linalg.norm(actual - gain * expected) / np.sqrt(energy))


def wrong_gain(expected: Array, actual: Array, format: Format, bias: float = 0.0) -> float | None:
    """The gain, if it is further from 1 than biased stores, cheap functions and noise explain."""
    gain, residual = fitted_gain(expected, actual)
    allowed = bias + (_STORES + 1) * format.roundoff + 2 * CHEAP + 2 * residual
    return gain if abs(gain - 1) > allowed else None


def scale_finding(gain: float) -> Finding:
    return Finding(
        "scale",
        f"actual ÷ expected is {gain:.4g} throughout. Check the constants, the divisor and any"
        " quantisation scale.",
    )
