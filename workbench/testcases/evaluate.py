"""Run a case's reference: for the values alone, or for what a kernel's outputs may be."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from workbench.errors import require
from workbench.layers import custom
from workbench.layers.bounded import Arithmetic, Bounded
from workbench.numerics.arrays import Array
from workbench.numerics.formats import FORMATS, Format
from workbench.testcases.case import Case
from workbench.testcases.placement import Placement, weight_formats

Load = Callable[[Array, Format | None, Arithmetic], Bounded]


@dataclass(frozen=True, eq=False)
class Expectation:
    """One output in float64. The budget is finite, and never above the limit."""

    value: Array
    budget: Array
    limit: Array
    format: Format | None  # None for integers and bools


def values(case: Case, arithmetic: Arithmetic | None = None) -> list[Array]:
    """The float64 outputs, unrounded unless `arithmetic` emulates a format."""
    return [
        y.value
        for y in _evaluate(case, arithmetic or Arithmetic(mode="value"), None, Bounded.loaded)
    ]


def expectations(
    case: Case, placement: Placement, arithmetic: Arithmetic, load: Load = Bounded.loaded
) -> list[Expectation]:
    """What is expected of a case that has already been rounded to storage, unless `load` allows for that."""
    expected = []
    for y, layout in zip(
        _evaluate(case, arithmetic, placement, load), placement.outputs, strict=True
    ):
        format = FORMATS.get(layout.dtype)
        with np.errstate(all="ignore"):
            y = y.stored(format, placement.rounding) if format else y.loosened()
        limit = np.where(np.isnan(y.limit) | np.isnan(y.value), np.inf, y.limit)
        budget = np.where(np.isfinite(y.budget), np.minimum(y.budget, limit), 0)
        expected.append(Expectation(y.value, budget, limit, format))
    return expected


def _evaluate(
    case: Case, arithmetic: Arithmetic, placement: Placement | None, load: Load
) -> list[Bounded]:
    with np.errstate(all="ignore"):
        built_in = _built_in(case, arithmetic, placement, load)
        if case.reference is None:
            return built_in
        own = custom.estimate(case.reference, case.params, case.inputs, case.weights, arithmetic)
    shapes = tuple(y.shape for y in own)
    require(
        shapes == case.output_shapes,
        f"reference gave shapes {shapes}, but {case.layer} gives {case.output_shapes}.",
    )
    if not built_in:
        return own
    return [
        Bounded(a.value, arithmetic, np.maximum(a.budget, b.budget), np.maximum(a.limit, b.limit))
        for a, b in zip(own, built_in, strict=True)
    ]


def _built_in(
    case: Case, arithmetic: Arithmetic, placement: Placement | None, load: Load
) -> list[Bounded]:
    if case.record is custom.RECORD:
        return []
    held_as = weight_formats(case, placement) if placement else {}
    inputs = [
        load(x, FORMATS.get(placement.inputs[i].dtype) if placement else None, arithmetic)
        for i, x in enumerate(case.inputs)
    ]
    weights = {
        name: load(array, FORMATS.get(held_as.get(name, "")), arithmetic)
        for name, array in case.weights.items()
    }
    typed = {"dtype": case.dtype} if case.record.typed else {}
    result = case.record.reference(case.params, *inputs, **weights, **typed)
    outputs = [result] if isinstance(result, Bounded) else list(result)
    assert tuple(y.shape for y in outputs) == case.output_shapes
    return outputs
