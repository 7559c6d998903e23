"""A reference, recorded once as a graph. Calling it on Nodes in place of arrays records it."""

from __future__ import annotations

import itertools
import linecache
import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np

from workbench.numerics.arrays import Array, Shape, axis_names
from workbench.programs.primitives import (
    ANNOTATIONS,
    Add,
    Constant,
    Either,
    Function,
    Given,
    Input,
    Move,
    Multiply,
    Primitive,
    Products,
    Reduce,
    Via,
    Wide,
)

_HERE = str(Path(__file__).parent)
_LONGEST_QUOTE = 48  # characters
_REPEATS = 4  # of the nodes that one place in a loop makes, from each end
# While a user's function is traced: its code, and the instruction that is running.
ORIGIN: ContextVar[tuple[CodeType, int] | None] = ContextVar("origin", default=None)


class Node:
    """One array of a reference: what makes it from which others, and the line that said so."""

    __array_ufunc__ = None  # so that `array * node` comes to __rmul__

    def __init__(self, op: Primitive, operands: Sequence[Node], shape: Shape) -> None:
        self.op, self.operands, self.shape = op, tuple(operands), tuple(shape)
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith(_HERE):
            frame = frame.f_back
        self._origin = ORIGIN.get() or (frame.f_code, frame.f_lasti)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def only_moves(self) -> bool:
        return isinstance(self.op, (Move, *ANNOTATIONS))

    @property
    def where(self) -> str:
        """Such as `norm.py:7 (x * x)`."""
        return _quoted(*self._origin)

    def move(self, rearrange: Callable[[Array], Array]) -> Node:
        return joined(rearrange, self)

    def __getitem__(self, index: Any) -> Node:
        return self.move(lambda array: array[index])

    def reshape(self, *shape: int) -> Node:
        return self.move(lambda array: array.reshape(shape))

    def transpose(self, *axes: int) -> Node:
        return self.move(lambda array: array.transpose(axes))

    def pad(self, widths: list[tuple[int, int]], value: float = 0.0) -> Node:
        if not np.any(widths):
            return self
        inside = tuple(slice(n, n + m) for (n, _), m in zip(widths, self.shape, strict=True))
        shape = np.add(self.shape, np.sum(widths, 1))

        def padded(array: Array, fill: Array) -> Array:
            whole = np.full(shape, fill, array.dtype)
            whole[inside] = array
            return whole

        return joined(padded, self, constant(value))

    def via(self, size: Any, stored: bool = True) -> Node:
        return _pointwise(Via(stored), self, size)

    def given(self) -> Node:
        return _pointwise(Given(), self)

    def wide(self) -> Node:
        return _pointwise(Wide(), self)

    def __neg__(self) -> Node:
        return apply("negative", np.negative, self)

    def __abs__(self) -> Node:
        return apply("abs", np.abs, self, positive=True)

    def __add__(self, other: Any) -> Node:
        return _pointwise(Add(), self, other)

    def __sub__(self, other: Any) -> Node:
        return _pointwise(Add(-1), self, other)

    def __rsub__(self, other: Any) -> Node:
        return _pointwise(Add(-1), other, self)

    def __mul__(self, other: Any) -> Node:
        return _pointwise(Multiply(), self, other)

    def __truediv__(self, other: Any) -> Node:
        return divide(self, other)

    def __rtruediv__(self, other: Any) -> Node:
        return divide(other, self)

    __radd__ = __add__
    __rmul__ = __mul__


def constant(values: Any) -> Node:
    """A parameter, which is given in float32."""
    with np.errstate(over="ignore"):
        return coefficient(np.asarray(values, np.float32))


def coefficient(values: Any) -> Node:
    """A number that the kernel works out for itself, such as a count."""
    return Node(Constant(np.asarray(values, np.float64)), (), np.shape(values))


def joined(rearrange: Callable[..., Array], *operands: Node) -> Node:
    """Concatenate, select or otherwise move the elements of several operands."""
    blanks = (np.broadcast_to(np.int8(0), x.shape) for x in operands)
    return Node(Move(rearrange), operands, rearrange(*blanks).shape)


def apply(name: str, function: Callable[..., Array], *operands: Any, **traits: Any) -> Node:
    return _pointwise(Function(name, function, **traits), *operands)


def divide(a: Any, b: Any, fast: float | None = 0.0) -> Node:
    return apply("division", np.divide, a, b, ulps=2.5, fast=fast)


def maximum(a: Any, b: Any) -> Node:
    return apply("maximum", np.maximum, a, b)


def minimum(a: Any, b: Any) -> Node:
    return apply("minimum", np.minimum, a, b)


def select(condition: Node, if_true: Any, if_false: Any) -> Node:
    return apply("select", np.where, condition, if_true, if_false)


def guarded(x: Node, bad: float, instead: float) -> Node:
    """`x`, with another value wherever it is `bad`."""
    return apply("guard", lambda v: np.where(v == bad, instead, v), x, positive=bad == 0)


def either(first: Node, second: Node) -> Node:
    return _pointwise(Either(), first, second)


def reduce(how: Any, x: Node, axes: Mapping[int, str], running: bool = False) -> Node:
    """`axes` says what the index along each is called, for findings."""
    named = {axis % len(x.shape): name for axis, name in axes.items()}
    shape = tuple(1 if axis in named else n for axis, n in enumerate(x.shape))
    return Node(Reduce(how, named, running), (x,), shape)


