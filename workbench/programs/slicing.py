"""The part of a program that gives some rows of its outputs, with every sum at its full length."""

import copy
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.numerics.arrays import Array, Shape
from workbench.numerics.cut import Cut
from workbench.programs.graph import Node, Program, as_matrices
from workbench.programs.primitives import Constant, Input, Move, Opaque, Products, Quantize

Rows = Mapping[int, Array]  # sorted indices, for each of a Slicer's axes
# Where a row's index stands in a node: on which axis, and with what step, since a reshape merges axes.
Place = tuple[int, int]
Key = int | str

_OUTPUT_COST = 16  # nodes: an output is compared, fitted and mutated
_WORTH = 3  # how many times smaller a part must be
_SLACK = 1.4  # times the smallest part; fewer rows than that save little, and show less


class Entangled(Exception):
    """These rows need elements from outside the part."""


@dataclass(frozen=True, eq=False)
class Slice:
    program: Program
    inputs: dict[Key, Cut]
    outputs: tuple[Cut, ...]


class Slicer:
    """Its axes are those of the largest output. `whole` has the inputs' axes that must not be cut.

    A node that some user needs whole stays whole, so any program can be sliced, though not every
    one gets smaller.
    """

    def __init__(self, program: Program, whole: Collection[tuple[Key, int]] = ()) -> None:
        self.program, self._whole = program, whole
        self.shape = max(program.outputs, key=lambda node: node.size).shape
        self._origins: dict[Node, Array] = {}
        self._numbers = np.arange(0)
        self._mixed: set[int] = set()  # axes that some node is wanted both with and without
        self._places = {axis: self._follow(axis) for axis, n in enumerate(self.shape) if n > 2}

    def size(self, counts: Mapping[int, int], output_cost: int = _OUTPUT_COST) -> int:
        """The work of a verdict, in elements, with so many rows of each axis."""

        def size_of(node: Node) -> int:
            cut = [axis for axis in counts if self._places[axis][node]]
            rest = node.size // math.prod(self.shape[axis] for axis in cut)
            return rest * math.prod(counts[axis] for axis in cut)

        return sum(map(size_of, (*self.program.nodes, *self.program.outputs * output_cost)))

    def is_worth(self, counts: Mapping[int, int]) -> bool:
        return _WORTH * self.size(counts, 0) <= self.size({}, 0)

    def counts(self, most: int) -> dict[int, int]:
        """How many rows of each axis bring the size down to `most`, or as near as is worth it."""
        counts = {axis: self.shape[axis] for axis in self._places}
        # To cut the axis of a softmax saves little, and hides most of each row.
        free = {axis: n for axis, n in counts.items() if axis not in self._mixed}
        counts = free if self.is_worth(dict.fromkeys(free, 2)) else counts
        most = max(most, int(_SLACK * self.size(dict.fromkeys(counts, 2))))
        while self.size(counts) > most:
            # To the power of two below, along the axis where a row costs most.
            axis = max((a for a in counts if counts[a] > 2), key=lambda a: self._cost(counts, a))
            counts[axis] = 1 << (counts[axis] - 1).bit_length() - 1
        return {axis: n for axis, n in counts.items() if n < self.shape[axis]}

    def axis_in(self, output: int, axis: int) -> int | None:
        """Which axis of that output is this one."""
        shape, length = self.program.outputs[output].shape, self.shape[axis]
        alike = [i for i, n in enumerate(shape) if n == length]
        return axis if axis in alike else next(iter(alike), None)

    def sliced(self, rows: Rows) -> Slice:
        def cut_of(node: Node, places: Mapping[int, Place | None]) -> Cut:
            kept: dict[int, Array] = {}
            for axis, (own, step) in ((a, place) for a, place in places.items() if place):
                index = kept.get(own, np.arange(node.shape[own]))
                kept[own] = index[np.isin(index // step % self.shape[axis], rows[axis])]
            return Cut(node.shape, kept)

        def narrowed(node: Node, wanted: Mapping[int, Place | None]) -> Node:
            """An operand that is held with more rows than this user needs."""
            cut = cut_of(node, wanted)
            if cut.small == made[node].shape:
                return made[node]
            inner = Cut(made[node].shape, cuts[node].positions(cut))
            return _like(node, Move(inner.of), [made[node]], cut.small)

        made: dict[Node, Node] = {}
        cuts: dict[Node, Cut] = {}
        for node in self.program.nodes:
            places = {axis: self._places[axis][node] for axis in rows}
            cut = cuts[node] = cut_of(node, places)
            op, operands = node.op, [made[x] for x in node.operands]
            if isinstance(op, Constant):
                op = replace(op, value=cut.of(op.value))
            elif isinstance(op, Move) and any(cuts[x].rows for x in (node, *node.operands)):
                op = _gather(cut.of(self._origins_of(node)), [cuts[x] for x in node.operands])
            elif not isinstance(op, Move):
                needs = {axis: self._needs(node, axis, place) for axis, place in places.items()}
                operands = [
                    narrowed(x, {axis: each[i] for axis, each in needs.items()})
                    for i, x in enumerate(node.operands)
                ]
            made[node] = _like(node, op, operands, cut.small)
        wanted = [
            {axis: self._wanted_of(i, axis) for axis in rows}
            for i in range(len(self.program.outputs))
        ]
        return Slice(
            Program(tuple(map(narrowed, self.program.outputs, wanted))),
            {node.op.key: cut for node, cut in cuts.items() if isinstance(node.op, Input)},
            tuple(map(cut_of, self.program.outputs, wanted)),
        )

    def _cost(self, counts: Mapping[int, int], axis: int) -> int:
        return self.size(counts) - self.size({**counts, axis: 0})

    def _wanted_of(self, output: int, axis: int) -> Place | None:
        own = self.axis_in(output, axis)
        return None if own is None else (own, 1)

    def _follow(self, axis: int) -> dict[Node, Place | None]:
        """From the outputs back. A node is cut only if all its users want the same of it."""
        wanted: dict[Node, set[Place | None]] = {node: set() for node in self.program.nodes}
        for i, node in enumerate(self.program.outputs):
            wanted[node].add(self._wanted_of(i, axis))
        places: dict[Node, Place | None] = {}
        for node in reversed(self.program.nodes):
            place = next(iter(wanted[node])) if len(wanted[node]) == 1 else None
            if len(wanted[node]) > 1 and node.size > self.shape[axis]:
                self._mixed.add(axis)
            places[node] = place if place and self._may_cut(node, axis, place) else None
            for x, need in zip(node.operands, self._needs(node, axis, places[node]), strict=True):
                wanted[x].add(need)
        return places

    def _may_cut(self, node: Node, axis: int, place: Place) -> bool:
        match node.op:
            case Input(key):
                is_an_axis = node.shape[place[0]] == self.shape[axis]
                return is_an_axis and (key, place[0]) not in self._whole
            case Products(function):
                return function is as_matrices or (node.op.has_samples and place[0] == 0)
        return not isinstance(node.op, Opaque | Quantize)

    def _needs(self, node: Node, axis: int, place: Place | None) -> list[Place | None]:
        """Of each operand."""
        if place is None:
            return [None] * len(node.operands)
        if isinstance(node.op, Move):
            return list(self._moved_from(node, self.shape[axis], place))
        back, step = place[0] - len(node.shape), place[1]
        # The rows of a product come from its first factor alone, and its columns from the second.
        absent = {-1: 0, -2: 1}.get(back) if isinstance(node.op, Products) else None
        absent = 0 if getattr(node.op, "has_samples", False) else absent
        return [
            (len(x.shape) + back, step)
            if i != absent and len(x.shape) >= -back and x.shape[back] == node.shape[back]
            else None
            for i, x in enumerate(node.operands)
        ]

    def _moved_from(self, node: Node, length: int, place: Place) -> Iterator[Place | None]:
        """Judged by the lines through two corners. `_gather` notices if the others differ."""
        origins, step = np.moveaxis(self._origins_of(node), place[0], -1), place[1]
        corners = ((0,) * (origins.ndim - 1), (-1,) * (origins.ndim - 1))
        lines = [origins[corner][: length * step : step] for corner in corners]
        start = 1
        for x in node.operands:
            inside = [n - start for n in lines if start <= n.min() <= n.max() < start + x.size]
            strides = np.unique([np.diff(line) for line in inside]).tolist()
            yield _place(x.shape, strides[0], length) if len(strides) == 1 else _picked(x, inside)
            start += x.size

    def _origins_of(self, node: Node) -> Array:
        """For each element of a Move, which of its operands' it is, from 1. Zero is padding."""
        if node not in self._origins:
            ends = np.cumsum([1, *(x.size for x in node.operands)])
            if len(self._numbers) < ends[-1]:
                self._numbers = np.arange(ends[-1], dtype=np.int32 if ends[-1] < 2**31 else int)
            self._origins[node] = node.op.rearrange(
                *(
                    self._numbers[first : first + x.size].reshape(x.shape)
                    for x, first in zip(node.operands, ends, strict=False)
                )
            )
        return self._origins[node]


def _place(shape: Shape, stride: int, length: int) -> Place | None:
    for axis, n in enumerate(shape):
        step, rest = divmod(stride, math.prod(shape[axis + 1 :]))
        if step > 0 and not rest and not n % (step * length):
            return axis, step
    return None


def _picked(node: Node, lines: Sequence[Array]) -> Place | None:
    """The axis of the rows, where each gives an element of its own choice, as by a label."""
    for axis, index in enumerate(np.unravel_index(lines, node.shape) if lines else ()):
        if node.shape[axis] == index.shape[1] and (index == np.arange(node.shape[axis])).all():
            return axis, 1
    return None


def _like(node: Node, op: Any, operands: Sequence[Node], shape: Shape) -> Node:
    """It cites the same line."""
    other = copy.copy(node)
    other.op, other.operands, other.shape = op, tuple(operands), shape
    return other


def _gather(origins: Array, cuts: Sequence[Cut]) -> Move:
    """`origins` counts the elements of the whole operands."""
    labels = np.where(origins == 0, sum(math.prod(cut.small) for cut in cuts), -1)
    start, first = 1, 0
    for cut in cuts:
        size = math.prod(cut.shape)
        is_own = (origins >= start) & (origins < start + size)
        found = cut.numbers(origins[is_own] - start)
        labels[is_own] = np.where(found < 0, -1, found + first)
        start, first = start + size, first + math.prod(cut.small)
    if (labels < 0).any():
        raise Entangled
    if len(cuts) > 1 or not origins.all():
        return Move(lambda *arrays: np.concatenate([*arrays, False], axis=None).take(labels))
    if np.array_equal(labels.ravel(), np.arange(first)):
        return Move(lambda array: array.reshape(labels.shape))
    return Move(lambda array: array.take(labels))
