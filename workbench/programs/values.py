"""Run a program for its values, in float64."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from workbench.numerics.arrays import Array
from workbench.numerics.formats import ACCUMULATORS, FLOAT32, FLOATS, FP22, Format
from workbench.numerics.precision import Precision
from workbench.programs.graph import Node, Program, ancestors, is_sum, term_rows
from workbench.programs.primitives import (
    Add,
    Constant,
    Function,
    Input,
    Move,
    Multiply,
    Opaque,
    Products,
    Quantize,
    Reduce,
    Wide,
)
from workbench.programs.quantized import activation_of, kept, quantized_factors
from workbench.programs.tensor_cores import fast_product, has_float8_factors

Feeds = Mapping[int | str, Array]
Values = dict[Node, Array]


def value_of(node: Node, operands: Sequence[Any]) -> Array:
    match node.op:
        case Constant(value):
            return value
        case Move(rearrange):
            return rearrange(*operands)
        case Add(sign):
            return operands[0] + operands[1] if sign > 0 else operands[0] - operands[1]
        case Multiply():
            return operands[0] * operands[1]
        case Function(_, function):
            return np.asarray(function(*operands), np.float64)
        case Reduce(how, axes):
            return getattr(operands[0], how)(tuple(axes), keepdims=True)
        case Products(function):
            return function(*(*operands, None)[:3], _product)
        case Quantize(format, rounding):
            return kept(format, operands[0], rounding)
        case Opaque(function, output):
            return function(*operands)[output].astype(np.float64)
    return operands[0]


def evaluate(
    nodes: Iterable[Node],
    feeds: Feeds,
    compute: Callable[[Node, Sequence[Any]], Array] = value_of,
    known: Values | None = None,
) -> Values:
    """The value of each node, and those that were `known` already."""
    values = dict(known or {})
    with np.errstate(all="ignore"):
        for node in nodes:
            if isinstance(node.op, Input):
                values[node] = feeds[node.op.key].astype(np.float64)
            else:
                values[node] = compute(node, [values.get(x) for x in node.operands])
    return values


def freeing(program: Program, compute: Callable[[Node, Sequence[Any]], Any]) -> list[Any]:
    """Its outputs. Each other value is freed at its last use."""
    values: dict[Node, Any] = {}
    last_uses = {x: node for node in program.live for x in node.operands}
    for node in program.live:
        values[node] = compute(node, [values.get(x) for x in node.operands])
        for x in node.operands:
            if last_uses[x] is node and x not in program.outputs:
                values.pop(x, None)
    return [values[node] for node in program.outputs]


def outputs_of(
    program: Program, feeds: Feeds, compute: Callable[[Node, Sequence[Any]], Array] = value_of
) -> list[Array]:
    def value(node: Node, operands: Sequence[Any]) -> Array:
        is_fed = isinstance(node.op, Input)
        return feeds[node.op.key].astype(np.float64) if is_fed else compute(node, operands)

    with np.errstate(all="ignore"):
        return freeing(program, value)


def holds(program: Program, feeds: Feeds) -> bool:
    """On this data its reference takes the branches that were recorded."""
    values = evaluate(ancestors(program.guards, for_value=True), feeds)
    return all(np.array_equal(np.trunc(values[n]), np.trunc(x)) for n, x in program.guards.items())


def emulation(program: Program, precision: Precision) -> Callable[[Node, Sequence[Any]], Array]:
    """For `evaluate`: round wherever the precision is narrower than float32, and sum in order."""
    accumulator = ACCUMULATORS[precision.accumulator]

    def rounded(values: Array, format: Format, rounding: str | None = None) -> Array:
        if format.bits >= FLOAT32.bits:
            return values
        return format.round(np.asarray(values), rounding).astype(np.float64)

    def compute(node: Node, operands: Sequence[Any]) -> Array:
        has_factors = is_sum(node) and getattr(node.op, "has_factors", False)
        scaled = precision.scaled_operands
        if has_factors and scaled:
            return _sums_in_order(
                node, operands, lambda a, b, c: _product(*quantized_factors(node, scaled, a, b), c)
            )
        if scaled and (index := activation_of(node)) is not None:
            operands = [kept(scaled, x) if i == index else x for i, x in enumerate(operands)]
        if has_factors and precision.operands:
            format = FLOATS[precision.operands]
            operands = [
                *(rounded(x, format, precision.rounding) for x in operands[:2]),
                *operands[2:],
            ]
        if accumulator == FP22 and has_float8_factors(node, precision):
            return _sums_in_order(node, operands, fast_product)
        if is_sum(node) and accumulator.bits < FP22.bits:
            return _sums_in_order(node, operands, partial(_in_order, accumulator))
        rounds = isinstance(node.op, Constant | Add | Multiply | Function | Reduce | Wide)
        value = value_of(node, operands)
        return (
            rounded(value, precision.arithmetic) if rounds and node not in program.wide else value
        )

    return compute


def _product(a: Array, b: Array, start: Array | None) -> Array:
    return a @ b if start is None else a @ b + start


def _sums_in_order(node: Node, operands: Sequence[Any], product: Callable[..., Array]) -> Array:
    if isinstance(node.op, Products):
        return node.op.function(*(*operands, None)[:3], product)
    rows = term_rows(node, operands[0])
    return product(rows, np.ones((rows.shape[1], 1)), None).reshape(node.shape)


def _in_order(format: Format, a: Array, b: Array, start: Array | None) -> Array:
    a, b = a.astype(np.float32), b.astype(np.float32)
    sums = np.asarray(0 if start is None else start, np.float32)
    for k in range(a.shape[-1]):
        sums = format.round(sums + format.round(a[..., :, k, None] * b[..., None, k, :]))
    return sums.astype(np.float64)
