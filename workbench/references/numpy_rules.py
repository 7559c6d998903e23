"""numpy's functions in primitives. Each rule takes numpy's arguments, and gives None to be opaque."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from workbench.programs.graph import Node, joined
from workbench.references import rules
from workbench.references.rules import number

# They only copy the elements of their first argument, or put zeros.
MOVES = {
    *("concatenate", "stack", "hstack", "vstack", "dstack", "column_stack", "block", "copy"),
    *("reshape", "ravel", "flatten", "repeat", "tile", "roll", "take", "take_along_axis"),
    *("diag", "diagflat", "delete", "resize", "compress", "getitem", "ascontiguousarray"),
}
# Their results do not depend on their arguments' values.
BLIND = {"zeros_like", "ones_like", "empty_like", "shape", "ndim", "size", "result_type"}
REDUCTIONS = {"add": "sum", "maximum": "max", "minimum": "min", "multiply": "prod"}


def _reduce(how: str, a: Node, axis: Any = None, *_: Any, **keywords: Any) -> Node | None:
    if "where" in keywords:
        return None
    result = rules.reduce(how, a, axis)
    start = keywords.get("initial")
    if start is None:
        return result
    name = next(name for name, each in REDUCTIONS.items() if each == how)
    return rules.pointwise(name)(result, start)


def _var(a: Node, axis: Any = None, *_: Any, ddof: float = 0, **keywords: Any) -> Node:
    return rules.variance(a, axis, keywords.get("correction", ddof))[0]


def _norm(x: Node, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Node | None:
    if ord in (None, "fro"):
        return rules.norm(x, 2, axis)
    return rules.norm(x, ord, axis) if len(rules.axes_of(x, axis)) == 1 else None


def _cumsum(a: Node, axis: int | None = None, dtype: Any = None) -> Node:
    return rules.cumsum(a.reshape(-1), 0) if axis is None else rules.cumsum(a, axis)


def _tensordot(a: Node, b: Node, axes: Any = 2) -> Node:
    if np.ndim(axes) == 0 if not isinstance(axes, tuple | list) else False:
        axes = range(-axes, 0), range(axes)
    left, right = list(range(len(a.shape))), [-1 - i for i in range(len(b.shape))]
    for i, j in zip(*map(np.atleast_1d, axes), strict=True):
        right[j] = left[i]
    return rules.contracted(a, left, b, right, ())[0]


def _dot(a: Any, b: Any) -> Node:
    a, b = number(a), number(b)
    return _tensordot(a, b, (-1, -min(len(b.shape), 2))) if a.shape and b.shape else a * b


def _einsum(subscripts: Any, *operands: Node, **_: Any) -> Node | None:
    if not isinstance(subscripts, str):
        return None
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    texts = inputs.split(",")
    spans = [len(x.shape) - len(t.replace("...", "")) for t, x in zip(texts, operands, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))

    def spelled(text: str, span: int) -> list[str]:
        return list(text.replace("...", "9876543210"[10 - span :]))

    labelled = [(x, spelled(t, n)) for x, t, n in zip(operands, texts, spans, strict=True)]
    wanted = spelled(output, max(spans))
    lengths = {pair for x, labels in labelled for pair in zip(labels, x.shape, strict=True)}
    if len(lengths) > len(dict(lengths)) or any(len({*ls}) < len(ls) for _, ls in labelled):
        return None  # a broadcast axis, or a diagonal
    (x, labels), *rest = labelled
    while rest:
        (other, theirs), *rest = rest
        x, labels = rules.contracted(
            x, labels, other, theirs, {*wanted, *(c for _, ls in rest for c in ls)}
        )
    summed = [i for i, label in enumerate(labels) if label not in wanted]
    x = rules.reduce("sum", x, summed) if summed else x
    return x.transpose(*map(labels.index, wanted), *summed)


def _pad(array: Node, pad_width: Any, mode: Any = "constant", **keywords: Any) -> Node | None:
    fill = keywords.pop("constant_values", 0)
    if keywords or np.size(fill) > 1 or isinstance(fill, Node) or isinstance(pad_width, Node):
        return None
    if mode == "constant":
        return joined(lambda x, v: np.pad(x, pad_width, constant_values=v), array, number(fill))
    is_a_copy = mode in ("edge", "reflect", "symmetric", "wrap")
    return array.move(lambda x: np.pad(x, pad_width, mode)) if is_a_copy else None


def _triangle(keep: Callable[..., Any], m: Node, k: int = 0) -> Node:
    mask = rules.coefficient(keep(np.ones(m.shape[-2:]), k))
    return rules.select(mask, m, number(0))


def _clip(a: Any, a_min: Any = None, a_max: Any = None, **keywords: Any) -> Node:
    return rules.clip(number(a), keywords.get("min", a_min), keywords.get("max", a_max))


FUNCTIONS: dict[str, Any] = {
    **{how: partial(_reduce, how) for how in ("sum", "max", "min", "prod", "mean")},
    "amax": partial(_reduce, "max"),
    "amin": partial(_reduce, "min"),
    "var": _var,
    "std": lambda *args, **keywords: rules.sqrt(_var(*args, **keywords)),
    "norm": _norm,
    "cumsum": _cumsum,
    "matmul": rules.matmul,
    "dot": _dot,
    "inner": lambda a, b: _tensordot(a, b, (-1, -1)),
    "outer": lambda a, b: a.reshape(-1, 1) * b.reshape(1, -1),
    "tensordot": _tensordot,
    "einsum": _einsum,
    "pad": _pad,
    "tril": partial(_triangle, np.tril),
    "triu": partial(_triangle, np.triu),
}
POINTWISE: dict[str, Any] = {
    "where": rules.pointwise("where"),
    "clip": _clip,
    "full_like": lambda a, fill_value, *_, **keywords: number(fill_value),
    **dict.fromkeys(("round", "nan_to_num", "isneginf", "isposinf", "isclose", "astype")),
}
