"""Some rows of a tensor: how to take them out, and how to fill a whole tensor from them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.numerics.arrays import Array, Shape


@dataclass(frozen=True, eq=False)
class Cut:
    """`rows` has sorted indices for some axes. Its methods take any library's tensors."""

    shape: Shape
    rows: Mapping[int, Array]

    @property
    def small(self) -> Shape:
        return tuple(len(self.rows.get(axis, range(n))) for axis, n in enumerate(self.shape))

    def of(self, whole: Any) -> Any:
        """An axis of another length is left alone, as in a format's scales."""
        for axis, rows in self.rows.items():
            if whole.shape[axis : axis + 1] == (self.shape[axis],):
                whole = _take(whole, rows, axis)
        return whole

    def spread(self, small: Any) -> Any:
        """Its rows go to their places, and are repeated everywhere else."""
        for axis, rows in sorted(self.rows.items(), reverse=True):
            if small.shape[axis : axis + 1] == (len(rows),):
                sources = np.arange(self.shape[axis]) % len(rows)
                sources[rows] = np.arange(len(rows))
                small = _take(small, sources, axis)
        return small

    def positions(self, smaller: "Cut") -> dict[int, Array]:
        """Where the rows of a smaller cut are among these."""
        return {
            axis: np.searchsorted(self.rows[axis], rows) if axis in self.rows else rows
            for axis, rows in smaller.rows.items()
        }

    def numbers(self, flat: Array) -> Array:
        """Flat indices of the whole as those of the part, or −1 outside it."""
        table = np.zeros(self.shape, np.int32)  # the pages outside the part are never touched
        index = (self.rows.get(axis, np.arange(n)) for axis, n in enumerate(self.shape))
        table[np.ix_(*index)] = np.arange(1, math.prod(self.small) + 1).reshape(self.small)
        return table.take(flat) - 1

    def in_whole(self, flat: Any) -> Any:
        """The reverse."""
        index = enumerate(np.unravel_index(flat, self.small))
        places = [self.rows[axis][i] if axis in self.rows else i for axis, i in index]
        return np.ravel_multi_index(places, self.shape)


def _take(tensor: Any, rows: Array, axis: int) -> Any:
    if hasattr(tensor, "index_select"):
        import torch

        return tensor.index_select(axis, torch.as_tensor(rows, device=tensor.device))
    if isinstance(tensor, np.ndarray) and not tensor.flags.c_contiguous:  # `take` would copy it all
        return np.ascontiguousarray(tensor[(slice(None),) * axis + (rows,)])
    return tensor.take(rows, axis)
