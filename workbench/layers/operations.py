"""The float references of pointwise operations, with the ulps that OpenCL allows each.

functions.py has those that other layers fuse.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.layers.bounded import CHEAP, Bounded, apply, joined, lifted, step
from workbench.layers.functions import clip, exp, sigmoid, softplus, tanh
from workbench.numerics.arrays import Array

Function = Callable[..., Bounded]


def exact(function: Callable[..., Array]) -> Function:
    return lambda *operands: step(function, *operands)


def library(function: Callable[..., Array], ulps: float, near_zero: float = 0.0) -> Function:
    """A function of the C library.

    Cheap forms of it are no more accurate at a result near zero than at `near_zero`. The limit
    admits that, and the budget does not.
    """

    def bounded(*operands: Any) -> Bounded:
        y = apply(function, *operands, ulps=ulps, cheap=True)
        return y.loosened(limit=near_zero * (CHEAP + 4 * y.arithmetic.format.epsilon))

    return bounded


def special(name: str) -> Callable[[Array], Array]:
    """A function of scipy.special, which is slow to import."""

    def function(x: Array) -> Array:
        import scipy.special

        return getattr(scipy.special, name)(x)

    return function


def select(condition: Bounded, if_true: Any, if_false: Any) -> Bounded:
    """The branch that is not taken has no say, unless the condition is in doubt."""
    _, a, b = lifted(condition, if_true, if_false)
    y = joined(lambda u, v: np.asarray(np.where(condition.value, u, v)), a, b)
    if condition.is_exact:
        return y
    gap = np.abs(a.value - b.value)
    limit = np.where(np.isfinite(condition.limit), gap + a.limit + b.limit, np.inf)
    return y.loosened(np.where(condition.budget, gap, 0), np.where(condition.limit, limit, 0))


less, less_equal = exact(np.less), exact(np.less_equal)
log, sqrt = library(np.log, 3, 1), library(np.sqrt, 3)


def between(x: Bounded, low: float, high: float) -> Bounded:
    return step(lambda v: (low < v) & (v < high), x)


def classified(test: Callable[[Array], Array]) -> Function:
    """For isnan and isinf, which must be right where nothing else is promised."""
    return lambda x: Bounded(test(x.value).astype(np.float64), x.arithmetic)


def round_away(x: Array) -> Array:
    return np.copysign(np.floor(np.abs(x) + 0.5), x)


def _ieee_remainder(a: Array, b: Array) -> Array:
    rest = np.fmod(a, 2 * b)  # exact, and it keeps the quotient's parity
    quotient = np.rint(rest / b)
    return np.where(quotient == 0, rest, rest - quotient * b)


def _remainder(function: Callable[..., Array], to_whole: Callable[[Array], Array]) -> Function:
    """Exact in the C library. The limit admits a - whole(a / b) * b, which vector code uses."""

    def bounded(a: Bounded, b: Bounded) -> Bounded:
        y, usual = step(function, a, b), a - step(to_whole, a / b) * b
        return y.loosened(limit=usual.limit + np.abs(usual.value - y.value))

    return bounded


fmod, remainder = _remainder(np.fmod, np.trunc), _remainder(_ieee_remainder, np.rint)


def tan(x: Bounded) -> Bounded:
    """Vector code divides a sine by a cosine, whose errors are absolute."""
    y = library(np.tan, 5)(x)
    quotient = library(np.sin, 4, 1)(x) / library(np.cos, 4, 1)(x)
    return y if y.is_exact else replace(y, limit=np.maximum(y.limit, quotient.limit))


def log_sum_exp(a: Bounded, b: Bounded) -> Bounded:
    gap = apply(lambda u, v: np.where(u == v, 0, -np.abs(u - v)), a, b, ulps=0.5)
    return step(np.maximum, a, b) + softplus(gap)


def erf(x: Bounded) -> Bounded:
    return apply(special("erf"), x, ulps=16, floor=0.5, cheap=True)


def normal_cdf(x: Bounded) -> Bounded:
    # Usually computed as (1 + erf) / 2. The limit admits the tanh form, which ncnn's shader always uses.
    return apply(special("ndtr"), x, ulps=16, floor=0.5, cheap=True)


def gelu(x: Bounded, fast: int = 0) -> Bounded:
    if not fast:
        return x * normal_cdf(x)
    inner = x * (1 + x * x * x.coefficient(0.044715)) * x.coefficient(math.sqrt(2 / math.pi))
    return x * ((1 + tanh(inner)) * 0.5)


def gelu_slope(x: Bounded) -> Bounded:
    return normal_cdf(x) + x * (exp(x * x * -0.5) * x.coefficient(1 / math.sqrt(2 * math.pi)))


def elu(x: Bounded, alpha: float) -> Bounded:
    # Usually computed as exp - 1.
    return select(less(x, 0), apply(np.expm1, x, ulps=3, floor=0.5, cheap=True) * alpha, x)


def silu(x: Bounded) -> Bounded:
    return x * sigmoid(x)


def silu_slope(x: Bounded) -> Bounded:
    share = sigmoid(x)
    return share * (1 + x * (1 - share))


def h_sigmoid(x: Bounded) -> Bounded:
    """Both formulas are usual. The first is the worse near -3, and the second near 0."""
    first, second = clip(x / 6 + 0.5, 0, 1), clip((x + 3) / 6, 0, 1)
    if first.is_exact:
        return first
    budget, limit = np.maximum(first.budget, second.budget), np.maximum(first.limit, second.limit)
    return replace(first, budget=budget, limit=limit)


def h_swish(x: Bounded) -> Bounded:
    return x * h_sigmoid(x)


def h_swish_grad(x: Bounded, dy: Bounded) -> Bounded:
    return select(less(x, -3), 0, select(less(3, x), dy, (x / 3 + 0.5) * dy))


def fast_tanh(x: Bounded) -> Bounded:
    return x * (27 + x * x) / (27 + 9 * (x * x))


def fast_tanh_slope(x: Bounded) -> Bounded:
    square = x * x
    return (27 + square - 48 * square / (3 + square)) / (9 * (3 + square))
