"""Pointwise functions that several layers share, with the ulps that OpenCL allows each."""

from typing import Any

import numpy as np

from workbench.errors import require
from workbench.layers.record import Param, Params
from workbench.numerics.arrays import Array
from workbench.programs.graph import Node, apply, guarded, maximum, minimum, reduce


def exp(x: Node) -> Node:
    return apply("exp", np.exp, x, ulps=3, fast=0, positive=True)


def tanh(x: Node) -> Node:
    return apply("tanh", np.tanh, x, ulps=5, floor=0.5, fast=0)


def _logistic(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x))


def sigmoid(x: Node) -> Node:
    # Often computed as (tanh(x / 2) + 1) / 2, which holds an absolute error.
    return apply("sigmoid", _logistic, x, ulps=6, floor=0.25, fast=0)


def softplus(x: Node) -> Node:
    return apply("softplus", lambda v: np.logaddexp(0, v), x, ulps=6, floor=0.5, fast=0)


def mish(x: Node) -> Node:
    return x * tanh(softplus(x))


def relu(x: Node) -> Node:
    return maximum(x, 0)


def leaky_relu(x: Node, slope: Any) -> Node:
    negative = minimum(x, 0) * slope
    return apply("select", np.add, relu(x), negative)  # one of the two is zero


def clip(x: Node, low: Any, high: Any) -> Node:
    return minimum(maximum(x, low), high)


def hard_sigmoid(x: Node, alpha: float, beta: float) -> Node:
    return clip(x * alpha + beta, 0, 1)


def hard_swish(x: Node, alpha: float, beta: float) -> Node:
    return x * hard_sigmoid(x, alpha, beta)


def softmax(x: Node, along: dict[int, str], may_be_masked: bool = False) -> Node:
    """If it `may_be_masked`, a row of nothing but −∞ gives zeros."""
    top = reduce("max", x, along)
    top = (guarded(top, -np.inf, 0) if may_be_masked else top).given()
    powers = exp(x - top)
    total = reduce("sum", powers, along)
    return powers / (guarded(total, 0, 1) if may_be_masked else total)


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


def activated(x: Node, p: Params) -> Node:
    function, count = _FUSED[p.activation_type]
    return function(x, *p.activation_params[:count]) if function else x
