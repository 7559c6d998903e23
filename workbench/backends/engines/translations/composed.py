"""Operators that some engine lacks, made of those that it has.

Each is exact, or is the reference's own formula, so that a failure is the engine's and not ours.
That is why expm1 and log1p are not here.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from workbench.backends.engines.network import Network, Value
from workbench.numerics.arrays import Array
from workbench.numerics.formats import FORMATS


def channels(vector: Array, rank: int = 4) -> Array:
    return vector.reshape(1, -1, *[1] * (rank - 2))


def times(n: Network, x: Value, factor: float) -> Value:
    return x if factor == 1 else n.Mul(x, factor)


def _other_ties(n: Network, x: Value, rounded: Value, at_a_tie: Value) -> Value:
    return n.Where(n.Equal(n.Abs(n.Sub(x, rounded)), 0.5), at_a_tie, rounded)


def _scale(n: Network, x: Value, scale: Array, bias: Array | None) -> Value:
    y = n.Mul(x, channels(scale))
    return y if bias is None else n.Add(y, channels(bias))


def _batch_norm(
    n: Network, x: Value, slope: Array, bias: Array, mean: Array, variance: Array, epsilon: float
) -> Value:
    with np.errstate(all="ignore"):
        gain = slope / np.sqrt(variance.astype(np.float64) + epsilon)
        return n.Scale(x, gain, bias - mean * gain)


def _group_norm(
    n: Network, x: Array, gamma: Array, beta: Array, num_groups: int, epsilon: float
) -> Value:
    rows = x.reshape(num_groups, -1)
    ones = np.ones(rows.shape[1])
    y = n.LayerNormalization(rows, ones, 0 * ones, epsilon=epsilon)
    return n.Scale(n.Reshape(y, x.shape), gamma, beta)


def _log_sum_exp(n: Network, x: Value, axes: Any) -> Value:
    largest = FORMATS[n.dtype].largest
    top = n.Clip(n.ReduceMax(x, axes), -largest, largest)
    return n.Add(n.Log(n.ReduceSum(n.Exp(n.Sub(x, top)), axes)), top)


def _gemm(
    n: Network, a: Value, b: Value, c: Value, alpha: float, beta: float, **transposed: int
) -> Value:
    y = times(n, n.MatMul(a, b, **transposed), alpha)
    return y if c is None else n.Add(y, times(n, c, beta))


def attention(n: Network, q: Value, k: Value, v: Value, mask: Value, scale: float) -> Value:
    """Each is (1, heads, rows, features). A row in which every key is masked gives zeros."""
    scores = times(n, n.MatMul(q, n.Transpose(k, perm=(0, 1, 3, 2))), scale)
    if mask is None:
        return n.MatMul(n.Softmax(scores, axis=3), v)
    shares = n.Softmax(n.Add(scores, mask), axis=3)
    open_keys = n.ReduceSum(n.Cast(n.Greater(mask, -math.inf), to=n.dtype), (3,))
    return n.Where(n.Greater(open_keys, 0), n.MatMul(shares, v), 0)


def rotation(n: Network, x: Array, cosines: Array, sines: Array, interleaved: int) -> Value:
    """The two members of each pair lie along `axis`. A half-width cache serves both."""
    _, heads, rows, features = x.shape
    axis, split = (3, (features // 2, -1)) if interleaved else (2, (-1, features // 2))
    pairs, cosines, sines = (
        x.reshape(heads, rows, *split),
        *(cache.reshape(1, rows, *split) for cache in (cosines, sines)),
    )
    first, second = n.Split(pairs, (1, 1), axis=axis, outputs=2)
    turned = n.Concat(n.Neg(second), first, axis=axis)
    return n.Reshape(n.Add(n.Mul(pairs, cosines), n.Mul(turned, sines)), x.shape)


COMPOSED: dict[str, Callable[..., Value]] = {
    "Square": lambda n, x: n.Mul(x, x),
    "Rsqrt": lambda n, x: n.Reciprocal(n.Sqrt(x)),
    "Log10": lambda n, x: n.Mul(n.Log(x), 1 / math.log(10)),
    "Trunc": lambda n, x: n.Where(n.Less(x, 0), n.Ceil(x), n.Floor(x)),
    "Round": lambda n, x: _other_ties(n, x, n.RoundAway(x), n.Mul(n.RoundAway(n.Mul(x, 0.5)), 2)),
    "RoundAway": lambda n, x: _other_ties(n, x, n.Round(x), n.Add(x, n.Mul(n.Sign(x), 0.5))),
    "FloorDiv": lambda n, a, b: n.Floor(n.Div(a, b)),
    "Remainder": lambda n, a, b: n.Sub(a, n.Mul(n.Round(n.Div(a, b)), b)),
    "NotEqual": lambda n, a, b: n.Not(n.Equal(a, b)),
    "Silu": lambda n, x: n.Mul(x, n.Sigmoid(x)),
    "HardSigmoid": lambda n, x, alpha, beta: n.Clip(n.Add(n.Mul(x, alpha), beta), 0, 1),
    "Mish": lambda n, x: n.Mul(x, n.Tanh(n.Softplus(x))),
    "Scale": _scale,
    "ChannelRelu": lambda n, x, slope: n.PRelu(x, channels(slope)),
    "Eltwise": lambda n, *xs, how: reduce(lambda a, b: n.add(how, a, b), xs),
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": lambda n, x, g, b, epsilon: _group_norm(n, x, g, b, len(g), epsilon),
    "ReduceL1": lambda n, x, axes: n.ReduceSum(n.Abs(x), axes),
    "ReduceSumSquare": lambda n, x, axes: n.ReduceSum(n.Square(x), axes),
    "ReduceL2": lambda n, x, axes: n.Sqrt(n.ReduceSumSquare(x, axes)),
    "ReduceLogSum": lambda n, x, axes: n.Log(n.ReduceSum(x, axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "Dense": lambda n, x, w, b: n.Gemm(x, w, b, transB=1),
    "Gemm": _gemm,
    "RotaryEmbedding": rotation,
}
