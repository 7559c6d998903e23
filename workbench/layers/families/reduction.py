"""Reduction: sums, extremes, products and norms along any set of axes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from workbench.errors import require
from workbench.layers.bounded import Bounded, apply, joined, step
from workbench.layers.functions import UNDERFLOWS, exp
from workbench.layers.probes import Contest, Probe, contest, input_sum_probe
from workbench.layers.record import (
    Layer,
    Param,
    Params,
    Shapes,
    check_rank,
    checked_axis,
    flag,
    sample,
)
from workbench.layers.sums import divided, largest, total
from workbench.numerics.arrays import Array, Shape, axis_names
from workbench.testcases.case import Case
from workbench.testcases.data import Domain

SUM, ASUM, SUMSQ, MEAN, MAX, MIN, PROD, L1, L2, LOG_SUM, LOG_SUM_EXP = range(11)


def reduced_axes(p: Params, shape: Shape) -> Shape:
    check_rank(shape, 1, 2, 3, 4)
    if p.reduce_all:
        require(not p.axes, f"axes={p.axes} needs reduce_all=0.")
        return tuple(range(len(shape)))
    require(p.axes, "reduce_all=0 needs axes.")
    require(p.fixbug0, f"axes={p.axes} needs fixbug0=1 (5=1 in a .param file).")
    return tuple(sorted({checked_axis(axis, shape) for axis in p.axes}))


def _shapes(p: Params, shapes: Shapes) -> Shapes:
    axes = reduced_axes(p, shapes[0])
    kept = [1 if i in axes else n for i, n in enumerate(shapes[0]) if p.keepdims or i not in axes]
    return [tuple(kept) or (1,)]


def _sum(rows: Bounded) -> Bounded:
    return total(rows, 1).staged()


def _log(x: Bounded) -> Bounded:
    return apply(np.log, x, ulps=3, floor=0.5, cheap=True)


def _log_sum_exp(rows: Bounded) -> Bounded:
    # Any shift gives the same result, so this one is exact.
    top = np.nan_to_num(rows.value.max(1, keepdims=True), posinf=0, neginf=0)
    shift = Bounded(top, rows.arithmetic)
    return _log(_sum(exp(step(lambda v: np.maximum(v, UNDERFLOWS), rows - shift)))) + shift


def _product(rows: Bounded) -> Bounded:
    y, sizes = rows, np.abs(rows.value)
    while (count := y.shape[1]) > 1:
        pairs = y[:, : count // 2] * y[:, count // 2 : count // 2 * 2]
        y = joined(lambda *parts: np.hstack(parts), pairs, y[:, count // 2 * 2 :])
    # In another order, the factors above 1 may all come first, or those below.
    format = rows.arithmetic.staging or rows.arithmetic.format
    most, least = (side(sizes, 1).prod(1, keepdims=True) for side in (np.maximum, np.minimum))
    lost = np.where(least < 2 * format.smallest_normal, 2 * format.smallest_normal * most, 0)
    return y.loosened(limit=np.where(2 * most > format.largest, np.inf, lost)).staged()


# Each takes one row for each output.
_OPERATIONS: dict[int, Callable[[Bounded], Bounded]] = {
    SUM: _sum,
    ASUM: lambda rows: _sum(abs(rows)),
    SUMSQ: lambda rows: _sum(rows * rows),
    MEAN: lambda rows: divided(_sum(rows), rows.shape[1]),
    MAX: lambda rows: largest(rows, 1),
    MIN: lambda rows: -largest(-rows, 1),
    PROD: _product,
    L1: lambda rows: _sum(abs(rows)),
    L2: lambda rows: apply(lambda v: np.sqrt(np.maximum(v, 0)), _sum(rows * rows), ulps=3),
    LOG_SUM: lambda rows: _log(_sum(rows)),
    LOG_SUM_EXP: _log_sum_exp,
}


def _reference(p: Params, x: Bounded) -> Bounded:
    axes = reduced_axes(p, x.shape)
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    rows = x.transpose(*kept, *axes).reshape(-1, math.prod(x.shape[axis] for axis in axes))
    y = _OPERATIONS[p.operation](rows)
    return (y if p.coeff == 1 else y.staged() * p.coeff).reshape(*_shapes(p, [x.shape])[0])


@dataclass(frozen=True)
class _Terms:
    """Probe data for a reduction whose terms cannot cancel."""

    present: float
    absent: float
    width: int  # among this many, one term still moves the result by a few bfloat16 ulps


_ONE_SIDED = {
    ASUM: _Terms(-1, 0, 64),
    L1: _Terms(-1, 0, 64),
    SUMSQ: _Terms(-2, 0, 64),
    L2: _Terms(-2, 0, 32),
    PROD: _Terms(-2, 1, 8),
    LOG_SUM: _Terms(0.25, 0, 16),
    LOG_SUM_EXP: _Terms(-1, -64, 16),
}


def _probe(case: Case) -> Probe | Contest:
    shape, operation = case.input_shapes[0], case.params.operation
    axes = reduced_axes(case.params, shape)
    if operation in (MAX, MIN):
        return contest(case, axes, 1 if operation == MAX else -1)
    probe = input_sum_probe(case, axes, [f"input {axis_names(len(shape))[i]}" for i in axes])
    if operation not in _ONE_SIDED:
        return probe
    terms = _ONE_SIDED[operation]

    def make(chosen: Array, rng: Generator, sign: int) -> Case:
        mask = chosen.reshape([n if axis in axes else 1 for axis, n in enumerate(shape)])
        return case.holding([np.where(mask, terms.present, np.full(shape, terms.absent, "f"))], {})

    return replace(probe, make=make, width=terms.width)


def _along(*axes: int) -> dict[str, object]:
    return {"reduce_all": 0, "axes": axes}


LAYERS = (
    Layer(
        name="Reduction",
        params=(
            Param("operation", 0, choices=tuple(_OPERATIONS)),
            flag("reduce_all", 1, 1),
            Param("coeff", 2, 1.0, kind="float"),
            Param("axes", 3, (), kind="ints"),
            flag("keepdims", 4),
            Param("fixbug0", 5, 1, choices=(0, 1), in_file=0),
        ),
        shapes=_shapes,
        reference=_reference,
        domain=lambda p, index: Domain(0, gap=1e-3) if p.operation == LOG_SUM else Domain(),
        probe=_probe,
        samples=(
            sample((16, 7, 9), operation=MEAN, keepdims=1, **_along(1, 2)),
            sample((24, 5, 8), operation=SUM, coeff=0.5, **_along(0)),
            sample((8, 3, 4, 5), operation=SUMSQ, **_along(1, -1)),
            sample((12, 17), operation=LOG_SUM_EXP, **_along(1)),
            sample((13, 4, 6), operation=MAX, keepdims=1, **_along(0, 2)),
            sample((48,), operation=ASUM),
            sample((16, 3, 2, 7), operation=MIN, **_along(2)),
            sample((4, 9, 2), operation=PROD, coeff=-2.0, **_along(0, 2)),
            sample((15, 8), operation=L1, keepdims=1, **_along(-2)),
            sample((32, 2, 3, 4), operation=L2, **_along(0, 1, 3)),
            sample((8, 3, 5), operation=LOG_SUM, keepdims=1),
            sample((1,), operation=MEAN),
        ),
    ),
)
