"""Layers that combine their inputs element by element: Elemwise, UnaryOp, BinaryOp and Eltwise."""

import functools
from collections.abc import Sequence
from functools import partial
from operator import mul

import numpy as np

from workbench.errors import require
from workbench.layers import operations as op
from workbench.layers.domain import Domain
from workbench.layers.families.activations import POINTWISE_SHAPES
from workbench.layers.modes import ANY, MODES, NONZERO, POSITIVE, floats
from workbench.layers.record import Layer, Param, Params, Shapes, flag, same_shape, sample
from workbench.numerics.arrays import Shape
from workbench.programs.graph import (
    Node,
    constant,
    joined,
    maximum,
    reduce,
)

# By the names of their lines in the kernels' tables.
_OPERATIONS = {name.lower(): mode for name, mode in MODES.items()} | {
    "rsqrt": floats(lambda a: 1 / op.sqrt(a), POSITIVE),
    "atan": floats(op.library(np.arctan, 5, 1)),
    "reciprocal": floats(op.library(np.reciprocal, 2.5), NONZERO),
    "log10": floats(op.library(np.log10, 3, 0.5), POSITIVE),
    "rint": floats(op.exact(np.rint)),
    "trunc": floats(op.exact(np.trunc)),
    "remainder": floats(op.remainder, ANY, NONZERO),
}
# In the order of ncnn's op_type. A leading ~ swaps the operands.
UNARY = (
    *("abs", "negate", "floor", "ceil", "square", "sqrt", "rsqrt", "exp", "log", "sin", "cos"),
    *("tan", "asin", "acos", "atan", "reciprocal", "tanh", "log10", "rint", "trunc", "sign"),
    *("expm1", "sinh", "asinh", "cosh", "acosh", "atanh", "log1p"),
)
_BINARY = (
    *("add", "sub", "mul", "true_div", "max", "min", "pow", "~sub", "~true_div", "~pow", "atan2"),
    *("~atan2", "mod", "~mod", "log_sum_exp", "floor_div", "~floor_div", "remainder", "~remainder"),
)
PRODUCT, SUM, MAXIMUM = range(3)  # Eltwise's op_type


def binary_operation(p: Params) -> tuple[str, int]:
    """BinaryOp's operation, and the step (1 or -1) in which it takes its operands."""
    name = _BINARY[p.op_type]
    return name.lstrip("~"), -1 if name.startswith("~") else 1


def numpy_aligned(shapes: Shapes) -> list[Shape]:
    """At one rank: a lower rank lines up with the innermost axes."""
    rank = max(map(len, shapes))
    return [(1,) * (rank - len(shape)) + shape for shape in shapes]


def ncnn_aligned(shapes: Shapes) -> list[Shape]:
    """At one rank: a lower rank lines up with the outermost axes, save a vector that does not fit."""
    full = max(shapes, key=len)

    def aligned(shape: Shape) -> Shape:
        ones = (1,) * (len(full) - len(shape))
        return ones + shape if len(shape) == 1 and shape[0] != full[0] else shape + ones

    return [aligned(shape) for shape in shapes]


def _broadcast_shape(shapes: Shapes, aligned: Shapes) -> Shape:
    for axis, lengths in enumerate(zip(*aligned, strict=True)):
        require(
            len({*lengths} - {1}) <= 1,
            f"shapes {', '.join(map(str, shapes))} do not broadcast: lined up as"
            f" {', '.join(map(str, aligned))}, axis {axis} has lengths {lengths}, which must be"
            " equal or 1.",
        )
    return tuple(map(max, zip(*aligned, strict=True)))


def _broadcast(inputs: Sequence[Node], aligned: Shapes) -> list[Node]:
    spread = partial(np.broadcast_to, shape=_broadcast_shape(aligned, aligned))
    return [x.reshape(*shape).move(spread) for x, shape in zip(inputs, aligned, strict=True)]


def _elemwise(p: Params, *inputs: Node, dtype: str) -> Node:
    aligned = numpy_aligned([x.shape for x in inputs])
    return MODES[p.mode].evaluate(dtype, *_broadcast(inputs, aligned))


def _binary_shapes(p: Params, shapes: Shapes) -> Shapes:
    for shape in shapes:
        same_shape(p, [shape])
    return [_broadcast_shape(shapes, ncnn_aligned(shapes))]


def _binary_domain(p: Params, index: int) -> Domain:
    name, order = binary_operation(p)
    if (name, order) == ("pow", 1) and p.with_scalar and p.b.is_integer():
        return NONZERO  # a whole power of a negative number is real
    return _OPERATIONS[name].domains[::order][index]


def _binary(p: Params, a: Node, b: Node | None = None) -> Node:
    name, order = binary_operation(p)
    inputs = [a, constant([p.b]) if b is None else b]
    operands = _broadcast(inputs, ncnn_aligned([x.shape for x in inputs]))
    return _OPERATIONS[name].evaluate("float32", *operands[::order])


