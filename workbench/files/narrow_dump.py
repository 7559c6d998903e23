"""Dumps of a small float or a scaled format: raw bytes, or a .npy file of them."""

from pathlib import Path
from typing import Any

import numpy as np

from workbench.errors import require
from workbench.files.archives import read_npy
from workbench.files.kinds import SHAPED, check_raw, kind_of
from workbench.files.paths import check_size
from workbench.numerics.arrays import MAX_ELEMENTS, Array, Shape
from workbench.numerics.blocks import Blocks
from workbench.numerics.catalog import scaled_format
from workbench.numerics.formats import SMALL_FLOATS


def is_narrow(dtype: Any) -> bool:
    return isinstance(dtype, str) and bool(dtype in SMALL_FLOATS or scaled_format(dtype))


def read_narrow(path: Path, shape: Shape | None, dtype: str) -> Array:
    """The values. A format's parts lie end to end, and a small float has one code to a byte."""
    data, format = _bytes(path, dtype), scaled_format(dtype)
    if format is None:
        small = SMALL_FLOATS[dtype]
        shape = shape or data.shape
        _check_count(data, int(np.prod(shape)), shape, dtype)
        return small.decoded(data).astype(np.float32).reshape(shape)
    require(shape or isinstance(format, Blocks), f"{format.name} needs shape=, such as (16, 512).")
    shape = shape or format.shape_of(data)
    like = format.encode(np.zeros(shape, np.float32))
    ends = np.cumsum([each.nbytes for each in like])
    _check_count(data, ends[-1], shape, dtype)
    pairs = zip(np.split(data.ravel(), ends[:-1]), like, strict=True)
    return format.decode(tuple(part.view(x.dtype).reshape(x.shape) for part, x in pairs))


def _bytes(path: Path, dtype: str) -> Array:
    kind = kind_of(path)
    if kind == ".npy":
        held = read_npy(path)
        require(held.itemsize == 1, f"it holds {held.dtype.name}, not the bytes of {dtype}.")
        data = np.ascontiguousarray(held).view(np.uint8)
    else:
        require(kind not in SHAPED, f"dtype={dtype!r} is for raw bytes and .npy files.")
        check_size(path, 2 * MAX_ELEMENTS)
        check_raw(path, True, True, 1)
        data = np.fromfile(path, np.uint8)
    require(data.size, "it is empty.")
    return data


def _check_count(data: Array, wanted: int, shape: Shape, dtype: str) -> None:
    require(
        data.size == wanted,
        f"it has {data.size:,} bytes, but shape {shape} in {dtype} needs {wanted:,}.",
    )
