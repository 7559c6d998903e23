"""Slips in index arithmetic: masks, heads, strides, and sums that run past their end."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from workbench.numerics.arrays import Array
from workbench.programs.graph import Node, Program, as_matrices
from workbench.programs.mutant import Mutant
from workbench.programs.primitives import (
    ANNOTATIONS,
    Add,
    Constant,
    Function,
    Input,
    Move,
    Multiply,
    Products,
    Reduce,
)
from workbench.programs.values import Values, value_of

HIDES = -1e4  # the least that is added to a score to hide it
_HEAD_MAPS: dict[str, Callable[[Array, int, int], Array]] = {
    "h // {group}": lambda h, heads, group: h // group,
    "h % {heads}": lambda h, heads, group: h % heads,
    "h // {heads}": lambda h, heads, group: h // heads % heads,
    "h % {group}": lambda h, heads, group: h % group % heads,
    "0": lambda h, heads, group: 0 * h,
}


def _mask_of(node: Node) -> tuple[Node, float, float] | None:
    """The constant by which the node hides elements, and its values where it keeps and hides them."""
    for i, mask in enumerate(node.operands):
        if not isinstance(mask.op, Constant) or mask.size < 3:
            continue
        low, high = mask.op.value.min(), mask.op.value.max()
        if low == high or not ((mask.op.value == low) | (mask.op.value == high)).all():
            continue
        match node.op:
            case Function("select") if i == 0:
                hides_if_true = isinstance(node.operands[1].op, Constant)
                return (mask, low, high) if hides_if_true else (mask, high, low)
            case Add(1) if low <= HIDES and high == 0:
                return mask, high, low
            case Multiply() if (low, high) == (0, 1):
                return mask, high, low
    return None


def _shifted(kept: Array, step: int) -> Array:
    """Along the last axis. A causal or windowed mask goes on along its diagonals."""
    rows, columns = (1, *kept.shape)[-2:]
    if rows > 1 and (kept[..., 1:, 1:] == kept[..., :-1, :-1]).all():
        line = np.concatenate([kept[..., :0:-1, 0], kept[..., 0, :]], -1)
        places = np.arange(columns) - np.arange(rows)[:, None] + rows - 1
        return line.take(places - step, -1, mode="clip")
    return kept.take(np.arange(columns) - step, -1, mode="clip")


def _variants(node: Node, make: Callable[[Array], dict[str, Array]]) -> Iterator[Mutant]:
    if not (found := _mask_of(node)):
        return
    mask, keeps, hides = found
    kept = mask.op.value == keeps
    for how, other in make(kept).items():
        if (other != kept).any():
            change = partial(_given, np.where(other, keeps, hides))
            yield Mutant(mask, "term", f"the mask at {node.where} {how}", change, "Check its test.")


def _given(value: Array, values: Values) -> Array:
    return value


def moved_masks(node: Node) -> Iterator[Mutant]:
    def make(kept: Array) -> dict[str, Array]:
        right, left = _shifted(kept, 1), _shifted(kept, -1)
        return {
            "lets one element too many through at its end": kept | right,
            "hides one element too many at its end": kept & left,
            "lets one element too many through at its start": kept | left,
            "hides one element too many at its start": kept & right,
            "is missing": np.ones_like(kept),
        }

    return _variants(node, make)


def finite_masks(node: Node) -> Iterator[Mutant]:
    """Where scores are lower still, what a finite number hides gets all the weight."""
    for x in node.operands:
        if isinstance(x.op, Constant) and np.isneginf(x.op.value).any():
            slip = f"the mask at {node.where} hides with a finite number, such as {HIDES:,.0f}"
            change = partial(_given, np.maximum(x.op.value, HIDES))
            yield Mutant(x, "formula", slip, change, "Use −∞.", is_rough=True)


def other_corners(node: Node) -> Iterator[Mutant]:
    """With fewer queries than keys, a causal mask may start from the first key or end at the last."""

    def make(kept: Array) -> dict[str, Array]:
        rows, columns = (kept.shape[-1], *kept.shape)[-2:]
        return {
            "is aligned to the top left, where the reference's is to the bottom right": _shifted(
                kept, rows - columns
            ),
            "is aligned to the bottom right, where the reference's is to the top left": _shifted(
                kept, columns - rows
            ),
        }

    return _variants(node, make)


def _repeat_of(node: Node) -> tuple[int, int, str] | None:
    """If it repeats the heads of its operand: how many there are, how often, and by which map."""
    if not isinstance(node.op, Move) or len(node.operands) > 1:
        return None
    source = node.operands[0]
    group, rest = divmod(node.size, source.size)
    if rest or group < 2 or len(source.shape) < 3:
        return None
    labels = np.arange(source.size).reshape(source.shape)
    moved, inner = node.op.rearrange(labels).ravel(), math.prod(source.shape[-2:])
    heads = next((n for n in source.shape[-3::-1] if n > 1), 1)
    for name in list(_HEAD_MAPS)[:2] if heads > 1 else ():
        picks = _HEAD_MAPS[name](np.arange(heads * group), heads, group)
        if np.array_equal(moved, labels.reshape(-1, heads, inner)[:, picks].ravel()):
            return heads, group, name
    return None


def _remapped(node: Node, heads: int, picks: Array, values: Values) -> Array:
    source = values[node.operands[0]]
    return source.reshape(-1, heads, math.prod(source.shape[-2:]))[:, picks].reshape(node.shape)


def other_heads(program: Program) -> Iterator[Mutant]:
    """For grouped-query attention. Keys and values go wrong together."""
    repeats: dict[tuple[int, int, str], list[Node]] = {}
    for node in program.typical if any(isinstance(n.op, Products) for n in program.live) else ():
        if repeat := _repeat_of(node):
            repeats.setdefault(repeat, []).append(node)
    for (heads, group, right), nodes in repeats.items():
        for wrong in (name for name in _HEAD_MAPS if name != right):
            picks = _HEAD_MAPS[wrong](np.arange(heads * group), heads, group)
            ours, theirs = (each.format(heads=heads, group=group) for each in (wrong, right))
            slip = f"head h reads the shared head {ours}, where {nodes[0].where} gives it {theirs}"
            first, *others = (
                Mutant(node, "broadcast", slip, partial(_remapped, node, heads, picks))
                for node in nodes
            )
            yield replace(first, advice="Check the head mapping.", also=tuple(others))


def _next_rows(x: Array, count: int) -> Array:
    """The first elements of the row after each one. Nothing is known of what follows the last."""
    rows = x.reshape(-1, x.shape[-1])[1:, :count]
    return np.concatenate([rows, np.zeros((1, count))]).reshape(*x.shape[:-1], count)


def overruns(node: Node, counts: Iterable[int]) -> Iterator[Mutant]:
    """A sum along rows whose last tile is not bounded."""
    x = node.operands[0]
    is_a_sum = isinstance(node.op, Reduce) and node.op.how == "sum"
    if not (is_a_sum or getattr(node.op, "function", 0) is as_matrices):
        return

    def change(count: int, values: Values) -> Array:
        more = [_next_rows(values[x], count)]
        more += [_next_rows(values[b].mT, count).mT for b in node.operands[1:2]]
        return values[node] + value_of(node, more)

    for count in sorted(counts) if list(node.op.axes) == [len(x.shape) - 1] else ():
        if 0 < count <= x.shape[-1]:
            (name,) = node.op.axes.values()
            slip = f"the sum at {node.where} runs {count} term(s) past the end of {name}, into the next row"
            yield Mutant(node, "term", slip, partial(change, count), "Bound its last tile.")


def _misread(x: Node, order: str, axis: int, like: int | None, values: Values) -> Array:
    """From memory in this order, with the stride of another axis, or with none."""
    memory = np.array(values[x], order=order)  # type: ignore[call-overload]
    steps = [step // memory.itemsize for step in memory.strides]
    steps[axis] = 0 if like is None else steps[like]
    places = sum(np.ix_(*(np.arange(n) * step for n, step in zip(x.shape, steps, strict=True))))
    return memory.ravel("K").take(places, mode="wrap")


def other_strides(program: Program) -> Iterator[Mutant]:
    """An input is read with a wrong stride: wherever it is used, or in one place."""
    for x in (node for node in program.live if isinstance(node.op, Input) and len(node.shape) > 1):
        uses = [n for n in program.typical if x in n.operands and not isinstance(n.op, ANNOTATIONS)]
        names, long = x.op.axes, [axis for axis, n in enumerate(x.shape) if n > 1]
        slips: list[tuple[str, int, int | None]] = [("C", axis, None) for axis in long]
        slips += [(o, a, b) for o in "CF" for a in long for b in long if abs(a - b) == 1]
        for order, axis, like in slips:
            read = partial(_misread, x, order, axis, like)
            how = "a stride of 0" if like is None else f"the stride of {names[like]}"
            slip = f"{x.op.name} is read along {names[axis]} with {how}"
            slip += ", as a transposed view" * (order == "F")
            yield Mutant(x, "layout", slip, read, "Check its strides.")
            for use in uses if len(uses) > 1 else ():
                change = partial(_with_operand, use, x, read)
                yield Mutant(use, "layout", f"at {use.where}, {slip}", change, "Check its strides.")


def _with_operand(node: Node, x: Node, read: Callable[[Values], Array], values: Values) -> Array:
    return value_of(node, [read(values) if each is x else values[each] for each in node.operands])
