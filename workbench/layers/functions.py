"""Pointwise functions that several layers share, with the ulps that OpenCL allows each."""

from typing import Any

import numpy as np

from workbench.errors import require
from workbench.layers.bounded import Bounded, apply, step
from workbench.layers.record import Param, Params
from workbench.layers.sums import largest, total

UNDERFLOWS = -200.0  # exp of this is zero in every format that a kernel computes in


def exp(x: Bounded) -> Bounded:
    return apply(np.exp, x, ulps=3, cheap=True)


def tanh(x: Bounded) -> Bounded:
    return apply(np.tanh, x, ulps=5, floor=0.5, cheap=True)


def sigmoid(x: Bounded) -> Bounded:
    # Often computed as (tanh(x / 2) + 1) / 2, which holds an absolute error.
    return apply(lambda v: np.exp(-np.logaddexp(0, -v)), x, ulps=6, floor=0.25, cheap=True)


def softplus(x: Bounded) -> Bounded:
    return apply(lambda v: np.logaddexp(0, v), x, ulps=6, floor=0.5, cheap=True)


def mish(x: Bounded) -> Bounded:
    return x * tanh(softplus(x))


def relu(x: Bounded) -> Bounded:
    return step(lambda v: np.where(v <= 0, 0.0, v), x)


def leaky_relu(x: Bounded, slope: Any) -> Bounded:
    negative = step(lambda v: np.minimum(v, 0), x) * slope
    return step(np.add, relu(x), negative)  # one of the two is zero


def clip(x: Bounded, low: Any, high: Any) -> Bounded:
    return step(lambda v, a, b: np.minimum(np.maximum(v, a), b), x, low, high)


def hard_sigmoid(x: Bounded, alpha: float, beta: float) -> Bounded:
    return clip(x * alpha + beta, 0, 1)


def hard_swish(x: Bounded, alpha: float, beta: float) -> Bounded:
    return x * hard_sigmoid(x, alpha, beta)


def softmax(x: Bounded, axis: int) -> Bounded:
    shifted = apply(lambda v, top: np.maximum(v - top, UNDERFLOWS), x, largest(x, axis), ulps=0.5)
    powers = exp(shifted.staged()).staged()
    return powers / total(powers, axis).staged()


# ncnn's activation_type: the function and its number of activation_params.
_FUSED: dict[int, tuple[Any, int]] = {
    0: (None, 0),
    1: (relu, 0),
    2: (leaky_relu, 1),
    3: (clip, 2),
    4: (sigmoid, 0),
    5: (mish, 0),
    6: (hard_swish, 2),
}


def activation_params(type_id: int = 9, params_id: int = 10) -> tuple[Param, ...]:
    return (
        Param("activation_type", type_id, 0, choices=tuple(_FUSED)),
        Param("activation_params", params_id, (), kind="floats"),
    )


def fused(kind: int, *values: float) -> dict[str, Any]:
    """The keywords of a sample that has a bias and this activation."""
    return {"bias_term": 1, "activation_type": kind, "activation_params": values}


def check_activation(p: Params) -> None:
    needed = _FUSED[p.activation_type][1]
    require(
        len(p.activation_params) >= needed,
        f"activation_type={p.activation_type} needs {needed} activation_params,"
        f" got {p.activation_params}.",
    )


def activated(x: Bounded, p: Params) -> Bounded:
    """The fused activation, which an engine may run as a pass of its own."""
    function, count = _FUSED[p.activation_type]
    return function(x.staged(), *p.activation_params[:count]) if function else x
