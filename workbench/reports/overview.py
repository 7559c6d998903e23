"""A small picture of an output's error, which outlives the tensors.

Every cell is the worst element of the part that it stands for, so one bad element never vanishes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from workbench.numerics.arrays import Array, Shape, axis_names, error_of, over, relative_l2

ELEMENT = np.dtype(
    [
        ("index", "i8"),
        ("expected", "f8"),
        ("actual", "f8"),
        ("budget", "f8"),
        ("limit", "f4"),
        ("input", "f4"),
        ("unwritten", "?"),
    ]
)
_GRID, _PLANE, _POINTS = (128, 32), (64, 64), 256


@dataclass(frozen=True, eq=False)
class Tensors:
    """One output in full. `input` is the layer's input, where that has the output's shape."""

    expected: Array
    actual: Array
    budget: Array
    limit: Array
    pack: int = 1
    dtype: str = "float32"
    unwritten: Array | None = None
    input: Array | None = None
    axes: tuple[str, ...] = ()  # their names, unless they are c, d, h and w

    @cached_property
    def error(self) -> Array:
        return error_of(self.expected, self.actual)

    def with_first(self, axes: Sequence[int]) -> "Tensors":
        """With these axes moved to the front."""
        order = [*axes, *(axis for axis in range(self.expected.ndim) if axis not in axes)]
        names = self.axes or axis_names(len(order))
        held: dict[str, Any] = {each.name: getattr(self, each.name) for each in fields(Tensors)}
        moved = {name: x.transpose(order) for name, x in held.items() if isinstance(x, np.ndarray)}
        pack = self.pack if order[0] == 0 else 1
        held |= moved | {"pack": pack, "axes": tuple(names[i] for i in order)}
        return Tensors(**held)

    def elements(self, index: Array) -> Array:
        picked = np.zeros(index.shape, ELEMENT)
        picked["index"] = index
        with np.errstate(all="ignore"):
            for name in (ELEMENT.names or ())[1:]:
                if getattr(self, name) is not None:
                    picked[name] = getattr(self, name).take(index)
        return picked


@dataclass(frozen=True, eq=False)
class Overview:
    """Arrays of ELEMENT."""

    shape: Shape
    pack: int
    dtype: str
    has_input: bool
    relative_error: float  # L2, over the whole output
    grid: Array  # channel × depth, or channel × row
    plane: Array  # h × w
    lanes: Array
    points: Array  # in order of the input's value, or else of the expected value
    axes: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return self.axes or axis_names(len(self.shape))

    @property
    def worst(self) -> float:
        lanes = self.lanes
        return float(over(error_of(lanes["expected"], lanes["actual"]), lanes["budget"]).max())


def as_volume(shape: Shape) -> Shape:
    """Any shape as (c, d, h, w)."""
    *outer, h, w = (1, 1, *shape[1:])
    return shape[0], math.prod(outer), h, w


def lane_count(pack: int) -> int:
    """An unpacked tensor may have come from a kernel that packs, most often by 4."""
    return max(pack, 4)


def grid_columns(shape: Shape) -> int:
    """Depths; or rows where there is no depth; or columns where there are no rows either."""
    _, d, h, w = as_volume(shape)
    return d if len(shape) > 3 else h if len(shape) == 3 else w


def summarize(
    tensors: Tensors, score: Array | None = None, plane: tuple[int, int] | None = None
) -> Overview:
    """`score` ranks the elements (by default error ÷ budget); `plane` is a (channel, depth)."""
    shape = tensors.expected.shape
    c, d, h, w = as_volume(shape)
    score = (over(tensors.error, tensors.budget) if score is None else score).ravel()
    rows = score.reshape(c * grid_columns(shape), -1)
    cells = (rows.argmax(1) + np.arange(0, score.size, rows.shape[1])).reshape(c, -1)
    channels = cells[np.arange(c), score[cells].argmax(1)]
    worst = channels[score[channels].argmax()]
    start = (plane[0] * d + plane[1] if plane else worst // (h * w)) * h * w
    lanes = _pooled(score, _by_lane(channels, lane_count(tensors.pack)), (1, 16))
    order = np.argsort((tensors.expected if tensors.input is None else tensors.input).ravel())
    picks = (
        _pooled(score, cells, _GRID),
        _pooled(score, np.arange(start, start + h * w).reshape(h, w), _PLANE),
        lanes[0],
        _pooled(score, order[None], (1, _POINTS))[0],
    )
    rest: Any = (*map(tensors.elements, picks), tensors.axes)
    return Overview(
        shape,
        tensors.pack,
        tensors.dtype,
        tensors.input is not None,
        relative_l2(tensors.expected, tensors.actual),
        *rest,
    )


def _by_lane(channels: Array, pack: int) -> Array:
    """(block, lane). The last block's missing lanes repeat the first block's."""
    lanes = min(pack, len(channels))
    missing = -len(channels) % lanes
    return np.concatenate([channels, channels[lanes - missing : lanes]]).reshape(-1, lanes)


def _pooled(score: Array, index: Array, most: tuple[int, int]) -> Array:
    """A matrix of indices cut down to at most `most` rows and columns of the highest scores."""
    for _ in range(2):
        length, columns = index.shape
        step = -(-length // most[0])
        if step > 1:
            groups = index.take(np.arange(-(-length // step) * step), 0, mode="clip")
            groups = groups.reshape(-1, step, columns)
            index = np.take_along_axis(groups, score[groups].argmax(1)[:, None], 1)[:, 0]
        index, most = index.T, most[::-1]
    return index
