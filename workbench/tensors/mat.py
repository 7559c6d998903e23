"""ncnn's Mat: a packed tensor of one to four dimensions, with aligned channels."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from workbench.errors import WorkbenchError, one_of, require, whole_number
from workbench.numerics.arrays import Array, Shape, as_array, axis_names, checked_shape, dtype_name
from workbench.numerics.formats import FORMATS
from workbench.options import PACKS
from workbench.tensors.layout import Layout, widest_pack
from workbench.tensors.ledger import allocated

DTYPES = ("float32", "float16", "bfloat16", "int32", "int16", "int8", "uint8")
_ALIGNMENT = 64  # bytes, at the start of the data


@dataclass(frozen=True)
class _Depths(Layout):
    """One channel of four dimensions, seen as three. Its planes have no gaps between them."""

    @property
    def cstep(self) -> int:
        return self.size


class Header:
    """A tensor's sizes as ncnn counts them: the outermost axis, and `cstep`, in packs.

    `shape` is in numpy order and counts single elements, as everywhere else.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout, self.shape, self.dtype = layout, layout.shape, np.dtype(layout.dtype)
        self.dims, self.elempack, self.elemsize = len(layout.shape), layout.pack, layout.elemsize
        sizes = dict(zip(axis_names(self.dims), (layout.blocks, *self.shape[1:]), strict=True))
        self.w, self.h, self.d, self.c = (sizes.get(name, 1) for name in "whdc")
        self.cstep = layout.cstep if self.dims >= 3 else self.w * self.h

    def total(self) -> int:
        """The number of packs, with the gaps between channels."""
        return self.cstep * self.c

    def __repr__(self) -> str:
        names = (*reversed(axis_names(self.dims)), "elempack", "elemsize", "cstep")
        sizes = " ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"<{type(self).__name__} {self.shape} {self.dtype}: {sizes}>"


def layout_like(argument: str, other: Any) -> Layout:
    """The layout of a new tensor like `other`, whose channels are aligned even if it is a view."""
    require(isinstance(other, Header), f"{argument} must be a Mat, not {type(other).__name__}.")
    return Layout(other.shape, other.layout.dtype, other.elempack)


