"""What numpy's and PyTorch's operations are, in primitives. Pointwise ones go by numpy's names."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from workbench.layers import functions as fn
from workbench.layers import operations as ops
from workbench.numerics.arrays import Array
from workbench.numerics.formats import FLOAT32, FORMATS, rounded_to_type
from workbench.programs import graph
from workbench.programs.graph import Node, apply, coefficient, either, guarded
from workbench.programs.primitives import Add, Constant, Products, Via

PRODUCTS = ("matmul", "dot", "mm", "bmm", "_int_mm", "einsum", "tensordot", "convolution")
# Their float results do not round.
_EXACT = (
    *("floor", "ceil", "trunc", "rint", "round", "sign", "sgn", "copysign", "frexp", "ldexp"),
    *("fmax", "fmin", "heaviside", "nextafter", "modf", "floor_divide", "nan_to_num"),
)
_LOOSEST = 16  # ulps: the most that OpenCL allows any function
_WHOLE_POWERS = 4


def traits_of(name: str, rounds: bool) -> dict[str, Any]:
    """For a pointwise operation that has no rule."""
    return {"ulps": _LOOSEST, "floor": 0.5, "fast": 0} if rounds and name not in _EXACT else {}


def number(value: Any) -> Node:
    if isinstance(value, Node):
        return value
    largest = FLOAT32.largest if np.isfinite(value) else np.inf
    return coefficient(np.clip(value, -largest, largest))


def scalar(node: Node) -> float | None:
    """Its value, if it is the same constant throughout."""
    if (
        isinstance(node.op, Constant)
        and node.size
        and (node.op.value == node.op.value.flat[0]).all()
    ):
        return float(node.op.value.flat[0])
    return None


def subtract(a: Node, b: Node) -> Node:
    difference = a - b
    if b.size == difference.size or isinstance(b.op, Constant):
        return difference
    return difference.via(b)  # x * gain - mean * gain is as usual, and rounds both products


def exp(x: Node) -> Node:
    shifted = x.operands[0] if isinstance(x.op, Via) else x
    if shifted is not x and isinstance(shifted.op, Add) and graph.maximum_in(shifted.operands[1]):
        a, top = shifted.operands
        x = (a - top.given()).via(top, stored=False)  # any shift gives the same softmax
    return fn.exp(x)


def divide(a: Node, b: Node) -> Node:
    """A floor under the divisor that float32 cannot hold only says that 0 / 0 is 0."""
    if getattr(b.op, "name", "") == "maximum":
        x, floor = b.operands
        if 0 < (scalar(floor) or 0) < FLOAT32.smallest_normal:
            b = guarded(x, 0, 1)
    return a / b


def select(condition: Node, a: Node, b: Node) -> Node:
    is_a_test = getattr(condition.op, "name", "") in ("equal", "eq", "isneginf")
    if is_a_test and condition.operands[0] is b and (instead := scalar(a)) is not None:
        return apply("guard", partial(_unless, condition.op.function, instead), *condition.operands)
    return graph.select(condition, a, b)


def _unless(test: Callable[..., Array], instead: float, x: Array, *others: Array) -> Array:
    return np.where(test(x, *others), instead, x)


def extreme(pick: Callable[[Any, Any], Node], a: Node, b: Node) -> Node:
    """A constant goes last, as a clamp's does."""
    a, b = (b, a) if isinstance(a.op, Constant) else (a, b)
    return pick(a, b if scalar(b) is None or b.size > a.size else coefficient(scalar(b)))


def clip(x: Node, low: Any = None, high: Any = None) -> Node:
    x = x if low is None else extreme(graph.maximum, x, number(low))
    return x if high is None else extreme(graph.minimum, x, number(high))


def sqrt(x: Node) -> Node:
    return apply("sqrt", np.sqrt, x, ulps=3, fast=0, positive=True)


def rsqrt(x: Node) -> Node:
    return apply("rsqrt", lambda v: 1 / np.sqrt(v), x, ulps=4, fast=0, positive=True)


def power(x: Node, y: Node) -> Node:
    exponent = scalar(y) if y.size <= x.size else None
    if exponent in (0.5, -0.5):
        return sqrt(x) if exponent > 0 else rsqrt(x)
    if exponent and exponent in range(1, _WHOLE_POWERS + 1):
        return math.prod([x] * (int(exponent) - 1), start=x)
    if exponent is not None and exponent == np.rint(exponent):  # no kernel rounds a whole exponent
        return apply("power", lambda v: v**exponent, x, ulps=_LOOSEST, fast=0)
    return ops.library(np.power, _LOOSEST)(x, y)


def cast(x: Node, dtype: str) -> Node:
    """A kernel need not round to 16 bits where its reference does. Fewer bits are part of the formula."""
    if np.dtype(dtype).itemsize > 2:
        return x
    rounded = apply(f"the cast to {dtype}", partial(rounded_to_type, dtype=dtype), x)
    return Node(Via(False, FORMATS[dtype]), (rounded, x), x.shape) if dtype in FORMATS else rounded


