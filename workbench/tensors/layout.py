"""Where each element of a packed tensor sits in its buffer."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workbench.numerics.arrays import Array, Shape
from workbench.numerics.formats import FORMATS
from workbench.options import PACKS

CHANNEL_ALIGNMENT = 16  # bytes


def widest_pack(channels: int, allowed: int) -> int:
    return max(pack for pack in PACKS if pack <= allowed and channels % pack == 0)


@dataclass(frozen=True)
class Layout:
    """A tensor seen as channels (its outermost axis) by positions (all the others).

    Element (channel, position) is at ((channel // pack) * cstep + position) * pack + channel % pack.
    With `strides` (in elements) the tensor is unpacked and sits where they say instead.
    """

    shape: Shape
    dtype: str = "float32"
    pack: int = 1
    strides: Shape | None = None
    has_gaps: bool = True  # between channels, where they need aligning

    @property
    def channels(self) -> int:
        return self.shape[0]

    @property
    def blocks(self) -> int:
        """The number of packs along the outermost axis. The last may have padding lanes."""
        return -(-self.channels // self.pack)

    @cached_property
    def size(self) -> int:
        """The number of positions in a channel."""
        return math.prod(self.shape[1:])

    @cached_property
    def elemsize(self) -> int:
        """The bytes in one pack."""
        return np.dtype(self.dtype).itemsize * self.pack

    @cached_property
    def cstep(self) -> int:
        """The distance between blocks, in packs. As in ncnn, only rank 3 and up is aligned."""
        if len(self.shape) < 3 or not self.has_gaps:
            return self.size
        aligned = -(-self.size * self.elemsize // CHANNEL_ALIGNMENT) * CHANNEL_ALIGNMENT
        return aligned // self.elemsize

    @property
    def nbytes(self) -> int:
        if self.strides:
            last = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
            return (last + 1) * self.elemsize
        return self.blocks * self.cstep * self.elemsize

    def lanes(self, data: Array) -> Array:
        """A (block, lane, position) view of a flat buffer, without the gaps between channels."""
        packs = data[: self.blocks * self.cstep * self.pack].reshape(self.blocks, self.cstep, -1)
        return packs[:, : self.size].transpose(0, 2, 1)

    def padding(self, data: Array) -> Array:
        """A view of the lanes past the last channel."""
        if self.channels % self.pack == 0:
            return data[:0]
        return self.lanes(data)[-1, self.channels % self.pack :]

    def write(self, data: Array, values: Array) -> None:
        """Put `values` in their places, and leave gaps and padding lanes as they are."""
        if self.strides:
            self._strided(data)[...] = values
            return
        rows, lanes = values.reshape(self.channels, self.size), self.lanes(data)
        whole, rest = divmod(self.channels, self.pack)
        lanes[:whole] = rows[: whole * self.pack].reshape(whole, self.pack, self.size)
        if rest:
            lanes[whole, :rest] = rows[-rest:]

    def read(self, data: Array) -> Array:
        """An unpacked copy, in the type of `data`."""
        if self.strides:
            return self._strided(data).copy()
        rows = self.lanes(data).copy().reshape(-1, self.size)
        return rows[: self.channels].reshape(self.shape)

    def _strided(self, data: Array) -> Array:
        strides = [stride * data.itemsize for stride in self.strides or ()]
        return np.lib.stride_tricks.as_strided(data, self.shape, strides)


def widened(values: Array) -> Array:
    """16-bit floats as float32; anything else as it is."""
    is_short_float = values.itemsize == 2 and values.dtype.name in FORMATS
    return values.astype(np.float32) if is_short_float else values