class Mat(Header):
    """A tensor of zeros. `data` is its memory, flat, with the gaps and the padding lanes.

    It takes the widest pack up to `pack` that divides its outermost axis. With `pad_channels` it
    takes `pack` itself, and the lanes past the last channel are zero.
    """

    data: Array

    def __init__(
        self, shape: Any, dtype: Any = "float32", pack: int = 1, *, pad_channels: bool = False
    ) -> None:
        shape, pack = _mat_shape(shape), one_of("pack", pack, PACKS)
        if not one_of("pad_channels", pad_channels, (False, True)):
            pack = widest_pack(shape[0], pack)
        super().__init__(Layout(shape, one_of("dtype", dtype_name(dtype), DTYPES), pack))
        nbytes = self.layout.nbytes
        # The ledger watches the array that owns the memory, which every view keeps alive.
        owner = allocated(f"a Mat of {shape}", lambda: np.zeros(nbytes + _ALIGNMENT, np.uint8))
        self.data = owner[-owner.ctypes.data % _ALIGNMENT :][:nbytes].view(self.dtype)

    @classmethod
    def from_array(cls, x: Any, pack: int = 1, *, pad_channels: bool = False) -> Self:
        """A packed copy. float64 becomes float32, and other integer types become int32."""
        is_held = isinstance(x, np.ndarray) and x.dtype.name in DTYPES
        values = x if is_held else as_array("x", x)
        dtype = values.dtype.name
        if dtype not in DTYPES:
            dtype = "float32" if values.dtype.kind == "f" else "int32"
        mat = cls(values.shape, dtype, pack, pad_channels=pad_channels)
        mat._write("x", values)
        return mat

    @classmethod
    def from_float16(cls, data: Any) -> Self:
        """A float32 Mat of one dimension, from float16 values, their uint16 bits or their bytes."""
        if isinstance(data, bytes | bytearray):
            require(len(data) % 2 == 0, f"data has {len(data)} bytes, but each value takes 2.")
            data = np.frombuffer(data, "<u2")
        values = as_array("data", data)
        one_of("data's type", values.dtype.name, ("float16", "uint16"))
        native = values.astype(values.dtype.name).ravel()
        return cls.from_array(native.view(np.float16).astype(np.float32))

    @classmethod
    def create_like(cls, other: Header) -> Self:
        """Zeros, with the shape, type and pack of a Mat or a DeviceMat."""
        layout = layout_like("other", other)
        return cls(layout.shape, layout.dtype, layout.pack, pad_channels=True)

    def to_array(self) -> Array:
        """An unpacked copy."""
        return self.layout.read(self.data)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("Unpacking a Mat makes a copy. Its own memory is `data`.")
        return np.asarray(self.to_array(), dtype)

    def clone(self) -> Self:
        twin = self.create_like(self)
        twin.layout.write(twin.data, self.to_array())
        return twin

    def fill(self, value: float) -> None:
        require(np.ndim(value) == 0, f"value={value!r} must be one number.")
        self._write("value", np.broadcast_to(as_array("value", value), self.shape))

    def channel(self, q: int) -> Self:
        """A view of one channel, or of one pack of channels, with a dimension fewer."""
        require(self.dims >= 3, f"a Mat of {self.shape} has no channels.")
        return self._part(_index("q", q, self.c) * self.cstep, self.shape[1:])

    def depth(self, z: int) -> Self:
        """A view of one plane of the first channel. Use it as `mat.channel(q).depth(z)`."""
        require(self.dims >= 3, f"a Mat of {self.shape} has no depth.")
        depths = self.c if isinstance(self.layout, _Depths) else self.d
        return self._part(_index("z", z, depths) * self.h * self.w, (self.h, self.w))

    def row(self, y: int) -> Self:
        """A view of one row of the first plane. Use it as `mat.channel(q).row(y)`."""
        return self._part(_index("y", y, self.h) * self.w, (self.w,))

    def reshape(self, *shape: Any) -> Self:
        """The same elements in the same order, with the lengths in numpy's order.

        It is a view where every element keeps its place, and a copy where channels must be
        aligned or packed anew.
        """
        lengths = shape[0] if len(shape) == 1 and isinstance(shape[0], tuple | list) else shape
        old, lengths = self.layout, _mat_shape(lengths)
        require(
            math.prod(lengths) == math.prod(self.shape),
            f"a Mat of {self.shape} cannot be reshaped to {lengths}: their sizes differ.",
        )
        same_channels = lengths[0] == old.channels
        pack = old.pack if same_channels else widest_pack(lengths[0], old.pack)
        new = Layout(lengths, old.dtype, pack)
        is_dense = old.pack == 1 and (old.cstep, new.cstep) == (old.size, new.size)
        if is_dense or (same_channels and new.cstep == old.cstep):
            return self._view(new, 0)
        return self.from_array(self.to_array().reshape(lengths), pack, pad_channels=True)

    def normalize(self, mean: Any = None, norm: Any = None) -> None:
        """x = (x - mean) * norm in place, rounded once. Each has a value for each channel."""
        require(self.layout.dtype in FORMATS, f"normalize needs a float Mat, not {self.dtype}.")
        channels = self.shape[0] if self.dims >= 3 else 1

        def column(name: str, given: Any) -> Array:
            values = as_array(name, given)
            require(
                values.size == channels and values.ndim <= 1,
                f"{name} has shape {values.shape}, but must have {channels} value(s), one a channel.",
            )
            return values.reshape(-1, 1)

        x = self.to_array().astype(np.float64).reshape(channels, -1)
        with np.errstate(all="ignore"):
            x = x if mean is None else x - column("mean", mean)
            x = x if norm is None else x * column("norm", norm)
        self._write("the result", FORMATS[self.layout.dtype].round(x))

    def _write(self, argument: str, values: Array) -> None:
        with np.errstate(all="ignore"):
            stored = values.astype(self.dtype, copy=False)
        if self.layout.dtype not in FORMATS and not np.array_equal(stored, values):
            raise WorkbenchError(f"{argument} has values that {self.dtype} cannot hold.")
        self.layout.write(self.data, stored)

    def _part(self, start: int, sizes: Shape) -> Self:
        """As in ncnn, a part keeps the pack, so its lanes now count along its own outermost axis."""
        shape = (sizes[0] * self.elempack, *sizes[1:])
        kind = _Depths if len(shape) == 3 else Layout
        return self._view(kind(shape, self.layout.dtype, self.elempack), start * self.elempack)

    def _view(self, layout: Layout, start: int) -> Self:
        view = object.__new__(type(self))
        Header.__init__(view, layout)
        view.data = self.data[start:][: layout.nbytes // self.dtype.itemsize]
        return view


def _mat_shape(shape: Any) -> Shape:
    require(isinstance(shape, tuple | list), f"shape={shape!r} must be a tuple, such as (3, 5, 7).")
    require(len(shape) <= 4, f"a Mat has 1 to 4 dimensions, and no batch: {tuple(shape)} has more.")
    return checked_shape("a Mat", shape)


def _index(argument: str, value: Any, count: int) -> int:
    index = whole_number(argument, value, 0)
    require(index < count, f"{argument}={index} must be from 0 to {count - 1}.")
    return index
