"""Strides, in elements."""

from __future__ import annotations

import math

from workbench.numerics.arrays import Shape


def contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def overlaps(shape: Shape, strides: Shape | None) -> bool:
    reach = 0
    for step, length in sorted(zip(map(abs, strides or ()), shape, strict=False)):
        if length > 1 and step <= reach:
            return True
        reach += step * (length - 1)
    return False


def restrided(old: Shape, strides: Shape, new: Shape) -> Shape:
    """The same order of axes, and the same gaps."""
    found, was, now = list(strides), 0, 0
    for axis in sorted(range(len(old)), key=lambda axis: (abs(strides[axis]), old[axis] != 1)):
        if step := abs(strides[axis]):
            grown = now + max(step - was, 0)
            found[axis] = grown if strides[axis] > 0 else -grown
            was, now = step * old[axis], grown * new[axis]
    return tuple(found)
