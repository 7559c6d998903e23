"""One output beside what was expected of it, with each element graded."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workbench.diagnosis.fitting import Fitter
from workbench.numerics.arrays import Array, index_text, over
from workbench.numerics.formats import Format
from workbench.reports.overview import Tensors
from workbench.tensors.layout import Layout
from workbench.tensors.placement import Placement
from workbench.testcases.case import Case


@dataclass(frozen=True, eq=False)
class Evidence:
    """The budget is finite, and never above the limit."""

    fitter: Fitter
    output: int
    expected: Array
    actual: Array
    error: Array
    budget: Array
    limit: Array
    wrong: Array  # the elements that count against the kernel
    unwritten: Array | None = None

    @property
    def case(self) -> Case:
        return self.fitter.oracle.case

    @property
    def placement(self) -> Placement:
        return self.fitter.oracle.placement

    @property
    def layout(self) -> Layout:
        return self.placement.outputs[self.output]

    @property
    def axes(self) -> tuple[str, ...]:
        return self.case.axis_names(self.expected.shape)

    @property
    def format(self) -> Format | None:
        """None for integers and bools."""
        return self.fitter.oracle.formats[self.output]

    @cached_property
    def input(self) -> Array | None:
        """The first input that has the output's shape."""
        return next((x for x in self.case.inputs if x.shape == self.expected.shape), None)

    def tensors(self) -> Tensors:
        layout, value = self.layout, self.expected
        value = value if self.format else np.nan_to_num(value).astype(layout.dtype)
        arrays = (value, self.actual, self.budget, self.limit)
        return Tensors(*arrays, layout.pack, layout.dtype, self.unwritten, self.input, self.axes)

    def worst_among(self, mask: Array) -> str:
        flat = worst_index(self.error, self.budget, mask)
        budget = f"budget {self.budget.flat[flat]:.2g}"
        return element_text(self.expected, self.actual, flat, budget, self.axes)


def worst_index(error: Array, budget: Array, mask: Array) -> int:
    ratios = np.where(mask, over(error, budget), -1)
    return int(np.where(ratios == ratios.max(), error, -1).argmax())


def element_text(
    expected: Array, actual: Array, flat: int, allowance: str, axes: Sequence[str] = ()
) -> str:
    wanted, got = float(expected.flat[flat]), float(actual.flat[flat])
    digits = next((n for n in range(4, 12) if f"{wanted:.{n}g}" != f"{got:.{n}g}"), 4)
    return (
        f"Worst at {index_text(flat, expected.shape, axes)}: expected {wanted:.{digits}g},"
        f" actual {got:.{digits}g}, {allowance}"
    )