_RULES: dict[str, Callable[..., Node]] = {
    "add": lambda a, b: a + b,
    "subtract": subtract,
    "multiply": lambda a, b: a * b,
    "divide": divide,
    "negative": lambda x: -x,
    "positive": lambda x: x,
    "absolute": abs,
    "fabs": abs,
    "square": lambda x: x * x,
    "reciprocal": lambda x: divide(coefficient(1), x),
    "power": power,
    "float_power": power,
    "sqrt": sqrt,
    "rsqrt": rsqrt,
    "maximum": partial(extreme, graph.maximum),
    "minimum": partial(extreme, graph.minimum),
    "where": select,
    "exp": exp,
    "exp2": ops.library(np.exp2, 3),
    "expm1": lambda x: apply("expm1", np.expm1, x, ulps=3, floor=0.5, fast=0),  # often exp - 1
    "log": ops.log,
    "log2": ops.library(np.log2, 3, 1),
    "log10": ops.library(np.log10, 3, 1),
    "log1p": lambda x: apply("log1p", np.log1p, x, ulps=3, floor=0.5, fast=0),
    "logaddexp": ops.log_sum_exp,
    "sin": ops.library(np.sin, 4, 1),
    "cos": ops.library(np.cos, 4, 1),
    "tan": ops.tan,
    "tanh": fn.tanh,
    "expit": fn.sigmoid,
    "erf": ops.erf,
    "ndtr": ops.normal_cdf,
    "fmod": ops.fmod,
    "remainder": lambda a, b: either(
        ops.exact(np.remainder)(a, b), a - ops.exact(np.floor)(a / b) * b
    ),
}


def pointwise(name: str) -> Any:
    """None if there is no rule."""
    rule = _RULES.get(name)
    return rule and (lambda *operands: rule(*map(number, operands)))


def axes_of(x: Node, axes: Any) -> dict[int, str]:
    """With no names yet: recording.py gives them the user's."""
    listed = range(len(x.shape)) if axes is None else np.atleast_1d(axes)
    return dict.fromkeys(sorted(int(axis) % max(len(x.shape), 1) for axis in listed), "")


def reduce(how: str, x: Node, axes: Any) -> Node:
    """The axes stay, with length 1. A result takes its tensor's shape when it is bound."""
    if not x.shape:
        return x
    return (
        graph.mean(x, axes_of(x, axes)) if how == "mean" else graph.reduce(how, x, axes_of(x, axes))
    )


def variance(x: Node, axes: Any, correction: float) -> tuple[Node, Node]:
    """And the mean."""
    centre = reduce("mean", x, axes)
    centred = subtract(x, centre)
    squares = graph.reduce("sum", centred * centred, axes_of(x, axes), running=True)
    return squares / coefficient(max(x.size // centre.size - correction, 0)), centre


def norm(x: Node, order: float, axes: Any) -> Node | None:
    if order == 2:
        return sqrt(reduce("sum", x * x, axes))
    how = {1: "sum", np.inf: "max", -np.inf: "min"}.get(order)
    return reduce(how, abs(x), axes) if how else None


def matmul(a: Node, b: Node, bias: Node | None = None) -> Node:
    a = a.reshape(1, -1) if len(a.shape) == 1 else a
    return graph.matmul(a, b.reshape(-1, 1) if len(b.shape) == 1 else b, bias, term="")


def contracted(a: Node, left: Sequence[Any], b: Node, right: Sequence[Any], kept: Any) -> Any:
    """The product of two operands whose axes have labels, summed over those not `kept`; and its labels."""
    lengths = dict(zip([*left, *right], a.shape + b.shape, strict=True))
    batch = [each for each in left if each in right and each in kept]
    terms = [each for each in left if each in right and each not in kept]
    rows, columns = [e for e in left if e not in right], [e for e in right if e not in left]

    def arranged(x: Node, labels: Sequence[Any], first: list[Any], second: list[Any]) -> Node:
        order = [labels.index(each) for each in (*batch, *first, *second)]
        sizes = [math.prod(lengths[each] for each in part) for part in (first, second)]
        shape = [*(lengths[each] for each in batch), *sizes]
        return x.move(lambda array: array.transpose(order).reshape(shape))

    a, b = arranged(a, left, rows, terms), arranged(b, right, terms, columns)
    labels = [*batch, *rows, *columns]
    return (matmul(a, b) if terms else a * b).reshape(*(lengths[each] for each in labels)), labels


def cumsum(x: Node, axis: int) -> Node:
    def function(a: Array, b: Array, start: None, product: Any) -> Array:
        return np.cumsum(a * b, axis)

    op = Products(function, axes_of(x, axis), has_factors=False)
    return Node(op, (x, coefficient(1)), x.shape) if x.shape else x


def scattered(start: Node, terms: Node, places: Array) -> Node:
    """`start`, with each term added at its flat index."""

    def function(a: Array, b: Array, first: Array | None, product: Any) -> Array:
        sums = np.bincount(places.ravel(), (a * b).ravel(), start.size).reshape(start.shape)
        return sums if first is None else sums + first

    op = Products(function, {0: ""}, has_factors=False)
    return Node(op, (terms.reshape(-1), coefficient(1), start), start.shape)


def exactly(node: Node | None) -> Node | None:
    """The same products, of integers."""
    made = node
    while made and made.only_moves:
        made = made.operands[0]
    if made is None or not isinstance(made.op, Products):
        return None
    made.op = replace(made.op, integer=True)
    return node
