"""Run a program for its rounding noise: how far a kernel of some precision may be from each value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from workbench.numerics import calibration
from workbench.numerics.arrays import Array, error_of
from workbench.numerics.formats import FLOAT16, FLOAT32, Format
from workbench.programs.errors import EXACT, HUGE, Error, Model, within
from workbench.programs.graph import Node, Program
from workbench.programs.opaque import estimated
from workbench.programs.primitives import (
    Add,
    Constant,
    Either,
    Function,
    Input,
    Move,
    Multiply,
    Opaque,
    Products,
    Quantize,
    Reduce,
    Via,
    Wide,
)
from workbench.programs.quantized import activation_of, near_ties, quantization_doubt
from workbench.programs.sums import Terms, multiplied, summed
from workbench.programs.values import Values, value_of

_KEPT = 1 << 16  # elements; a larger program's terms are worked out again
_HALF_ULPS = 4  # no function has more: OpenCL's bounds for half are tighter than those for float


@dataclass(frozen=True)
class Tensor:
    """How an input or an output is held. `doubt` is what else is unknown of it, such as lost digits."""

    format: Format | None  # None for integers and bools
    doubt: Array | None = None
    is_plain: bool = False  # its values are known to be normal numbers of that format, or zeros


def noise(
    program: Program,
    values: Values,
    model: Model,
    inputs: Mapping[int | str, Tensor],
    outputs: Sequence[Tensor],
    terms: dict[Node, Terms],
) -> list[Error]:
    """The error of each output, once it is stored. `terms` is kept between calls on the same values."""
    errors: dict[Node, Error] = {}
    wide, last_uses = (
        replace(model, is_wide=True),
        {x: n for n in program.nodes for x in n.operands},
    )
    with np.errstate(all="ignore"):
        for node in program.nodes:
            here = wide if node in program.wide and not isinstance(node.op, Via) else model
            if isinstance(node.op, Input):
                error = _loaded(values[node], inputs[node.op.key], here)
            else:
                carried = [errors[x] for x in node.operands]
                error = _error_of(program, node, values, carried, here, terms)
            errors[node] = error if isinstance(node.op, Move) else error.tightened()
            for x in set(node.operands):
                if last_uses[x] is node and x not in program.outputs:
                    del errors[x]
        return [
            _stored(values[node], errors[node], tensor, model)
            for node, tensor in zip(program.outputs, outputs, strict=True)
        ]


def _error_of(
    program: Program,
    node: Node,
    values: Values,
    errors: list[Error],
    model: Model,
    terms: dict[Node, Terms],
) -> Error:
    y, xs = values[node], [values[x] for x in node.operands]
    match node.op:
        case Constant():
            narrow = (model.staging or model.arithmetic).round(y)
            lost = np.where(np.isinf(narrow) & model.is_usual, 0, error_of(y, narrow))
            return within(lost * 2 * model.ulps) if lost.any() else EXACT
        case Move(rearrange) if any(errors):
            pairs = list(zip(errors, xs, strict=True))
            variances = (np.broadcast_to(e.variance, x.shape) for e, x in pairs)
            bounds = (np.broadcast_to(e.bound, x.shape) for e, x in pairs)
            return Error(rearrange(*variances), rearrange(*bounds))
        case Add(sign):
            error = errors[0] + errors[1]
            if error and np.isinf(error.bound).any():  # the overflow may be on the other side
                turns = np.isinf(errors[0].bound) & (xs[0] * y < 0)
                turns = turns | np.isinf(errors[1].bound) & (sign * xs[1] * y < 0)
                error = Error(error.variance, np.where(turns, np.nan, error.bound))
            # Were a sum flushed, a norm that leaves out an eps of 1e-5 would be right in float16.
            return model.computed(y, error, flushes=False)
        case Multiply():
            if (scaled := model.precision.scaled_operands) and (
                i := activation_of(node)
            ) is not None:
                errors[i] += within(quantization_doubt(scaled, xs[i]))
            return model.computed(y, _product(node, y, xs, errors))
        case Function():
            signs = [x in program.positive for x in node.operands]
            return _function(node.op, y, xs, _carried(node, y, xs, errors, signs, model), model)
        case Reduce("max" | "min") if errors[0]:
            bound = _carried(node, y, xs, errors, [False], model).bound
            variance = np.broadcast_to(errors[0].variance, xs[0].shape)
            return Error(variance.max(tuple(node.op.axes), keepdims=True), bound)
        case Reduce("prod"):
            return multiplied(node, y, xs[0], errors[0], model)
        case Reduce("sum") | Products():
            of = terms.get(node) or Terms(node, y, xs)
            if program.largest <= _KEPT:
                terms[node] = of
            return summed(of, y, xs, errors, model)
        case Via(stored, format):
            format = format or (stored and model.staging) or model.arithmetic
            error = model.rounded(xs[1], EXACT, format, calibration.ROUNDINGS * model.ulps, False)
            is_known = np.isfinite(xs[1] + errors[1].bound)
            return errors[0] + Error(error.variance, np.where(is_known, error.bound, np.nan))
        case Either():
            first, second = errors
            return Error(
                np.fmax(first.variance, second.variance), np.maximum(first.bound, second.bound)
            )
        case Wide():
            return model.computed(y, errors[0])
        case Quantize():
            return near_ties(node.op, y, xs[0], errors[0], model)
        case Opaque():
            return estimated(node.op, y, xs, errors, model)
    return EXACT


def _loaded(value: Array, tensor: Tensor, model: Model) -> Error:
    """A device may narrow an input, flush its subnormals, and do anything with its NaNs."""
    if tensor.format is None or (tensor.is_plain and model.staging in (None, tensor.format)):
        return EXACT
    error = EXACT if tensor.doubt is None else within(tensor.doubt)
    error = model.narrowed(value, error, tensor.format)
    if model.staging and model.staging != tensor.format:
        error = model.narrowed(value, error, model.staging, overflows=False)
    error = model.flushed(value, error, tensor.format)
    is_nan = np.isnan(value)
    return error + within(np.where(is_nan, np.nan, 0)) if is_nan.any() else error


def _stored(value: Array, error: Error, tensor: Tensor, model: Model) -> Error:
    """A value that is too large for its format is the judge's matter, and not an open result."""
    if tensor.format is not None:
        error = model.narrowed(value, error, tensor.format, overflows=False)
        error = model.flushed(value, error, tensor.format)
    if tensor.doubt is not None:
        error = error + within(tensor.doubt)
    error = error.tightened()
    is_open = np.isnan(error.bound) | np.isnan(value)
    return Error(error.variance + np.zeros(value.shape), np.where(is_open, np.inf, error.bound))


