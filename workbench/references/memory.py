"""Which node each element of a traced array holds. Views and updates in place then need no rules."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from workbench.numerics.arrays import Array, Shape
from workbench.programs.graph import Node
from workbench.programs.primitives import Constant, Move


@dataclass(frozen=True)
class Place:
    """Where an array lies in an allocation of `size` elements."""

    allocation: int
    size: int
    offset: int
    shape: Shape
    strides: Shape

    @property
    def is_whole(self) -> bool:
        """It is all of the allocation, in order."""
        steps = (math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        axes = zip(self.shape, self.strides, steps, strict=True)
        return math.prod(self.shape) == self.size and all(n == 1 or a == b for n, a, b in axes)

    def of(self, flat: Array) -> Array:
        steps = [step * flat.itemsize for step in self.strides]
        return np.ndarray(self.shape, flat.dtype, flat.data, self.offset * flat.itemsize, steps)


@dataclass(frozen=True)
class Broadcast:
    shape: Shape

    def __call__(self, array: Array) -> Array:
        return np.broadcast_to(array, self.shape)


def broadcast(node: Node, shape: Shape) -> Node:
    return node if node.shape == shape else Node(Move(Broadcast(shape)), (compact(node),), shape)


def compact(node: Node) -> Node:
    """Without the copies that an operation on each element would make anyway."""
    return node.operands[0] if isinstance(getattr(node.op, "rearrange", 0), Broadcast) else node


def numbered(nodes: Sequence[Node]) -> list[Array]:
    """A label for each element, counting on from one node to the next."""
    starts = np.cumsum([0, *(node.size for node in nodes)])
    return [np.arange(n.size).reshape(n.shape) + at for n, at in zip(nodes, starts, strict=False)]


def gathered(nodes: Sequence[Node], labels: Array) -> Node:
    """The elements that have these labels."""
    shape, labels = labels.shape, np.array(labels, np.intp)
    if len(nodes) > 1:
        sizes = np.array([node.size for node in nodes])
        owners = np.searchsorted(np.cumsum(sizes), labels, "right")
        is_used = np.bincount(owners.ravel(), minlength=len(nodes)) > 0
        labels = np.asarray(labels - np.cumsum(sizes * ~is_used)[owners])
        nodes = [node for node, used in zip(nodes, is_used, strict=True) if used]
    if len(nodes) == 1 and np.array_equal(labels.ravel(), np.arange(nodes[0].size)):
        if nodes[0].shape == shape:
            return nodes[0]
        op = Move(lambda array: array.reshape(shape))
    elif len(nodes) == 1:
        op = Move(lambda array: np.asarray(array.take(labels)))
    else:
        op = Move(lambda *arrays: np.asarray(np.concatenate(arrays, axis=None).take(labels)))
    sources = [compact(node).op for node in nodes]
    if nodes and all(isinstance(each, Constant) for each in sources):
        values = [np.broadcast_to(c.value, n.shape) for c, n in zip(sources, nodes, strict=True)]
        return Node(replace(sources[0], value=op.rearrange(*values)), (), shape)
    return Node(op, nodes, shape)


def reshaped(node: Node, shape: Shape) -> Node:
    return node if node.shape == shape else _moved(node, lambda array: array.reshape(shape), shape)


def _moved(node: Node, rearrange: Callable[[Array], Array], shape: Shape) -> Node:
    """A constant stays one."""
    if isinstance(op := compact(node).op, Constant):
        return Node(replace(op, value=rearrange(np.broadcast_to(op.value, node.shape))), (), shape)
    return Node(Move(rearrange), [node], shape)


class Allocation:
    """Most are written once and whole. Only the others need a label for each element."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._whole: Node | None = None
        self._labels: Array | None = None
        self._pieces = [Node(Constant(np.zeros(())), (), ())]  # what nothing has written
        self._read: dict[Place, Node] = {}

    def write(self, place: Place, node: Node) -> None:
        piece = compact(node)
        if place.is_whole and piece.shape == place.shape:
            self._whole, self._labels = piece, None
            del self._pieces[1:]
        else:
            self._label(place, piece)
        self._read = {place: broadcast(node, place.shape)}

    def read(self, place: Place) -> Node:
        if place not in self._read:
            pairs = zip(place.shape, place.strides, strict=True)
            shape = tuple(n if step else min(n, 1) for n, step in pairs)
            once = replace(place, allocation=0, shape=shape)
            if self._whole is None:
                node = gathered(self._pieces, once.of(self._labelled()))
            elif once.is_whole:
                node = reshaped(self._whole, once.shape)
            else:
                node = _moved(self._whole, lambda x: once.of(x.ravel()), once.shape)
            self._read[place] = broadcast(node, place.shape)
        return self._read[place]

    def _label(self, place: Place, piece: Node) -> None:
        labels = self._labelled()
        place.of(labels)[...] = numbered([piece])[0] + sum(each.size for each in self._pieces)
        self._pieces.append(piece)

    def _labelled(self) -> Array:
        if self._labels is None and self._whole:
            self._labels = np.arange(1, self._size + 1)
            self._pieces.append(self._whole)
        elif self._labels is None:
            self._labels = np.zeros(self._size, np.intp)
        self._whole = None
        return self._labels
