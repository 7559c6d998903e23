"""Reduction: sums, extremes, products and norms along any set of axes."""

from collections.abc import Callable

import numpy as np

from workbench.errors import require
from workbench.layers.domain import Domain
from workbench.layers.functions import exp
from workbench.layers.operations import sqrt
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
from workbench.numerics.arrays import Array, Shape, axis_names
from workbench.programs.graph import Node, apply, mean, reduce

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


Along = dict[int, str]


def _log(x: Node) -> Node:
    return apply("log", np.log, x, ulps=3, floor=0.5, fast=0)


def _log_sum_exp(x: Node, along: Along) -> Node:
    top = apply("select", _finite, reduce("max", x, along)).given()
    return _log(reduce("sum", exp(x - top), along)) + top


def _finite(x: Array) -> Array:
    return np.nan_to_num(x, posinf=0, neginf=0)


_OPERATIONS: dict[int, Callable[[Node, Along], Node]] = {
    SUM: lambda x, along: reduce("sum", x, along),
    ASUM: lambda x, along: reduce("sum", abs(x), along),
    SUMSQ: lambda x, along: reduce("sum", x * x, along),
    MEAN: lambda x, along: mean(x, along),
    MAX: lambda x, along: reduce("max", x, along),
    MIN: lambda x, along: reduce("min", x, along),
    PROD: lambda x, along: reduce("prod", x, along),
    L1: lambda x, along: reduce("sum", abs(x), along),
    L2: lambda x, along: sqrt(reduce("sum", x * x, along)),
    LOG_SUM: lambda x, along: _log(reduce("sum", x, along)),
    LOG_SUM_EXP: _log_sum_exp,
}


def _reference(p: Params, x: Node) -> Node:
    names = axis_names(len(x.shape))
    y = _OPERATIONS[p.operation](
        x, {axis: f"input {names[axis]}" for axis in reduced_axes(p, x.shape)}
    )
    return (y if p.coeff == 1 else y * p.coeff).reshape(*_shapes(p, [x.shape])[0])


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