def _product(node: Node, y: Array, xs: list[Array], errors: list[Error]) -> Error:
    (a, b), (first, second) = map(np.abs, xs), errors
    if not (first or second):
        return EXACT
    variance = (a * a + first.variance) * second.variance + b * b * first.variance
    bound = (a + first.bound) * second.bound if second else EXACT.bound
    bound = bound + b * first.bound if first else bound
    error = Error(variance * 2 if node.operands[0] is node.operands[1] else variance, bound)
    if not (is_infinite := np.isinf(y)).any():
        return error
    # An infinity stays one, unless its factor may be zero.
    return error.unless(is_infinite & (first.bound < a) & (second.bound < b))


def _carried(
    node: Node, y: Array, xs: list[Array], errors: list[Error], positive: list[bool], model: Model
) -> Error:
    """How far the result moves while each operand in turn stays within its error."""
    total, narrowest = EXACT, model.staging or model.arithmetic
    for i, (x, error) in enumerate(zip(xs, errors, strict=True)):
        if not error:
            continue
        reach, size = error.bound, np.abs(x)
        ends = [x - reach, x + reach]
        if positive[i] and (reach > size / 2).any():  # such a value is off by a factor
            least = np.where(x > narrowest.smallest_normal, x * x / (2 * x + 4 * reach), 0)
            ends[0] = np.where(reach > size / 2, np.maximum(ends[0], least), ends[0])
        if not np.isfinite(reach).all():
            saturated = np.copysign(np.fmin(size, narrowest.largest) * 0.98, x)
            ends = [
                np.where(np.isnan(reach), anything, np.where(np.isinf(reach), beyond, end))
                for end, anything, beyond in zip(
                    ends, (-np.inf, np.inf), (saturated, x * np.inf), strict=True
                )
            ]
        if (reach > size / 8).any():  # there may be a turn on the way
            ends += [(x + end) / 2 for end in ends]
        if (is_exact := reach == 0).any():
            ends = [np.where(is_exact, x, end) for end in ends]
        moved = (value_of(node, [*xs[:i], end, *xs[i + 1 :]]) for end in ends)
        spread = reduce(np.maximum, (_distance(y, each) for each in moved))
        if isinstance(node.op, Reduce):
            is_open = np.broadcast_to(np.isnan(reach), x.shape).any(
                tuple(node.op.axes), keepdims=True
            )
            return within(np.where(is_open, np.nan, spread))
        if node.op.name == "division" and i == 1 and not positive[i]:
            spread = np.where((size <= reach) & (reach > 0) & (reach < np.inf), np.nan, spread)
        if node.op.name == "exp":  # whether it overflows is a matter of its value, not of a bound
            spread = np.where(np.isfinite(reach) & np.isfinite(y), np.fmin(spread, HUGE), spread)
        gain = np.where(spread == 0, 0, spread / reach)
        # A function that does not round, and gains, has a step: it is taken whole or not at all.
        is_step = ~(gain < 2) & (node.op.ulps == 0) | ~np.isfinite(reach)
        variance = np.where(is_step, spread * spread, error.variance * gain * gain)
        total = total + Error(variance, np.where(np.isnan(reach) & (spread != 0), np.nan, spread))
    return total


