"""The float references of pointwise operations, with the ulps that OpenCL allows each.

functions.py has those that other layers fuse.
"""

import math
from collections.abc import Callable

import numpy as np

from workbench.layers.functions import clip, exp, sigmoid, softplus, tanh
from workbench.numerics.arrays import Array
from workbench.programs.graph import (
    Node,
    apply,
    coefficient,
    either,
    maximum,
    select,
)

Function = Callable[..., Node]


def exact(function: Callable[..., Array], name: str = "") -> Function:
    """A comparison, a floor or the like, which does not round."""
    return lambda *operands: apply(name or function.__name__.lstrip("_"), function, *operands)


def library(function: Callable[..., Array], ulps: float, near_zero: float = 0.0) -> Function:
    """A function of the C library. Fast forms are no more accurate near zero than at `near_zero`."""
    return lambda *xs: apply(function.__name__, function, *xs, ulps=ulps, fast=near_zero)


def special(name: str) -> Callable[[Array], Array]:
    """A function of scipy.special, which is slow to import."""

    def function(x: Array) -> Array:
        import scipy.special

        return getattr(scipy.special, name)(x)

    function.__name__ = name
    return function


less, less_equal = exact(np.less), exact(np.less_equal)
log, sqrt = library(np.log, 3, 1), library(np.sqrt, 3)


def between(x: Node, low: float, high: float) -> Node:
    return apply("comparison", lambda v: (low < v) & (v < high), x)


def classified(test: Callable[[Array], Array]) -> Function:
    """For isnan and isinf, which must be right where nothing else is promised."""
    return lambda x: exact(test)(x.given())


def round_away(x: Array) -> Array:
    return np.copysign(np.floor(np.abs(x) + 0.5), x)


def _ieee_remainder(a: Array, b: Array) -> Array:
    rest = np.fmod(a, 2 * b)  # exact, and it keeps the quotient's parity
    quotient = np.rint(rest / b)
    return np.where(quotient == 0, rest, rest - quotient * b)


def _remainder(function: Callable[..., Array], to_whole: Callable[[Array], Array]) -> Function:
    """Exact in the C library. The limit admits a - whole(a / b) * b, which vector code uses."""

    return lambda a, b: either(exact(function)(a, b), a - exact(to_whole)(a / b) * b)


fmod, remainder = _remainder(np.fmod, np.trunc), _remainder(_ieee_remainder, np.rint)


def tan(x: Node) -> Node:
    """Vector code divides a sine by a cosine, whose errors are absolute."""
    return either(library(np.tan, 5)(x), library(np.sin, 4, 1)(x) / library(np.cos, 4, 1)(x))


def _gap(a: Array, b: Array) -> Array:
    return np.where(a == b, 0, -np.abs(a - b))


def log_sum_exp(a: Node, b: Node) -> Node:
    return maximum(a, b) + softplus(apply("the difference", _gap, a, b, ulps=0.5))


def erf(x: Node) -> Node:
    return apply("erf", special("erf"), x, ulps=16, floor=0.5, fast=0)


def normal_cdf(x: Node) -> Node:
    # Usually computed as (1 + erf) / 2. The tanh form, which ncnn's shader always uses, is a fast one.
    return apply("erf", special("ndtr"), x, ulps=16, floor=0.5, fast=0)


def gelu(x: Node, fast: int = 0) -> Node:
    if not fast:
        return x * normal_cdf(x)
    inner = x * (1 + x * x * coefficient(0.044715)) * coefficient(math.sqrt(2 / math.pi))
    return x * ((1 + tanh(inner)) * 0.5)


def gelu_slope(x: Node) -> Node:
    return normal_cdf(x) + x * (exp(x * x * -0.5) * coefficient(1 / math.sqrt(2 * math.pi)))


def elu(x: Node, alpha: float) -> Node:
    # Usually computed as exp - 1.
    return select(less(x, 0), apply("expm1", np.expm1, x, ulps=3, floor=0.5, fast=0) * alpha, x)


def silu(x: Node) -> Node:
    return x * sigmoid(x)


def silu_slope(x: Node) -> Node:
    share = sigmoid(x)
    return share * (1 + x * (1 - share))


def h_sigmoid(x: Node) -> Node:
    """Both formulas are usual. The first is the worse near -3, and the second near 0."""
    return either(clip(x / 6 + 0.5, 0, 1), clip((x + 3) / 6, 0, 1))


def h_swish(x: Node) -> Node:
    return x * h_sigmoid(x)


def h_swish_grad(x: Node, dy: Node) -> Node:
    return select(less(x, -3), 0, select(less(3, x), dy, (x / 3 + 0.5) * dy))


def fast_tanh(x: Node) -> Node:
    return x * (27 + x * x) / (27 + 9 * (x * x))


def fast_tanh_slope(x: Node) -> Node:
    square = x * x
    return (27 + square - 48 * square / (3 + square)) / (9 * (3 + square))