def mean(x: Node, axes: Mapping[int, str]) -> Node:
    sums = reduce("sum", x, axes, running=True)
    return sums / coefficient(x.size // sums.size)


def as_matrices(a: Array, b: Array, start: Any, product: Callable[..., Array]) -> Array:
    return product(a, b, start)


def matmul(a: Node, b: Node, bias: Node | None = None, term: str = "k", **traits: Any) -> Node:
    """a @ b + bias, with numpy's batching."""
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    op = Products(as_matrices, {len(a.shape) - 1: term}, **traits)
    return Node(op, (a, b) if bias is None else (a, b, bias), shape)


def _pointwise(op: Primitive, *operands: Any) -> Node:
    nodes = [x if isinstance(x, Node) else constant(x) for x in operands]
    return Node(op, nodes, np.broadcast_shapes(*(x.shape for x in nodes)))


@cache
def _quoted(code: CodeType, offset: int) -> str:
    first, last, start, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    line = linecache.getline(code.co_filename, first or 0).encode()
    text = line[start : end if first == last else None].decode().strip()
    if first != last or len(text) > _LONGEST_QUOTE:
        call = re.match(r"[\w.]+(?=\()", text) if first != last or text.endswith(")") else None
        # The operation that was done last stands at the end.
        text = f"{call[0]}(...)" if call else f"...{text[3 - _LONGEST_QUOTE :]}"
    file = Path(code.co_filename)
    is_a_cell = file.parent.name.startswith("ipykernel_") or file.name.startswith("<")
    place = f"line {first} of {code.co_name}" if is_a_cell else f"{file.name}:{first}"
    return f"{place} `{text}`" if text else place


def ancestors(nodes: Iterable[Node], for_value: bool = False) -> list[Node]:
    """These nodes and all that they are made from, each after its operands."""
    ordered: dict[Node, None] = {}
    stack = [(node, False) for node in reversed(list(nodes))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            ordered[node] = None
        elif node not in ordered:
            skips = for_value and isinstance(node.op, ANNOTATIONS)
            operands = node.operands[:1] if skips else node.operands
            stack += [(node, True), *((x, False) for x in reversed(operands))]
    return list(ordered)


@dataclass(frozen=True, eq=False)
class Program:
    """It stands for its reference only on data that gives each of the `guards` its value."""

    outputs: tuple[Node, ...]
    guards: Mapping[Node, Array] = field(default_factory=dict)
    known: dict[Any, Any] = field(default_factory=dict, init=False)  # of it, for any data

    @cached_property
    def nodes(self) -> list[Node]:
        return ancestors(self.outputs)

    @cached_property
    def live(self) -> list[Node]:
        """Those that have a say in the values."""
        return ancestors(self.outputs, for_value=True)

    @cached_property
    def largest(self) -> int:
        """The elements of its largest node."""
        return max(node.size for node in self.nodes)

    @cached_property
    def typical(self) -> list[Node]:
        """The live ones, less those from the middle of a long loop."""

        def first_ones(nodes: Iterable[Node]) -> Iterable[Node]:
            seen: Counter[Any] = Counter()
            for node in nodes:
                seen[key := (node._origin, type(node.op), getattr(node.op, "name", ""))] += 1
                if seen[key] <= _REPEATS or not node.operands:
                    yield node

        kept = {*first_ones(self.live), *first_ones(reversed(self.live))}
        return [node for node in self.live if node in kept]

    @cached_property
    def sums(self) -> list[Node]:
        return [node for node in self.live if is_sum(node)]

    @cached_property
    def wide(self) -> set[Node]:
        """Those that stay in float32 at any precision."""
        return set(ancestors(n.operands[0] for n in self.nodes if isinstance(n.op, Wide)))

    @cached_property
    def positive(self) -> set[Node]:
        """Those that no rounding makes negative."""
        found: set[Node] = set()
        for node in self.nodes:
            match node.op:
                case Constant(value):
                    is_positive = bool((value >= 0).all())
                case Function(name="select"):
                    is_positive = found.issuperset(node.operands[1:])
                case Function() if node.op.name != "division":
                    is_positive = node.op.positive
                case Multiply() if node.operands[0] is node.operands[1]:
                    is_positive = True
                case Add(-1):
                    is_positive = False
                case _:
                    is_positive = bool(node.operands) and found.issuperset(node.operands)
            if is_positive:
                found.add(node)
        return found


def is_sum(node: Node) -> bool:
    """It has an accumulator that rounds."""
    match node.op:
        case Reduce("sum") | Products(integer=False):
            return True
    return False


def maximum_in(node: Node) -> Node | None:
    """The maximum along axes that this is, perhaps guarded or moved."""
    if isinstance(node.op, Reduce | Add | Multiply) or not node.operands:
        return node if getattr(node.op, "how", "") == "max" else None
    is_select = getattr(node.op, "name", "") == "select"
    return next(filter(None, map(maximum_in, node.operands[is_select : 1 + 2 * is_select])), None)


def term_shape(node: Node) -> Shape:
    """How the terms of a Reduce or a Products are numbered."""
    return tuple(node.operands[0].shape[axis] for axis in node.op.axes)


def term_rows(node: Node, values: Array) -> Array:
    """Values in the shape of the node's first operand, with one sum's terms in each row."""
    axes = list(node.op.axes)
    return np.moveaxis(values, axes, range(-len(axes), 0)).reshape(-1, math.prod(term_shape(node)))


def spread_terms(node: Node, values: Array) -> Array:
    """One value for each term, shaped to broadcast against the node's first operand."""
    shape = node.operands[0].shape
    return values.reshape([n if axis in node.op.axes else 1 for axis, n in enumerate(shape)])


def leaf(
    key: int | str, shape: Shape, name: str = "", axes: Sequence[str] = (), dtype: str = ""
) -> Node:
    is_weight = isinstance(key, str)
    axes = axes or (
        [f"axis {i}" for i in range(len(shape))] if is_weight else axis_names(len(shape))
    )
    name = name or (str(key) if is_weight else f"input {key}")
    return Node(Input(key, name, tuple(axes), dtype), (), shape)