def _distance(y: Array, moved: Array) -> Array:
    """Infinite if it overflows on its own side, and NaN if it may be anything."""
    if (distance := np.abs(moved - y)).max() < np.inf:
        return distance
    distance = error_of(y, moved)
    return np.where(np.isinf(distance) & ~(moved * y > 0), np.nan, distance)


def _function(op: Function, y: Array, xs: list[Array], error: Error, model: Model) -> Error:
    if not op.ulps:
        return error
    format, size = model.arithmetic, np.abs(y)
    ulps = min(op.ulps, _HALF_ULPS) if format == FLOAT16 else op.ulps
    floored = np.maximum(size, op.floor)
    error = model.rounded(floored, error, format, ulps)
    if op.fast is not None and model.precision.functions == "fast":
        loss = calibration.FAST * (floored + op.fast) + 4 * format.epsilon * op.fast
        if any(np.isinf(x).any() for x in xs):  # it may take infinity for the largest number
            saturated = op.function(*(np.clip(x, -FLOAT32.largest, FLOAT32.largest) for x in xs))
            loss = loss + 2 * np.nan_to_num(np.abs(saturated - y), posinf=0)
        error = error + within(np.where(size < np.inf, loss + FLOAT32.smallest_normal, 0))
    if model.is_usual:
        return error
    if op.fast is not None:  # its argument is scaled or reduced first, and that rounds
        nudged = op.function(*(x * (1 - format.epsilon) for x in xs))
        error = error + within(np.nan_to_num(np.abs(nudged - y), posinf=0))
    # A quotient may go by way of a reciprocal, and a sigmoid is three steps. Each may be stored.
    for _ in range(2 if op.floor else op.name == "division"):
        error = model.staged(floored, error)
    if op.name == "exp":  # many stop near the smallest normal number, at exp(-87)
        error = error + within(np.array(2 * FLOAT32.smallest_normal))
    return model.computed(floored, error)