def _eltwise_shapes(p: Params, shapes: Shapes) -> Shapes:
    require(len(shapes) > 1, "it takes 2 or more inputs, got 1.")
    require(
        len({*shapes}) == 1,
        f"the inputs have shapes {', '.join(map(str, shapes))}, but must all have the same."
        " BinaryOp broadcasts.",
    )
    if p.coeffs:
        require(p.op_type == SUM, f"coeffs is only for the sum, op_type={SUM}.")
        require(
            len(p.coeffs) == len(shapes),
            f"coeffs has {len(p.coeffs)} values for {len(shapes)} inputs.",
        )
    return same_shape(p, shapes)


def _eltwise(p: Params, *inputs: Node) -> Node:
    if p.op_type != SUM:
        return functools.reduce(mul if p.op_type == PRODUCT else maximum, inputs)
    terms = joined(lambda *xs: np.stack(xs), *(map(mul, inputs, p.coeffs) if p.coeffs else inputs))
    return reduce("sum", terms, {0: "input"})[0]


LAYERS = (
    Layer(
        name="Elemwise",
        params=(Param("mode", None, "ADD", kind="text", choices=tuple(MODES)),),
        arity=lambda p: MODES[p.mode].arity,
        dtypes=lambda p: MODES[p.mode].dtypes,
        domain=lambda p, index: MODES[p.mode].domains[index],
        shapes=lambda p, shapes: [_broadcast_shape(shapes, numpy_aligned(shapes))],
        reference=_elemwise,
        typed=True,
        strided=True,
        in_ncnn=False,
        samples=(
            sample((16, 5, 7), (16, 1, 7), mode="ADD"),
            sample((2, 3), mode="SIN", strides=[(4, 1)]),
            sample((8, 1, 6, 1), (7, 1, 5), mode="LOG_SUM_EXP", data="large"),
            sample((1, 3, 4), (12, 1, 4), (12, 3, 1), mode="COND_LEQ_MOV", data="ties"),
            sample((2, 1, 2, 1, 2, 1), (1, 2, 1, 2, 1, 2), (1,), mode="FUSE_MUL_ADD3"),
            sample((32, 2), (1, 2), (1, 2), (32, 2), mode="FUSE_MUL_ADD4", dtype="int16"),
            sample((9, 5, 4), (1, 5, 1), mode="RMULH", dtype="int8"),
            sample((33,), (33,), mode="FLOOR_DIV", dtype="int32", data=("large", "uniform")),
            sample((24, 9), (9,), mode="XOR"),
            sample((1, 129), mode="TANH", dtype="float16", data="large"),
        ),
    ),
    Layer(
        name="UnaryOp",
        params=(Param("op_type", 0, choices=tuple(range(len(UNARY)))),),
        domain=lambda p, index: _OPERATIONS[UNARY[p.op_type]].domains[0],
        shapes=same_shape,
        reference=lambda p, x: _OPERATIONS[UNARY[p.op_type]].evaluate("float32", x),
        in_place=True,
        samples=tuple(
            sample(shape, op_type=UNARY.index(name))
            for shape, name in zip(
                POINTWISE_SHAPES, ("exp", "sqrt", "rint", "sin", "log", "rsqrt"), strict=True
            )
        ),
    ),
    Layer(
        name="BinaryOp",
        params=(
            Param("op_type", 0, choices=tuple(range(len(_BINARY)))),
            flag("with_scalar", 1),
            Param("b", 2, 0.0, kind="float"),
        ),
        arity=lambda p: 1 if p.with_scalar else 2,
        domain=_binary_domain,
        shapes=_binary_shapes,
        reference=_binary,
        samples=(
            sample((16, 5, 7), (16, 5, 7)),
            sample((33,), op_type=6, with_scalar=1, b=2.0),
            sample((24, 9), (24,), op_type=2),
            sample((12, 2), (12, 2, 3, 5), op_type=3),
            sample((8, 1, 5), (1, 3, 5), op_type=7),
            sample((13, 3, 4), (4,), op_type=4),
            sample((16, 3, 3), op_type=8, with_scalar=1, b=0.3),
            sample((1,), (32, 2, 3), op_type=10),
        ),
    ),
    Layer(
        name="Eltwise",
        params=(
            Param("op_type", 0, choices=(PRODUCT, SUM, MAXIMUM)),
            Param("coeffs", 1, (), kind="floats"),
        ),
        arity=lambda p: None,
        shapes=_eltwise_shapes,
        reference=_eltwise,
        samples=(
            sample(*[(16, 5, 7)] * 2, op_type=SUM),
            sample(*[(33,)] * 3, op_type=PRODUCT),
            sample(*[(24, 9)] * 3, op_type=SUM, coeffs=(0.5, -1.0, 0.3)),
            sample(*[(12, 2, 3, 5)] * 2, op_type=MAXIMUM),
            sample(*[(13, 3, 3)] * 4, op_type=SUM),
        ),
    ),
)
