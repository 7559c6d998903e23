"""Functions of vectors."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from .vector import F32, I32, I64, SCALAR, Vec, traced, unified


@traced
def where(condition: Vec, if_true: Any, if_false: Any) -> Vec:
    _, a, b = unified(condition.to("bool"), if_true, if_false)
    return a.holding(a.builder.select(condition.to("bool").spread(a.width).value, a.value, b.value))


@traced
def maximum(a: Any, b: Any) -> Vec:
    return where(a > b, a, b)


@traced
def minimum(a: Any, b: Any) -> Vec:
    return where(a < b, a, b)


@traced
def fma(a: Any, b: Any, c: Any) -> Vec:
    """a * b + c, fused where the processor can."""
    a, b, c = unified(a, b, c)
    return a.result(a.intrinsic("fmuladd", b, c)) if a.is_float else a * b + c


@traced
def sqrt(x: Vec) -> Vec:
    return x.result(x.intrinsic("sqrt"))


def libm(name: str, *operands: Any) -> Vec:
    """A C library function, lane by lane. A loop keeps a wide pack quick to compile."""
    xs = unified(*operands, 0.0)[:-1]
    first, builder = xs[0], xs[0].builder
    signature = ir.FunctionType(F32, [F32] * len(xs))
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    if first.width == SCALAR:
        return first.result(builder.call(function, [x.value for x in xs]))
    slots = [cgutils.alloca_once_value(builder, x.value) for x in xs]
    with cgutils.for_range(builder, I64(first.width)) as loop:
        places = [builder.gep(builder.bitcast(s, F32.as_pointer()), [loop.index]) for s in slots]
        builder.store(builder.call(function, [builder.load(p) for p in places]), places[0])
    return first.result(builder.load(slots[0]))


@traced
def exp(x: Vec) -> Vec:
    return libm("expf", x)


@traced
def log(x: Vec) -> Vec:
    return libm("logf", x)


@traced
def tanh(x: Vec) -> Vec:
    return libm("tanhf", x)


def sigmoid(x: Vec) -> Vec:
    return 1 / (1 + exp(-x))


def softplus(x: Vec) -> Vec:
    return maximum(x, 0) + libm("log1pf", exp(-abs(x)))


@traced
def lane(x: Vec, index: Vec) -> Vec:
    """One lane as a plain number."""
    return Vec(x.builder, x.builder.extract_element(x.value, index.value), x.kind, SCALAR)


def _across(x: Vec, combine: Callable[[Vec, Vec], Vec]) -> Vec:
    """Combine all lanes, by halves, and give every lane the result."""

    def fold(x: Vec, distance: int) -> Vec:
        mask = ir.VectorType(I32, x.width)([i ^ distance for i in range(x.width)])
        return combine(x, x.holding(x.builder.shuffle_vector(x.value, x.value, mask)))

    return reduce(fold, (d for d in (8, 4, 2, 1) if d < x.width), x)


@traced
def lane_sum(x: Vec) -> Vec:
    return _across(x, lambda a, b: a + b)


@traced
def lane_max(x: Vec) -> Vec:
    return _across(x, maximum)


def switch(index: Vec, default: Vec, branches: Sequence[Callable[[], Vec]]) -> Vec:
    """The branch that `index` picks, counting from 1, when the kernel runs."""
    return _switched(index, [default], [lambda _, each=each: each() for each in branches])[0]


def _switched(index: Vec, xs: Sequence[Vec], branches: Sequence[Any]) -> tuple[Vec, ...]:
    builder = index.builder
    results = [cgutils.alloca_once_value(builder, x.value) for x in xs]
    for number, branch in enumerate(branches, 1):
        with builder.if_then((index == number).value):
            for x, result in zip(xs, results, strict=True):
                builder.store(branch(x).value, result)
    return tuple(x.holding(builder.load(result)) for x, result in zip(xs, results, strict=True))


@traced
def activate(x: Vec, kind: Vec, alpha: Vec, beta: Vec) -> Vec:
    """ncnn's fused activations, by activation_type."""
    return activate_each((x,), kind, alpha, beta)[0] if x.is_float else x


def activate_each(xs: Sequence[Vec], kind: Vec, alpha: Vec, beta: Vec) -> tuple[Vec, ...]:
    branches = (
        lambda x: maximum(x, 0),
        lambda x: where(x < 0, x * alpha, x),
        lambda x: minimum(maximum(x, alpha), beta),
        lambda x: sigmoid(x),
        lambda x: x * tanh(softplus(x)),
        lambda x: x * minimum(maximum(fma(x, alpha, beta), 0), 1),
    )
    return _switched(kind, xs, branches)
