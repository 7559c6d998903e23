"""PyTorch's core operators in primitives. Each rule takes ATen's arguments, and gives None to be opaque.

PyTorch's own decompositions bring the other operators down to these.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from workbench.layers import functions as fn
from workbench.layers import operations as ops
from workbench.numerics.arrays import Array
from workbench.programs.convolution import Window, convolve, patches
from workbench.programs.graph import Node, coefficient, joined
from workbench.references import rules
from workbench.references.rules import number

# They only copy the elements of the arguments at these positions, or put zeros.
MOVES: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(("clone", "cat", "stack", "flip", "roll", "repeat", "diag_embed"), (0,)),
    **dict.fromkeys(("index", "_unsafe_index", "index_select", "gather", "take"), (0,)),
    **dict.fromkeys(("embedding", "masked_select", "im2col", "lift_fresh_copy"), (0,)),
    **{f"{how}_pad{n}d": (0,) for how in ("reflection", "replication") for n in (1, 2, 3)},
    **{f"{how}_scatter": (0, 1) for how in ("slice", "select", "diagonal", "as_strided")},
}
BLIND = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "zero"),
}
_NUMPY_NAMES = {
    "mul": "multiply",
    "neg": "negative",
    "abs": "absolute",
    "pow": "power",
    "sigmoid": "expit",
    "special_ndtr": "ndtr",
}


def _scaled(x: Any, alpha: float) -> Node:
    return number(x) if alpha == 1 else number(x) * number(alpha)


def _div(a: Any, b: Any, rounding_mode: str | None = None) -> Node:
    quotient = rules.divide(number(a), number(b))
    return ops.exact(getattr(np, rounding_mode))(quotient) if rounding_mode else quotient


def _elu(x: Node, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Node:
    return _scaled(ops.elu(x, alpha), scale) if input_scale == 1 else None  # type: ignore[return-value]


def _softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    z = _scaled(x, beta)
    return rules.select(ops.less(number(threshold), z), x, _scaled(fn.softplus(z), 1 / beta))


_POINTWISE: dict[str, Any] = {
    "add": lambda a, b, alpha=1: number(a) + _scaled(b, alpha),
    "sub": lambda a, b, alpha=1: rules.subtract(number(a), _scaled(b, alpha)),
    "rsub": lambda a, b, alpha=1: rules.subtract(number(b), _scaled(a, alpha)),
    "div": _div,
    "relu": fn.relu,
    "leaky_relu": lambda x, slope=0.01: fn.leaky_relu(x, number(slope)),
    "clamp": lambda x, min=None, max=None: rules.clip(x, min, max),
    "clamp_min": rules.clip,
    "clamp_max": lambda x, high: rules.clip(x, None, high),
    "hardtanh": lambda x, low=-1, high=1: rules.clip(x, low, high),
    "hardsigmoid": ops.h_sigmoid,
    "hardswish": ops.h_swish,
    "gelu": lambda x, approximate="none": ops.gelu(x, approximate == "tanh"),
    "elu": _elu,
    "softplus": _softplus,
    "mish": fn.mish,
    "masked_fill": lambda x, mask, value: rules.select(mask, number(value), x),
    "fill": lambda x, value: number(value),
}


def pointwise(name: str) -> Any:
    return _POINTWISE.get(name) or rules.pointwise(_NUMPY_NAMES.get(name, name))


def _reduce(how: str, x: Node, dim: Any = None, keepdim: bool = False, **_: Any) -> Node:
    if isinstance(dim, Node):  # max and min also take two tensors
        return (pointwise(f"{how}imum"))(x, dim)
    return rules.reduce(how, x, None if dim in ([], ()) else dim)


def _var_mean(
    x: Node,
    dim: Any = None,
    unbiased: bool = True,
    *_: Any,
    correction: Any = None,
    **keywords: Any,
) -> tuple[Node, Node]:
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    return rules.variance(x, dim or None, int(unbiased) if correction is None else correction)


def _softmax(x: Node, dim: int, *_: Any, may_be_masked: bool = False) -> Node:
    x = x if x.shape else x.reshape(1)
    top = rules.reduce("max", x, dim)
    powers = rules.exp(rules.subtract(x, fn.guarded(top, -np.inf, 0) if may_be_masked else top))
    total = rules.reduce("sum", powers, dim)
    return powers / (fn.guarded(total, 0, 1) if may_be_masked else total)


def _log_softmax(x: Node, dim: int, *_: Any) -> Node:
    shifted = rules.subtract(x, rules.reduce("max", x, dim))
    return rules.subtract(shifted, ops.log(rules.reduce("sum", rules.exp(shifted), dim)))


def _addmm(bias: Node, a: Node, b: Node, beta: float = 1, alpha: float = 1) -> Node:
    bias = bias.reshape(-1, 1) if len(b.shape) == 1 else bias
    if alpha == beta == 1:
        return rules.matmul(a, b, bias)
    product = _scaled(rules.matmul(a, b), alpha)
    return product + _scaled(bias, beta) if beta else product


def _each(values: Any, rank: int) -> list[int]:
    return [int(n) for n in np.broadcast_to(values, rank)]


def _padded(x: Node, sides: Sequence[Sequence[int]], value: float = 0) -> Node:
    """The last axes, cut where a side is negative."""
    widths = np.array([*[(0, 0)] * (len(x.shape) - len(sides)), *sides])
    if not widths.any():
        return x
    kept = tuple(
        slice(max(-a, 0), n - max(-b, 0)) for (a, b), n in zip(widths, x.shape, strict=True)
    )
    grown = np.maximum(widths, 0)
    return joined(lambda v, fill: np.pad(v[kept], grown, constant_values=fill), x, number(value))


def _convolution(x: Node, weight: Node, bias: Node | None, *geometry: Any) -> Node:
    *sizes, transposed, extra, groups = geometry
    rank, taps = len(weight.shape) - 2, weight.shape[2:]
    strides, pads, dilations, extra = (_each(each, rank) for each in (*sizes, extra))
    sides = [(pad, pad) for pad in pads]
    if transposed:  # a convolution of the input with zeros between its elements
        reaches = [d * (k - 1) - pad for d, k, pad in zip(dilations, taps, pads, strict=True)]
        sides = [(reach, reach + more) for reach, more in zip(reaches, extra, strict=True)]
        x, strides = x.move(partial(_stuffed, strides)), [1] * rank
        grouped = weight.reshape(groups, -1, *weight.shape[1:])
        weight = grouped.move(lambda w: w.swapaxes(1, 2).reshape(-1, w.shape[1], *taps))
    x = _padded(x, sides)
    windows = list(map(Window, x.shape[2:], taps, strides, dilations))
    has_tiles = max(taps) > 1 and max(strides) == 1
    tiles = tuple(dilations) if has_tiles else None
    return convolve(x, weight, bias, windows, groups, mirrored=transposed, dilations=tiles)


def _stuffed(strides: Sequence[int], x: Array) -> Array:
    lengths = [(n - 1) * step + 1 for n, step in zip(x.shape[2:], strides, strict=True)]
    whole = np.zeros((*x.shape[:2], *lengths), x.dtype)
    whole[:, :, *(slice(None, None, step) for step in strides)] = x
    return whole


def _pooled(how: str, x: Node, taps: list[int], steps: Any, pads: Any, gaps: Any, out: Any) -> Node:
    """`out` has the lengths of the pooled axes."""
    rank = len(taps)
    sizes = (_each(each, rank) for each in (steps or taps, gaps, pads))
    windows = list(map(Window, x.shape[-rank:], taps, *sizes))
    ends = [
        (n - 1) * w.stride + w.extent - w.length - w.before
        for n, w in zip(out, windows, strict=True)
    ]
    sides = [(w.before, end) for w, end in zip(windows, ends, strict=True)]
    padded = _padded(x, sides, -np.inf if how == "max" else 0)
    terms = padded.move(lambda v: patches(v.reshape(-1, *v.shape[-rank:]), windows))
    result = rules.reduce(how, terms, range(1, rank + 1))
    result.op.axes.update({i + 1: f"tap {axis}" for i, axis in enumerate("dhw"[-rank:])})
    return result.reshape(*x.shape[:-rank], *out)


def _max_pool(rank: int, x: Node, kernel: Any, stride: Any = (), *rest: Any) -> Node:
    pads, gaps = [*rest, *[0, 1][len(rest) :]][:2]
    pool = getattr(torch.ops.aten, f"max_pool{rank}d_with_indices")
    out = pool(torch.zeros(1, *x.shape[-rank:]), kernel, stride, *rest)[0].shape[1:]
    return _pooled("max", x, _each(kernel, rank), stride, pads, gaps, out)


def _avg_pool(rank: int, x: Node, kernel: Any, stride: Any = (), pads: Any = 0, *rest: Any) -> Node:
    """PyTorch says what the divisors are: the sums of ones, over their averages."""
    pool = partial(getattr(torch.ops.aten, f"avg_pool{rank}d"), torch.ones(1, *x.shape[-rank:]))
    geometry = kernel, stride, _each(pads, rank)
    divisors = (pool(*geometry, bool(rest and rest[0]), True, 1) / pool(*geometry, *rest))[
        0
    ].round()
    sums = _pooled("sum", x, _each(kernel, rank), stride, pads, 1, divisors.shape)
    return sums / coefficient(divisors.numpy())


def _adaptive_avg_pool(x: Node, out: Sequence[int]) -> Node | None:
    taps, rests = np.divmod(x.shape[-len(out) :], out)
    return None if rests.any() else _avg_pool(len(out), x, taps.tolist())


def _constant_pad(x: Node, pad: Sequence[int], value: float = 0) -> Node:
    return _padded(x, np.reshape(pad, (-1, 2))[::-1].tolist(), value)


def _triangle(keep: Any, x: Node, diagonal: int = 0) -> Node:
    return rules.select(coefficient(keep(np.ones(x.shape[-2:]), diagonal)), x, number(0))


FUNCTIONS: dict[str, Any] = {
    **{how: partial(_reduce, how) for how in ("sum", "max", "min", "prod", "mean")},
    "amax": partial(_reduce, "max"),
    "amin": partial(_reduce, "min"),
    "var": lambda *args, **keywords: _var_mean(*args, **keywords)[0],
    "var_mean": _var_mean,
    "linalg_vector_norm": lambda x, order=2, dim=None, *_, **k: rules.norm(x, order, dim or None),
    "cumsum": lambda x, dim, **_: rules.cumsum(x, dim),
    "_softmax": _softmax,
    "_safe_softmax": partial(_softmax, may_be_masked=True),
    "_log_softmax": _log_softmax,
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "_int_mm"), lambda a, b, *_: rules.matmul(a, b)),
    **dict.fromkeys(("addmm", "addmv", "baddbmm"), _addmm),
    "convolution": _convolution,
    **{f"max_pool{n}d_with_indices": partial(_max_pool, n) for n in (2, 3)},
    **{f"avg_pool{n}d": partial(_avg_pool, n) for n in (2, 3)},
    **{f"_adaptive_avg_pool{n}d": _adaptive_avg_pool for n in (2, 3)},
    "constant_pad_nd": _constant_pad,
    "tril": partial(_triangle, np.tril),
    "triu": partial(_triangle, np.triu),
}
